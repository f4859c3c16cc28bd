"""Times `qgen quantize` beside llama-quantize, and decoding beside the gguf package's, on one core.

llama.cpp's programs must be on the PATH. docs/quantizer.md has the figures.
"""

import argparse
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import gguf
import numpy as np
from divergence import call

import qgen
from qgen.cli.terminal import print_table, say, tracked
from qgen.codegen.cases import ordinary_weights

SHAPES = (2048, 4096), (768, 768), (1, 4096)


def seconds(*words: object) -> float:
    return timeit.timeit(partial(call, *words), number=1)


def types_in(path: Path) -> dict[str, str]:
    return {name: tensor.type_name for name, tensor in qgen.read_gguf(path).items()}


def quantizing(model: Path, imatrix: Path, names: list[str]) -> None:
    """Whole programs by the wall clock, with every matrix but the embedding in the one format."""
    qgen.load_format(names[0]).quantize(np.ones((1, 256)))  # which compiles the loops, if this is their first use
    rows = []
    for name in tracked(names, "Quantizing"):
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs = Path(folder, "ours.gguf"), Path(folder, "theirs.gguf")
            our_options = "--format", name, "--pure", "--tensor", "token_embd=F16", "--threads", 1, "--imatrix", imatrix
            their_options = "--tensor-type", f"blk={name}", "--token-embedding-type", "f16", "--imatrix", imatrix
            times = (
                seconds(sys.executable, "-m", "qgen", "quantize", *our_options, model, ours),
                seconds("llama-quantize", *their_options, model, theirs, name, 1),
            )
            if types_in(ours) != types_in(theirs):
                sys.exit(f"the two programs did not give the tensors the same types for {name}")
        rows.append((name, *times, times[1] / times[0]))
    print_table(
        ("format", "qgen, s", "llama-quantize, s", "speed-up"), [(n, *(f"{x:.2f}" for x in r)) for n, *r in rows]
    )
    say(f"Geometric mean: {geometric_mean(row[3] for row in rows):.2f}\n")


def decoding() -> None:
    kinds = [kind for kind in gguf.quants._type_traits if kind.name in qgen.format_names()]
    rows = []
    for count, columns in SHAPES:
        ratios = {}
        for kind in kinds:
            fmt = qgen.load_format(kind.name)
            packed = ordinary_weights(fmt, 16, columns).take(np.arange(count) % 16, axis=0)
            calls = partial(fmt.dequantize, packed), partial(gguf.dequantize, packed, kind)
            ours, theirs = (min(timeit.repeat(decode, number=1, repeat=5)) for decode in calls)
            ratios[kind.name] = theirs / ours
        lowest = min(ratios, key=ratios.__getitem__)
        rows.append(
            (f"{count} x {columns}", f"{geometric_mean(ratios.values()):.2f}", f"{ratios[lowest]:.2f} ({lowest})")
        )
    print_table((f"decoding, {len(kinds)} formats", "speed-up, geometric mean", "lowest"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an F16 GGUF file whose rows take blocks of 256")
    parser.add_argument("imatrix", type=Path)
    parser.add_argument("formats", nargs="*")
    arguments = parser.parse_args()
    if arguments.formats:
        quantizing(arguments.model, arguments.imatrix, arguments.formats)
    decoding()


if __name__ == "__main__":
    main()
