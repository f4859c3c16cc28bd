"""Some sequences that a model reads and then continues together, with the tokens chosen on the device."""

import ctypes
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array as HostArray
from qgen.codegen.step_arguments import CHOICE, CHOSEN_STEPS, MAX_PIECES, SAMPLING, SEQUENCE
from qgen.codegen.targets.cuda import step_kernels
from qgen.runtime.arrays import Layout
from qgen.runtime.cuda.gpus import Gpu
from qgen.runtime.cuda.plan.attention import Heads, StepAttention, step_attention
from qgen.runtime.cuda.plan.launches import Launch
from qgen.runtime.cuda.step.cache import Cache
from qgen.runtime.cuda.step.calls import Call, Other, Runner
from qgen.runtime.cuda.step.passes import Memory, Piece, Reading, Step
from qgen.runtime.cuda.step.transformer import Array, Transformer
from qgen.runtime.device import Buffer
from qgen.runtime.problem import divide_up, round_up

PASS_TOKENS = 4096  # of prompts at once: more would gain little speed for their memory
_LOGITS_A_THREAD_BLOCK = 4096


class Sampling(NamedTuple):
    """The defaults take the likeliest token."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    penalty: float = 1
    seed: int = 0
    bans: tuple[tuple[int, int], ...] = ()  # up to MAX_BANS tokens, each with the number of steps that it is banned for


class Buffers:
    """A pass's `Memory`. A buffer that is outgrown is kept, since a graph may still use it."""

    def __init__(self, allocate: Callable[[int], Buffer]) -> None:
        self._allocate, self._outgrown = allocate, list[Buffer]()
        self.named: dict[str, Buffer] = {}

    def __call__(self, name: str, size: int) -> int:
        if (buffer := self.named.get(name)) is None or buffer.size < size:
            self._outgrown += [buffer] if buffer else []
            buffer = self.named[name] = self._allocate(size)
        return buffer.pointer


