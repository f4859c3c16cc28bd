"""Quantize a GGUF model into a new file."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from qgen.cli.options import cpu_or_cuda
from qgen.cli.outputs import add_force, check_outputs
from qgen.cli.terminal import print_table, progress_bar, say, shape_text, size_text
from qgen.codegen.errors import Error
from qgen.codegen.format import Format, files_of
from qgen.convert.model import Outcome, convert_model, relative_error
from qgen.convert.programs import formats_lacking
from qgen.convert.recipe import Step, Target, is_plain, load_target, recipe
from qgen.gguf.file import GgufFile, read_gguf
from qgen.gguf.imatrix import Imatrix, read_imatrix


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN.gguf")
    parser.add_argument("output", type=Path, metavar="OUT.gguf")
    parser.add_argument("--format", required=True, metavar="F", help="a format's name, or a .quant file")
    add_force(parser, "overwrite OUT.gguf if it exists, and accept a model that is quantized already")
    add_conversion_arguments(parser)


def add_conversion_arguments(parser: argparse.ArgumentParser) -> None:
    """The options that `qgen compare` shares."""
    mix_help = "another format, or F16, BF16, F32 or keep, for some tensors, as in ffn_down=F or 'blk.[0-3].*=F'"
    parser.add_argument("--tensor", type=_pair, action="append", default=[], metavar="PATTERN=FORMAT", help=mix_help)
    parser.add_argument("--pure", action="store_true", help="treat all matrices alike, even the output layer")
    parser.add_argument("--imatrix", type=Path, metavar="FILE", help="an importance matrix from llama.cpp")
    parser.add_argument("--device", type=cpu_or_cuda, default="cpu", help="cpu, cuda or cuda:N (default: cpu)")


def _pair(text: str) -> tuple[str, str]:
    pattern, _, name = text.partition("=")
    if not pattern or not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not PATTERN=FORMAT")
    return pattern, name


def run(arguments: argparse.Namespace) -> None:
    model = read_gguf(arguments.input)
    check_outputs([arguments.output], files_read(model, [arguments.format], arguments), arguments.force)
    quantized = next((tensor for tensor in model.values() if tensor.unscaled.format), None)
    if quantized and not arguments.force:
        cause = f"{arguments.input} is quantized already ({quantized.name} is in {quantized.type_name})"
        raise Error(f"{cause}, and errors add up; start from the F16, BF16 or F32 model, or give --force")
    steps = steps_for(model, load_target(arguments.format), arguments, has_imatrix=bool(arguments.imatrix))
    imatrix = load_imatrix(arguments.imatrix, model)
    outcomes = convert_with_progress(model, steps, arguments.output, imatrix, arguments.device, arguments.force)
    changed = [outcome for outcome in outcomes if outcome.step.target is not None or outcome.step.note]
    rows = [_row(outcome, bool(imatrix)) for outcome in changed]
    print_table(("tensor", "format", "shape", "size", "error", ""), rows, text=(0, 1, 5))
    kept = sum(outcome.step.target is None for outcome in outcomes)
    say(f"\n{len(outcomes) - kept} tensors converted, with an error of {relative_error(changed):.4f}; {kept} kept.")
    size, before = arguments.output.stat().st_size, sum(path.stat().st_size for path in model.paths)
    bits = file_bits(arguments.output, model)
    say(f"{arguments.output}: {size_text(size)}, from {size_text(before)}; {bits:.2f} bits a weight.")
    say(_programs_text(steps))


def files_read(model: GgufFile, formats: Sequence[str], arguments: argparse.Namespace) -> list[Path | None]:
    names = [name for name in (*formats, *(name for _, name in arguments.tensor)) if not is_plain(name)]
    return [*model.paths, arguments.imatrix, *(path for name in names for path in files_of(name))]


def steps_for(model: GgufFile, default: Target, arguments: argparse.Namespace, has_imatrix: bool) -> list[Step]:
    mix = [(pattern, load_target(name)) for pattern, name in arguments.tensor]
    return recipe(model, default, mix, pure=arguments.pure, has_imatrix=has_imatrix)


def file_bits(path: Path, model: GgufFile) -> float:
    """The bits a weight of a whole file that was made from the model."""
    return 8 * path.stat().st_size / max(sum(math.prod(tensor.shape) for tensor in model.values()), 1)


def load_imatrix(path: Path | None, model: GgufFile) -> Imatrix:
    imatrix = read_imatrix(path) if path else {}
    if imatrix and not any(name in model for name in imatrix):
        raise Error(f"{path} is another model's: it names none of the tensors of {model.paths[0]}")
    return imatrix


def convert_with_progress(
    model: GgufFile,
    steps: Sequence[Step],
    path: Path,
    imatrix: Imatrix,
    device: str,
    overwrite: bool = False,
    what: str = "Quantizing",
) -> list[Outcome]:
    with progress_bar(what, sum(math.prod(step.tensor.shape) for step in steps if step.target is not None)) as advance:
        return convert_model(model, steps, path, imatrix, device, advance, overwrite)


def _programs_text(steps: Sequence[Step]) -> str:
    lacking = formats_lacking(step.stored for step in steps if isinstance(step.stored, Format))
    able = ["qgen", *(program for program, names in lacking.items() if not names)]
    unable = "".join(f"; {program} lacks {', '.join(names)}" for program, names in lacking.items() if names)
    return f"Its formats run in: {', '.join(able)}{unable}."


def _row(outcome: Outcome, has_imatrix: bool) -> tuple[str, ...]:
    entry, lacks = outcome.entry, has_imatrix and outcome.importance is None and outcome.step.target is not None
    notes = "; ".join(filter(None, (outcome.step.note, "no importance" * lacks)))
    sizes = shape_text(entry.shape), size_text(entry.size)
    return entry.name, outcome.type_name, *sizes, f"{relative_error([outcome]):.4f}", notes
