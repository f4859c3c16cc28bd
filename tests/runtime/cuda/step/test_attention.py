"""The attention kernels against float64, on given qkv."""

from dataclasses import replace

import numpy as np
import pytest
from support import assert_close

from qgen.codegen.cases import gaussian_tokens
from qgen.codegen.step_arguments import ATTENTION, PIECE, SEQUENCE
from qgen.codegen.targets.cuda.step_kernels import head_tile
from qgen.runtime.cuda.plan.attention import Heads, prompt_attention, step_attention
from qgen.runtime.devices import open_device

CASES = {  # the heads, the window, whether there are biases and norms, and other settings
    "groups of 4": (Heads(8, 2, 128), None, False),
    "groups of 7, windows, biases and norms": (Heads(7, 1, 64), 23, True),
    "heads of 80": (Heads(3, 3, 80), None, True),
    "heads of 256, no groups": (Heads(2, 2, 256), None, True),
    "heads of 100, a group of 24": (Heads(24, 1, 100), 40, False),
    "sinks, and three quarters rotated": (Heads(8, 2, 128), 23, True, {"rotated": 96, "has_sinks": True}),
    "capped scores, and gains less one": (Heads(3, 3, 80), None, True, {"cap": 3, "gain_offset": 1, "rotated": 32}),
}


