"""Quantize a GGUF model into a new file."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from qgen.cli.converting import (
    add_conversion_arguments,
    files_read,
    load_imatrix,
    model_and_chunks,
    overrides,
    prepare_torch,
    single_formats,
    write_model,
)
from qgen.cli.options import byte_count, positive, positive_number
from qgen.cli.outputs import add_force, check_outputs
from qgen.cli.terminal import print_table, progress_bar, say, shape_text, size_text
from qgen.codegen.errors import Error
from qgen.codegen.format import Format, files_of
from qgen.codegen.text import read_text
from qgen.convert.budget import Budget, usual_sensitivities, weight_count
from qgen.convert.like import types_like
from qgen.convert.mixes import Assignment, check_spelling, find_mix, mix_names
from qgen.convert.model import Conversion, Outcome, plan_conversion, relative_error
from qgen.convert.programs import formats_lacking
from qgen.convert.recipe import Step, Target, is_plain, load_target, recipe
from qgen.gguf.file import GgufFile, read_gguf
from qgen.gguf.imatrix import Imatrix

if TYPE_CHECKING:
    from qgen.calibration.files import Calibration

_FEW_BITS = 3  # below this, a model is ruined unless the quantizer knows something of its inputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, metavar="IN.gguf")
    add("output", type=Path, metavar="OUT.gguf")
    choose = parser.add_mutually_exclusive_group(required=True).add_argument
    format_help = f"a format's name, a .quant file, or one of llama.cpp's mixes: {', '.join(mix_names())}"
    choose("--format", metavar="F", help=format_help)
    choose("--like", type=Path, metavar="OTHER.gguf", help="give each tensor its type in this file")
    choose("--size", type=byte_count, help="choose each tensor's format, for a file of at most this size, as in 4.2GB")
    choose("--bits", type=positive_number, help="the same, for at most so many bits a weight, as in 3.5")
    among_help = "the formats that --size and --bits choose from (default: llama.cpp's)"
    add("--among", type=lambda text: text.split(","), default=[], metavar="F,F,...", help=among_help)
    add("--text", type=Path, metavar="FILE", help="calibrate on this text, for a much better model; needs [torch]")
    add("--chunks", type=positive, default=128, metavar="N", help="of 512 tokens of the text, at most (default: 128)")
    add("--dry-run", action="store_true", help="print the plan and the size, and write nothing")
    add_force(parser, "overwrite OUT.gguf if it exists, and accept a model that is quantized already")
    add_conversion_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    model, knows_inputs = read_gguf(arguments.input), bool(arguments.imatrix or arguments.text)
    choice, sources = _choice(model, arguments, knows_inputs)
    inputs = [*sources, *model.paths, *files_read(arguments.among, arguments)]
    check_outputs([arguments.output], inputs, force=arguments.force or arguments.dry_run)
    quantized = next((tensor for tensor in model.values() if tensor.unscaled.format), None)
    if quantized and not arguments.force:
        cause = f"{arguments.input} is quantized already ({quantized.name} is in {quantized.type_name})"
        raise Error(f"{cause}, and errors add up; start from the F16, BF16 or F32 model, or give --force")
    imatrix = load_imatrix(arguments.imatrix, model)
    calibration = _calibration(model, imatrix, arguments) if arguments.text else None
    if isinstance(choice, Budget):
        sensitivities = calibration.survey.sensitivities if calibration else usual_sensitivities(model)
        choice = choice.assignment(sensitivities, arguments.device or "cpu", arguments.threads)
    steps = recipe(model, choice, overrides(arguments), pure=arguments.pure, has_imatrix=knows_inputs)
    conversion = plan_conversion(model, steps, imatrix, choice.file_type if isinstance(choice, Assignment) else None)
    refusal = None if knows_inputs else _too_few_bits(conversion)
    if arguments.dry_run:
        _print_plan(conversion, bool(arguments.imatrix) and not calibration)
    elif refusal:
        raise Error(refusal)
    else:
        write_model(conversion, arguments.output, arguments, calibration, overwrite=arguments.force)
        _print_outcomes(conversion, knows_inputs)
    before = size_text(sum(path.stat().st_size for path in model.paths))
    size = size_text(conversion.size) + f" ({conversion.size} bytes)" * arguments.dry_run
    say(f"{arguments.output}: {size}, from {before}; {conversion.bits:.2f} bits a weight.")
    if calibration:
        say(f"The calibration takes {shape_text(calibration.chunks.shape)} tokens, on the device {arguments.device}.")
    elif arguments.size or arguments.bits:
        say("The formats follow what is usual for each kind of tensor. With --text, they are chosen for this model.")
    if refusal:
        say(f"Without --dry-run, this is refused: {refusal}.")
    say(_programs_text(steps))


def _choice(
    model: GgufFile, arguments: argparse.Namespace, knows_inputs: bool
) -> tuple[Target | Assignment | Budget, list[Path]]:
    """What --format, --like, --size or --bits asks for, and the files that say so."""
    if arguments.pure and arguments.format is None:
        option = "--like" if arguments.like else "--bits" if arguments.bits else "--size"
        raise Error(f"--pure gives all matrices one format, and {option} gives each its own; leave one of them out")
    if arguments.size is not None or arguments.bits:
        size = int(arguments.bits * weight_count(model) / 8) if arguments.bits else arguments.size
        return Budget(model, size, single_formats(arguments.among, "--among takes"), overrides(arguments)), []
    if arguments.among:
        raise Error("--among needs --size or --bits")
    if arguments.like:
        other = read_gguf(arguments.like)
        return types_like(model, other), other.paths
    name = arguments.format
    if mix := find_mix(name):
        if arguments.pure:
            cause = f"--pure gives all matrices one format, and {mix.name} is a mix of several"
            raise Error(f"{cause}; leave --pure out, or give --format {mix.format.name}")
        return mix.assignment(model, knows_inputs), []
    if is_plain(name):
        return load_target(name), []
    check_spelling(name)
    return load_target(name), files_of(name)


def _calibration(model: GgufFile, imatrix: Imatrix, arguments: argparse.Namespace) -> "Calibration":
    text, rounder = read_text(arguments.text), prepare_torch(arguments)
    from qgen.calibration.files import Calibration

    return Calibration(*model_and_chunks(model, text, arguments), imatrix, rounder, progress_bar)


def _too_few_bits(conversion: Conversion) -> str | None:
    """Goes by the layers' matrices that are converted, since a small model's embedding would hide their few bits."""
    converted = [outcome.entry for outcome in conversion.outcomes if outcome.step.target is not None]
    entries = [entry for entry in converted if entry.name.startswith("blk.")] or converted
    size, weights = sum(entry.size for entry in entries), sum(math.prod(entry.shape) for entry in entries)
    if 8 * size >= _FEW_BITS * weights:
        return None
    cause = f"the matrices would get {math.floor(800 * size / weights) / 100:.2f} bits a weight"
    return f"{cause}, and below {_FEW_BITS} a model is ruined unless its inputs are known; give --text or --imatrix"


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
    lacks = has_imatrix and outcome.importance is None and not outcome.calibrated and outcome.step.target is not None
    return "; ".join(filter(None, (outcome.step.note, "no importance" * lacks)))
