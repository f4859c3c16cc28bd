"""Time the launch variants on this GPU, and keep those that beat the rules."""

import argparse

from qgen.cli import options
from qgen.cli.terminal import print_table, say, shape_text, tracked
from qgen.codegen.format import Format
from qgen.runtime.cuda.plan.table import read_table, table_path, write_table
from qgen.runtime.cuda.plan.tune import SPANS, best_variants
from qgen.runtime.devices import open_cuda_backend
from qgen.runtime.verify.bench import Rotation, synthetic_weights


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="*", metavar=options.SOURCES, help="default: all built-in formats")
    shape_help = "ROWSxCOLUMNS,... for formats; a model brings its own (default: 4096x14336,14336x4096)"
    parser.add_argument("--shape", type=options.shapes, default="4096x14336,14336x4096", help=shape_help)
    options.add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    jobs: list[tuple[Format, int, int]] = []
    for source in options.open_sources(arguments.sources):
        if isinstance(source, Format):
            jobs += [(source, rows, columns) for rows, columns in arguments.shape]
        else:
            jobs += [(fmt, t.shape[0], t.shape[1]) for t, fmt in options.matrices_of(source) if len(t.shape) == 2]
    for fmt, _, columns in jobs:
        fmt.row_bytes(columns)
    device = open_cuda_backend(arguments.device, arguments.arch)
    path, report = table_path(device.gpu), []
    read_table(path)  # a damaged table is refused before any time is spent
    for fmt, rows, columns in tracked(list(dict.fromkeys(jobs)), "Tuning"):
        results = best_variants(device.gpu, Rotation(fmt, synthetic_weights(fmt, rows, columns), device))
        section = {span: result.variant for span, result in results.items() if result.variant}
        write_table(path, device.gpu, read_table(path) | {(fmt.name, rows, columns): section})
        gains = [f"{result.gain:.0%}" if result.variant else "-" for result in results.values()]
        report.append((fmt.name, shape_text((rows, columns)), *gains))
    say("The time saved over the rules, by the number of tokens:\n")
    print_table(("format", "shape", *(str(span[-1]) for span in SPANS)), report)
    say(f"\nWritten to {path}")
