"""A packed linear layer against a frozen dense one: the forward and backward pass, and an eager call's host time."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import qgen
from qgen.runtime.verify.bench import synthetic_weights
from qgen.torch import Linear, Packed

ROUNDS = 41
FIRST_CALLS, CALLS = 10, 40  # of a round, untimed and timed; so few that the GPU's queue never fills


def microseconds(work: Callable[[], object], on_gpu: bool) -> float:
    """The time from one call to the next, on the host or on the GPU, where it includes any wait for the host."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    for _ in range(FIRST_CALLS):
        work()
    events[0].record()
    start = time.perf_counter()
    for _ in range(CALLS):
        work()
    on_host = time.perf_counter() - start
    events[1].record()
    torch.cuda.synchronize()
    return (1e3 * events[0].elapsed_time(events[1]) if on_gpu else 1e6 * on_host) / CALLS


def compare(what: str, works: list[Callable[[], object]], on_gpu: bool = False) -> None:
    """The two take turns. It prints the medians of their times, and of their ratio in each round."""
    rounds = [[microseconds(work, on_gpu) for work in works] for _ in range(ROUNDS)]
    packed, dense = (statistics.median(times) for times in zip(*rounds, strict=True))
    ratio = statistics.median(ours / theirs for ours, theirs in rounds)
    print(f"{what:<52} qgen {packed:6.1f} us   dense {dense:6.1f} us   ratio {ratio:.2f}", flush=True)


def both_passes(layer: nn.Module, x: Tensor, gradient: Tensor) -> None:
    x.grad = None
    layer(x).backward(gradient)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", nargs="?", default="Q4_K")
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--columns", type=int, default=4096)
    options = parser.parse_args()
    fmt, rows, columns = qgen.load_format(options.format), options.rows, options.columns
    random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    packed = Linear(Packed(fmt, synthetic_weights(fmt, rows, columns), "cuda", torch.bfloat16))
    layers = packed, nn.Linear(columns, rows, bias=False, device="cuda", dtype=torch.bfloat16).requires_grad_(False)

    x, gradient = random(2048, columns, requires_grad=True), random(2048, rows)
    passes = [partial(both_passes, layer, x, gradient) for layer in layers]
    compare("forward and backward, 2048 tokens", passes, on_gpu=True)
    compare("  the host's time for that", passes)
    for mode, records, needs in (("no_grad", False, False), ("grad mode", True, False), ("x needs grad", True, True)):
        for tokens in (1, 8, 32, 512):
            x = random(tokens, columns, requires_grad=needs)
            with torch.set_grad_enabled(records):
                compare(f"host time of a call, {mode}, {tokens} tokens", [partial(layer, x) for layer in layers])


if __name__ == "__main__":
    main()
