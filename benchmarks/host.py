"""What the host spends: on a first call, on each later call, and on loading weights."""

import argparse
import statistics
import time
from collections.abc import Callable

import cupy
import torch

import qgen
from qgen.runtime.verify.bench import synthetic_weights


def seconds(work: Callable[[], object], calls: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format")
    fmt = qgen.load_format(parser.parse_args().format)
    packed = synthetic_weights(fmt, 4096, 14336)
    times = [seconds(lambda: qgen.Weights(fmt, packed)) for _ in range(6)]
    print(f"Weights(): {times[0]:.2f} s at first, then {packed.nbytes / statistics.median(times[1:]) / 1e9:.1f} GB/s")
    weights = qgen.Weights(fmt, packed)
    for tokens in (1, 8, 32, 512):
        x = torch.randn(tokens, 14336, device="cuda", dtype=torch.float16)
        line = f"{tokens} tokens: {seconds(lambda x=x: qgen.matmul(x, weights)):.2f} s at first; then"
        for name, array in (("torch", x), ("CuPy", cupy.asarray(x))):
            rounds = [seconds(lambda array=array: qgen.matmul(array, weights), 100) for _ in range(9)]
            line += f" {1e6 * statistics.median(rounds):.1f} us with {name}"
        print(line)


if __name__ == "__main__":
    main()
