"""Quantize a GGUF model into a new file."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from qgen.cli.options import check_output, cpu_or_cuda
from qgen.cli.terminal import print_table, progress_bar, say, shape_text, size_text
from qgen.codegen.errors import Error
from qgen.runtime.convert.model import Outcome, convert_model, relative_error
from qgen.runtime.convert.recipe import Step, load_target, recipe
from qgen.runtime.gguf_file import GgufFile, read_gguf
from qgen.runtime.imatrix import Imatrix, read_imatrix


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN.gguf")
    parser.add_argument("output", type=Path, metavar="OUT.gguf")
    parser.add_argument("--format", required=True, metavar="F", help="a format's name, or a .quant file")
    mix_help = "another format, or F16, BF16, F32 or keep, for some tensors, as in ffn_down=F or 'blk.[0-3].*=F'"
    parser.add_argument("--tensor", type=_pair, action="append", default=[], metavar="PATTERN=FORMAT", help=mix_help)
    add_importance_and_device(parser)


def add_importance_and_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--imatrix", type=Path, metavar="FILE", help="an importance matrix from llama.cpp")
    parser.add_argument("--device", type=cpu_or_cuda, default="cpu", help="cpu, cuda or cuda:N (default: cpu)")


def _pair(text: str) -> tuple[str, str]:
    pattern, _, name = text.partition("=")
    if not pattern or not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not PATTERN=FORMAT")
    return pattern, name


def run(arguments: argparse.Namespace) -> None:
    model = read_gguf(arguments.input)
    names = [arguments.format, *(name for _, name in arguments.tensor)]
    check_output(arguments.output, [*model.paths, arguments.imatrix, *map(Path, names)])
    mix = [(pattern, load_target(name)) for pattern, name in arguments.tensor]
    steps = recipe(model, load_target(arguments.format), mix)
    imatrix = load_imatrix(arguments.imatrix, model)
    outcomes = convert_with_progress(model, steps, arguments.output, imatrix, arguments.device)
    changed = [outcome for outcome in outcomes if outcome.step.target is not None or outcome.step.note]
    rows = [_row(outcome, bool(imatrix)) for outcome in changed]
    print_table(("tensor", "format", "shape", "size", "error", ""), rows, text=(0, 1, 5))
    size, weights = arguments.output.stat().st_size, sum(math.prod(outcome.entry.shape) for outcome in outcomes)
    kept = sum(outcome.step.target is None for outcome in outcomes)
    say(f"\n{len(outcomes) - kept} tensors converted, with an error of {relative_error(changed):.4f}; {kept} kept.")
    before = size_text(sum(path.stat().st_size for path in model.paths))
    say(f"{arguments.output}: {size_text(size)}, from {before}; {8 * size / weights:.2f} bits a weight.")


def load_imatrix(path: Path | None, model: GgufFile) -> Imatrix:
    imatrix = read_imatrix(path) if path else {}
    if imatrix and not any(name in model for name in imatrix):
        raise Error(f"{path} is another model's: it names none of the tensors of {model.paths[0]}")
    return imatrix


def convert_with_progress(
    model: GgufFile, steps: Sequence[Step], path: Path, imatrix: Imatrix, device: str, what: str = "Quantizing"
) -> list[Outcome]:
    with progress_bar(what, sum(math.prod(step.tensor.shape) for step in steps if step.target is not None)) as advance:
        return convert_model(model, steps, path, imatrix, device, advance)


def _row(outcome: Outcome, has_imatrix: bool) -> tuple[str, ...]:
    entry, lacks = outcome.entry, has_imatrix and outcome.importance is None and outcome.step.target is not None
    notes = "; ".join(filter(None, (outcome.step.note, "no importance" * lacks)))
    sizes = shape_text(entry.shape), size_text(entry.size)
    return entry.name, outcome.type_name, *sizes, f"{relative_error([outcome]):.4f}", notes