def ending(step: Step, memory: Memory, chosen: int, *, is_greedy: bool) -> Iterator[Call]:
    """From the last layer's result to the next tokens. `chosen` is in the host's memory."""
    count, vocabulary = step.tokens, step.model.vocabulary
    stride, splits = round_up(vocabulary, 32), min(32, divide_up(vocabulary, _LOGITS_A_THREAD_BLOCK))
    logits = memory("logits", 4 * count * stride)
    yield step.logits(Array(logits, Layout.contiguous((count, stride), "float32")))
    arguments = CHOICE(
        logits=logits,
        sampling=memory("sampling", SAMPLING.size),
        sequences=memory("sequences", 0),
        seen=memory("seen", count * stride // 8),
        tokens=memory("ids", 0),
        chosen=chosen,
        parts=memory("best", 8 * count * splits),
        counters=memory("counters", 0),
        vocabulary=vocabulary,
        stride=stride,
        splits=splits,
        is_greedy=is_greedy,
    )
    yield Other(Launch(step_kernels.CHOOSE, count * splits, 256, shared_bytes=8 * 8), arguments)
    if not is_greedy:
        yield Other(Launch(step_kernels.DRAW, count, 1024, step_kernels.DRAW_MEMORY.bytes), arguments)


def step_of(gpu: Gpu, model: Transformer, memory: Memory, sequences: int, length: int) -> Step:
    heads = Heads(model.heads, model.key_heads, model.head_size)
    return Step(gpu, model, memory, sequences, step_attention(gpu, heads, sequences, length))


class Batch:
    """It can be used for one text after another, which keeps its graphs. Its device must be current throughout.

    `start`, then `read` the prompts. That chooses each sequence's first token, and every `step` chooses another. Those
    calls only queue work; `take` waits for the oldest choice that has not been taken.
    """

    def __init__(self, runner: Runner, model: Transformer, size: int, allocate: Callable[[int], Buffer]) -> None:
        self.device, self.model, self.size, self._runner, self._allocate = runner.device, model, size, runner, allocate
        self.cache, self.memory = Cache(self.device, model, size, allocate), Buffers(allocate)
        self.lengths, self._stream, self._is_greedy, self._written = [0] * size, 0, True, 0
        self.memory("sequences", size * SEQUENCE.size)
        self.memory("ids", 4 * size)
        self.memory("counters", 4 * max(PASS_TOKENS, size * model.heads))
        self._chosen = self.device.allocate_on_host(4 * size * CHOSEN_STEPS)
        self._heads = Heads(model.heads, model.key_heads, model.head_size)
        self._graphs: dict[tuple[StepAttention, bool], Callable[[int], None]] = {}
        self._pending: deque[tuple[int, Callable[[], None]]] = deque()

    def start(self, sampling: Sampling, stream: int, seen: Sequence[HostArray] = ()) -> None:
        """Begins with empty sequences. The repetition penalty applies to each one's `seen` and new tokens."""
        self.end()
        self._stream, self._is_greedy, self._written, self.lengths = (
            stream,
            not sampling.temperature,
            0,
            [0] * self.size,
        )
        self.device.fill(self.memory("counters", 0), 0, self.memory.named["counters"].size, stream)
        settings = SAMPLING(
            penalty=sampling.penalty,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            least_share=sampling.min_p,
            top_k=min(sampling.top_k, self.model.vocabulary),
            seed_low=sampling.seed % (1 << 32),
            seed_high=sampling.seed >> 32,
            ban_count=len(sampling.bans),
            bans=sampling.bans,
        )
        self._upload("sampling", np.frombuffer(settings, np.uint8))
        if sampling.penalty != 1:
            flags = np.zeros((self.size, round_up(self.model.vocabulary, 32)), bool)
            for own, tokens in zip(flags, seen, strict=True):
                own[tokens] = True
            self._upload("seen", np.packbits(flags, axis=1, bitorder="little"))

    def end(self) -> None:
        """Waits for the device, and lets go of the cache."""
        if self.cache.places:
            self.device.synchronize(self._stream)
        self._pending.clear()
        self.cache.clear()

    def read(self, prompts: Sequence[HostArray], room: int = 0) -> None:
        """Appends at least one token to each sequence, and chooses the next. The cache gets room for so many more."""
        ends = [length + len(prompt) for length, prompt in zip(self.lengths, prompts, strict=True)]
        self.cache.reserve(max(ends) + room, self._stream)
        starts, self.lengths = self.lengths, [end - 1 for end in ends]  # choosing a token counts the last one
        self._upload_sequences()
        step, memory = (
            step_of(self.device.gpu, self.model, self.memory, self.size, max(ends) + 1),
            Buffers(self._allocate),
        )
        memory.named |= {name: self.memory.named[name] for name in ("sequences", "counters")}
        passes = [(pieces, Reading(self.device.gpu, self.model, memory, pieces)) for pieces in _pieces(starts, ends)]
        last = list(ending(step, self.memory, self._chosen.pointer, is_greedy=self._is_greedy))
        unlike = self.model.unlike_layers
        to_compile = [call for _, reading in passes for call in reading.calls(unlike)] + last
        if room and not self._graphs:  # side by side with the others
            to_compile += step.calls(unlike)
        scratch, row_bytes = memory("scratch", self._runner.prepare(to_compile)), 4 * self.model.width
        for pieces, reading in passes:
            ids = [prompts[n][position - starts[n] :][:count] for n, position, count in pieces]
            self.device.upload(memory("ids", 0), np.concatenate(ids).astype(np.int32), self._stream)
            self._runner.run(reading.calls(), scratch, self._stream)
            for (n, position, count), end in zip(pieces, accumulate(map(len, ids)), strict=True):
                if position + count == ends[n]:
                    source = reading.h.pointer + (end - 1) * row_bytes
                    self.device.copy(step.h.pointer + n * row_bytes, source, row_bytes, self._stream)
        self._runner.run(last, scratch, self._stream)
        self._chose()

    def step(self, tokens: HostArray | None = None) -> None:
        """Appends the tokens that were last chosen, or these, and chooses the next."""
        length = max(self.lengths) + 1
        if self.cache.reserve(length, self._stream):
            self._upload_sequences()
        if tokens is not None:
            self._upload("ids", tokens.astype(np.int32))
        key = step_attention(self.device.gpu, self._heads, self.size, length), self._is_greedy
        if key not in self._graphs:
            step = Step(self.device.gpu, self.model, self.memory, self.size, key[0])
            calls = [*step.calls(), *ending(step, self.memory, self._chosen.pointer, is_greedy=self._is_greedy)]
            scratch, run = self.memory("scratch", self._runner.prepare(calls)), self._runner.run
            self._graphs[key] = self.device.recorded(lambda stream: run(calls, scratch, stream))
        self._graphs[key](self._stream)
        self._chose()

    def rewind(self, lengths: Sequence[int]) -> None:
        """Keeps so many places of each sequence, and no choice. The next call must be `read`."""
        self.lengths = list(lengths)
        self._pending.clear()

    def take(self) -> list[int]:
        slot, wait = self._pending.popleft()
        wait()
        tokens = (ctypes.c_int32 * (self.size * CHOSEN_STEPS)).from_address(self._chosen.pointer)[slot::CHOSEN_STEPS]
        return list(tokens)

    def _chose(self) -> None:
        if len(self._pending) == CHOSEN_STEPS:
            raise Error(f"the device keeps only {CHOSEN_STEPS} choices that have not been taken")
        self._pending.append((self._written % CHOSEN_STEPS, self.device.mark(self._stream)))
        self.lengths, self._written = [length + 1 for length in self.lengths], self._written + 1

    def _upload(self, name: str, array: HostArray) -> None:
        self.device.upload(self.memory(name, array.nbytes), array, self._stream)

    def _upload_sequences(self) -> None:
        sequences = [
            SEQUENCE(
                cache=self.cache.start_of(n), head_bytes=self.cache.head_bytes, length=length, written=self._written
            )
            for n, length in enumerate(self.lengths)
        ]
        self._upload("sequences", np.frombuffer(b"".join(map(bytes, sequences)), np.uint8))


def _pieces(starts: Sequence[int], ends: Sequence[int]) -> Iterator[list[Piece]]:
    """Those of each pass."""
    pieces, free = list[Piece](), PASS_TOKENS
    for sequence, (position, end) in enumerate(zip(starts, ends, strict=True)):
        while position < end:
            pieces.append(Piece(sequence, position, count := min(end - position, free)))
            position, free = position + count, free - count
            if not free or len(pieces) == MAX_PIECES:
                yield pieces
                pieces, free = [], PASS_TOKENS
    if pieces:
        yield pieces
