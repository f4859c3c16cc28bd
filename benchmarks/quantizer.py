"""The quantizer's speed on one core or one GPU, and its error beside upstream's. docs/quantizer.md has the figures."""

import argparse
import csv
import time
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import qgen
from qgen.cli.terminal import print_table, say, tracked
from qgen.codegen.language.expressions import Array


def speed(fmt: qgen.Format, values: Array, importance: Array) -> float:
    """Million weights a second, after a first call that sets the format's tables up."""
    fmt.quantize(values[:16], importance)
    clock = time.process_time if isinstance(values, np.ndarray) else time.perf_counter
    start = clock()
    int(fmt.quantize(values, importance)[-1, -1])  # waits for a GPU
    return float(values.size / (clock() - start) / 1e6)


def error(fmt: qgen.Format, values: Array, importance: Array) -> float:
    squares = importance * (fmt.dequantize(fmt.quantize(values, importance)) - values) ** 2
    return float(np.sqrt(squares.sum() / (importance * values**2).sum()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="an .npz file with `weights` and `importance`")
    parser.add_argument("quality", type=Path, help="upstream's errors on it: format, rmse_ones and wrmse_imatrix")
    parser.add_argument("formats", nargs="*")
    parser.add_argument("--gpu", action="store_true", help="time it on CuPy arrays")
    arguments = parser.parse_args()
    sample = np.load(arguments.sample)
    values, importance = sample["weights"], sample["importance"]
    with arguments.quality.open() as file:
        upstream = {row["format"]: row for row in csv.DictReader(file, delimiter="\t")}
    xp = __import__("cupy") if arguments.gpu else np
    many = xp.tile(xp.asarray(values), ((1 << 26 if arguments.gpu else 1 << 20) // values.size, 1))
    rows = []
    for fmt in tracked([qgen.load_format(name) for name in arguments.formats or upstream], "Quantizing"):
        if fmt.name not in upstream:
            say(f"{fmt.name}, which upstream lacks: {speed(fmt, many, importance):.2f} million weights a second")
            continue
        plain = error(fmt, values, np.ones_like(importance)) / float(upstream[fmt.name]["rmse_ones"])
        weighted = error(fmt, values, importance) / float(upstream[fmt.name]["wrmse_imatrix"])
        rows.append((fmt.name, plain, weighted, speed(fmt, many, importance)))
    if not rows:
        return
    lines = [(name, f"{plain:.3f}", f"{weighted:.3f}", f"{rate:.2f}") for name, plain, weighted, rate in rows]
    print_table(("format", "error / upstream's", "with importance", "million weights a second"), lines)
    say(f"\nGeometric means: {geometric_mean(r[1] for r in rows):.3f} and {geometric_mean(r[2] for r in rows):.3f}")


if __name__ == "__main__":
    main()
