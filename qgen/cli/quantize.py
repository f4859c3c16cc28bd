"""Quantize a GGUF model into a new file."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from qgen.cli.options import cpu_or_cuda, positive
from qgen.cli.outputs import add_force, check_outputs
from qgen.cli.terminal import print_table, progress_bar, say, shape_text, size_text
from qgen.codegen.errors import Error
from qgen.codegen.format import Format, files_of
from qgen.convert.like import types_like
from qgen.convert.mixes import Assignment, check_spelling, find_mix, mix_names
from qgen.convert.model import Conversion, Outcome, convert_model, plan_conversion, relative_error
from qgen.convert.programs import formats_lacking
from qgen.convert.recipe import Step, Target, is_plain, load_target, recipe
from qgen.gguf.file import GgufFile, read_gguf
from qgen.gguf.imatrix import Imatrix, read_imatrix


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN.gguf")
    parser.add_argument("output", type=Path, metavar="OUT.gguf")
    choice = parser.add_mutually_exclusive_group(required=True)
    format_help = f"a format's name, a .quant file, or one of llama.cpp's mixes: {', '.join(mix_names())}"
    choice.add_argument("--format", metavar="F", help=format_help)
    choice.add_argument("--like", type=Path, metavar="OTHER.gguf", help="give each tensor its type in this file")
    parser.add_argument("--dry-run", action="store_true", help="print the plan and the size, and write nothing")
    add_force(parser, "overwrite OUT.gguf if it exists, and accept a model that is quantized already")
    add_conversion_arguments(parser)


def add_conversion_arguments(parser: argparse.ArgumentParser) -> None:
    """The options that `qgen compare` shares."""
    tensor_help = "another format, or F16, BF16, F32 or keep, for some tensors, as in ffn_down=F or 'blk.[0-3].*=F'"
    parser.add_argument("--tensor", type=_pair, action="append", default=[], metavar="PATTERN=FORMAT", help=tensor_help)
    parser.add_argument("--pure", action="store_true", help="treat all matrices alike, even the output layer")
    parser.add_argument("--imatrix", type=Path, metavar="FILE", help="an importance matrix from llama.cpp")
    parser.add_argument("--device", type=cpu_or_cuda, default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    parser.add_argument("--threads", type=positive, metavar="N", help="use at most so many CPU cores (default: all)")


def _pair(text: str) -> tuple[str, str]:
    pattern, _, name = text.partition("=")
    if not pattern or not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not PATTERN=FORMAT")
    if find_mix(name):
        raise argparse.ArgumentTypeError(f"{name} is a mix for a whole model, and a tensor takes one format")
    return pattern, name


def run(arguments: argparse.Namespace) -> None:
    model, has_imatrix = read_gguf(arguments.input), bool(arguments.imatrix)
    choice, sources = _choice(model, arguments)
    inputs = [*sources, *files_read(model, [], arguments)]
    check_outputs([arguments.output], inputs, force=arguments.force or arguments.dry_run)
    quantized = next((tensor for tensor in model.values() if tensor.unscaled.format), None)
    if quantized and not arguments.force:
        cause = f"{arguments.input} is quantized already ({quantized.name} is in {quantized.type_name})"
        raise Error(f"{cause}, and errors add up; start from the F16, BF16 or F32 model, or give --force")
    steps = steps_for(model, choice, arguments, has_imatrix)
    file_type = choice.file_type if isinstance(choice, Assignment) else None
    conversion = plan_conversion(model, steps, load_imatrix(arguments.imatrix, model), file_type)
    if arguments.dry_run:
        _print_plan(conversion, has_imatrix)
    else:
        convert_with_progress(conversion, arguments.output, arguments, overwrite=arguments.force)
        _print_outcomes(conversion, has_imatrix)
    before = size_text(sum(path.stat().st_size for path in model.paths))
    size = size_text(conversion.size) + f" ({conversion.size} bytes)" * arguments.dry_run
    say(f"{arguments.output}: {size}, from {before}; {file_bits(conversion):.2f} bits a weight.")
    say(_programs_text(steps))


def _choice(model: GgufFile, arguments: argparse.Namespace) -> tuple[Target | Assignment, list[Path]]:
    """What --format or --like asks for, and the files that say so."""
    if arguments.like:
        if arguments.pure:
            raise Error("--pure gives all matrices one format, and --like gives each its own; leave one of them out")
        other = read_gguf(arguments.like)
        return types_like(model, other), other.paths
    name = arguments.format
    if mix := find_mix(name):
        if arguments.pure:
            cause = f"--pure gives all matrices one format, and {mix.name} is a mix of several"
            raise Error(f"{cause}; leave --pure out, or give --format {mix.format.name}")
        return mix.assignment(model, bool(arguments.imatrix)), []
    if is_plain(name):
        return load_target(name), []
    check_spelling(name)
    return load_target(name), files_of(name)


def files_read(model: GgufFile, formats: Sequence[str], arguments: argparse.Namespace) -> list[Path | None]:
    names = [name for name in (*formats, *(name for _, name in arguments.tensor)) if not is_plain(name)]
    return [*model.paths, arguments.imatrix, *(path for name in names for path in files_of(name))]


def steps_for(
    model: GgufFile, default: Target | Assignment, arguments: argparse.Namespace, has_imatrix: bool
) -> list[Step]:
    overrides = [(pattern, load_target(name)) for pattern, name in arguments.tensor]
    return recipe(model, default, overrides, pure=arguments.pure, has_imatrix=has_imatrix)


def file_bits(conversion: Conversion) -> float:
    """The bits a weight of the whole new file."""
    return 8 * conversion.size / max(sum(math.prod(entry.shape) for entry in conversion.entries), 1)


def load_imatrix(path: Path | None, model: GgufFile) -> Imatrix:
    imatrix = read_imatrix(path) if path else {}
    if imatrix and not any(name in model for name in imatrix):
        raise Error(f"{path} is another model's: it names none of the tensors of {model.paths[0]}")
    return imatrix


def convert_with_progress(
    conversion: Conversion, path: Path, arguments: argparse.Namespace, overwrite: bool = False, what: str = "Quantizing"
) -> None:
    weights = sum(math.prod(outcome.entry.shape) for outcome in conversion.outcomes if outcome.step.target is not None)
    with progress_bar(what, weights) as advance:
        convert_model(conversion, path, arguments.device, advance, overwrite, arguments.threads)


def _print_plan(conversion: Conversion, has_imatrix: bool) -> None:
    rows = [(*_cells(outcome), _notes(outcome, has_imatrix)) for outcome in _listed(conversion)]
    print_table(("tensor", "format", "shape", "size", ""), rows, text=(0, 1, 4))
    converted, kept = _counts(conversion)
    say(f"\n{converted} tensors would be converted, and {kept} kept. Nothing was written.")


def _print_outcomes(conversion: Conversion, has_imatrix: bool) -> None:
    listed = _listed(conversion)
    rows = [(*_cells(outcome), f"{relative_error([outcome]):.4f}", _notes(outcome, has_imatrix)) for outcome in listed]
    print_table(("tensor", "format", "shape", "size", "error", ""), rows, text=(0, 1, 5))
    converted, kept = _counts(conversion)
    say(f"\n{converted} tensors converted, with an error of {relative_error(listed):.4f}; {kept} kept.")


def _listed(conversion: Conversion) -> list[Outcome]:
    return [outcome for outcome in conversion.outcomes if outcome.step.target is not None or outcome.step.note]


def _counts(conversion: Conversion) -> tuple[int, int]:
    """The numbers of tensors that are converted and that are kept."""
    kept = sum(outcome.step.target is None for outcome in conversion.outcomes)
    return len(conversion.outcomes) - kept, kept


def _programs_text(steps: Sequence[Step]) -> str:
    lacking = formats_lacking(step.stored for step in steps if isinstance(step.stored, Format))
    able = ["qgen", *(program for program, names in lacking.items() if not names)]
    unable = "".join(f"; {program} lacks {', '.join(names)}" for program, names in lacking.items() if names)
    return f"Its formats run in: {', '.join(able)}{unable}."


def _cells(outcome: Outcome) -> tuple[str, ...]:
    return outcome.entry.name, outcome.type_name, shape_text(outcome.entry.shape), size_text(outcome.entry.size)


def _notes(outcome: Outcome, has_imatrix: bool) -> str:
    lacks = has_imatrix and outcome.importance is None and outcome.step.target is not None
    return "; ".join(filter(None, (outcome.step.note, "no importance" * lacks)))