class Layer:
    def __init__(
        self, device, heads, window, has_vectors, lengths, *, rotated=0, has_sinks=False, cap=0, gain_offset=0
    ):
        self.device, self.heads, self.window, self.kept = device, heads, window or 1 << 30, []
        count, size = heads.queries + 2 * heads.keys, heads.size
        self.qkv = [gaussian_tokens(n, count * size, seed=n).reshape(n, count, size) for n in lengths]
        self.frequencies = (1e4 ** -(np.arange(0, rotated or size, 2) / size)).astype(np.float32)
        self.sinks = 4 + 3 * gaussian_tokens(1, heads.queries, 3)[0] if has_sinks else np.full(heads.queries, -np.inf)
        self.bias = gaussian_tokens(count, size, 1) * has_vectors
        self.gains = 1 + gaussian_tokens(2, size, 2) / 4 if has_vectors else None
        self.head_bytes = (max(lengths) // 16 + 1) * 2 * head_tile(size).bytes
        self.caches = [self.upload(np.zeros(2 * heads.keys * self.head_bytes, np.uint8)) for _ in lengths]
        self.members = {"heads": heads.queries, "key_heads": heads.keys, "layer": 1, "window": self.window}
        self.members |= {"scale": 2 * size**-0.5, "turn_factor": 1.1, "eps": 1e-6, "gain_offset": gain_offset}
        self.members |= {"rotated": rotated or size, "cap": cap, "is_capped": cap > 0}
        self.members |= {"sinks": self.upload(self.sinks)} if has_sinks else {}
        self.members |= {"frequencies": self.upload(self.frequencies), "counters": self.upload(np.zeros(999, np.int32))}
        if has_vectors:
            parts = *np.split(self.bias, [heads.queries, heads.queries + heads.keys]), *self.gains - gain_offset
            self.members |= dict(
                zip(("q_bias", "k_bias", "v_bias", "q_norm", "k_norm"), map(self.upload, parts), strict=True)
            )

    def upload(self, array):
        self.kept.append(self.device.to_device(array))
        return self.kept[-1].pointer

    def run(self, launches, qkv, lengths, scratch_bytes, **members):
        states = [
            SEQUENCE(cache=cache, head_bytes=self.head_bytes, length=n)
            for cache, n in zip(self.caches, lengths, strict=True)
        ]
        y = np.full((len(qkv), self.heads.queries, self.heads.size), np.nan, np.float32)
        arguments = ATTENTION(qkv=self.upload(qkv), y=self.upload(y), **self.members, **members)
        arguments.sequences = self.upload(np.frombuffer(b"".join(map(bytes, states)), np.uint8))
        arguments.scratch = self.upload(np.full(scratch_bytes, 255, np.uint8))
        self.device.synchronize()
        self.device.launch(self.device.bind_launches(*launches), arguments, 0)
        self.device.download(arguments.y, y)
        return y

    def read(self, gpu, spans):
        counts, tiles = [len(span) for span in spans], [-(-len(span) // 16) for span in spans]
        pieces = [
            PIECE(
                sequence=n, position=span.start, count=len(span), first_token=sum(counts[:n]), first_tile=sum(tiles[:n])
            )
            for n, span in enumerate(spans)
        ]
        qkv = np.concatenate([own[span] for own, span in zip(self.qkv, spans, strict=True)])
        scratch_bytes = self.heads.queries * sum(tiles) * head_tile(self.heads.size).bytes
        members = {
            "pieces": self.upload(np.frombuffer(b"".join(map(bytes, pieces)), np.uint8)),
            "piece_count": len(pieces),
            "query_tiles": sum(tiles),
        }
        return self.run(prompt_attention(gpu, self.heads, counts), qkv, counts, scratch_bytes, **members)

    def step(self, gpu, positions):
        plan = step_attention(gpu, self.heads, len(positions), max(positions) + 1)
        qkv = np.stack([own[position] for own, position in zip(self.qkv, positions, strict=True)])
        return self.run(
            [plan.launch], qkv, positions, plan.scratch_bytes, splits=plan.splits, in_cluster=plan.launch.cluster > 1
        )

    def exact(self, sequence):
        heads, places = self.heads, np.arange(len(self.qkv[sequence]))
        q, k, v = np.split(self.qkv[sequence].astype(float) + self.bias, [heads.queries, -heads.keys], axis=1)
        turns = 1.1 * np.exp(1j * places[:, None, None] * self.frequencies)

        def turned(x, index):
            if self.gains is not None:
                x = x / np.sqrt(np.square(x).mean(axis=2, keepdims=True) + 1e-6) * self.gains[index]
            first, second, rest = np.split(x, [len(self.frequencies), 2 * len(self.frequencies)], axis=2)
            pairs = (first + 1j * second) * turns
            return np.concatenate([pairs.real, pairs.imag, rest], axis=2).swapaxes(0, 1)

        k, v = (x.repeat(heads.queries // heads.keys, axis=0) for x in (turned(k, 1), v.swapaxes(0, 1)))
        distances = places[:, None] - places
        scores, cap = turned(q, 0) @ k.mT * self.members["scale"], self.members["cap"]
        weights = np.exp(cap * np.tanh(scores / cap) if cap else scores)
        weights *= (distances >= 0) & (distances < self.window)
        return (weights / (weights.sum(axis=2, keepdims=True) + np.exp(self.sinks)[:, None, None]) @ v).swapaxes(0, 1)


@pytest.mark.parametrize("multiprocessors", [0, 132], ids=["a full GPU", "an idle GPU"])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_prompts_in_pieces_and_then_steps(case, multiprocessors, any_device):
    long = 2100 if not any_device.is_emulated else 150 if case[0].queries < 8 else 50
    gpu, lengths = replace(any_device.gpu, multiprocessors=multiprocessors), (long, 4, 34)
    with any_device:
        layer = Layer(any_device, *case[:3], lengths, **dict(*case[3:]))
        exact = [layer.exact(n) for n in range(3)]
        for spans in ([range(19), range(1), range(5)], [range(19, long - 2), range(1, 2), range(5, 32)]):
            expected = np.concatenate([own[span] for own, span in zip(exact, spans, strict=True)])
            assert_close(layer.read(gpu, spans), expected, 1e-5)
        for back in (2, 1):
            for own, result in zip(exact, layer.step(gpu, [length - back for length in lengths]), strict=True):
                assert_close(result, own[-back], 1e-5)


def test_the_first_token_of_16_sequences(device):
    with device:
        layer = Layer(device, Heads(4, 2, 64), None, True, range(1, 17))
        assert_close(layer.step(device.gpu, [0] * 16), np.stack([layer.exact(n)[0] for n in range(16)]), 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [200, 600, 3000, 9000])
def test_one_sequence_is_split_in_a_cluster_or_across_the_gpu(length):
    with open_device("cuda") as device:
        layer = Layer(device, Heads(2, 1, 64), None, False, [length])
        layer.read(device.gpu, [range(length - 1)])
        results = [layer.step(device.gpu, [length - 1])[0] for _ in range(20)]
    assert_close(results[0], layer.exact(0)[-1], 1e-5)
    assert len({result.tobytes() for result in results}) == 1
