"""Set formats against the built-in ones of nearby size, on a model's tensors."""

import argparse
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from qgen.cli.converting import (
    add_conversion_arguments,
    files_read,
    load_imatrix,
    overrides,
    prepare_torch,
    single_formats,
    write_model,
)
from qgen.cli.layers import MODEL_HELP, check_some_fit, file_named, fitting, layers_of, paths_of_model, pretrained
from qgen.cli.options import positive
from qgen.cli.outputs import add_force, check_outputs
from qgen.cli.plots import check_plot, drawing
from qgen.cli.terminal import print_table, progress_bar, say, tracked
from qgen.codegen.errors import Error
from qgen.codegen.format import Format, format_names, load_format
from qgen.codegen.text import read_text
from qgen.convert.model import plan_conversion, relative_error
from qgen.convert.recipe import recipe
from qgen.convert.sampling import Sampled, sampled_errors
from qgen.gguf.file import GgufFile, read_gguf
from qgen.gguf.imatrix import Imatrix, write_imatrix
from qgen.runtime.files import scratch_folder

if TYPE_CHECKING:
    from qgen.calibration.pretrained import Pretrained
    from qgen.calibration.rounding import Rounder
    from qgen.torch.evaluation import Score


@dataclass
class _Row:
    format: Format
    bits: float
    error: float
    score: "Score | None" = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("formats", nargs="+", metavar="FORMAT|FILE.quant")
    nearby_help = "built-in formats on each side (default: 2)"
    add("--nearby", type=int, choices=range(21), default=2, metavar="N", help=nearby_help)
    add(
        "--text", type=Path, metavar="FILE", help="calibrate on half of this text, and score on the rest; needs [torch]"
    )
    add("--chunks", type=positive, default=16, metavar="N", help="of 512 tokens of each half, at most (default: 16)")
    add("--save-imatrix", type=Path, metavar="OUT.gguf", help="also save the importance that the text gives")
    add("--plot", type=Path, metavar="OUT.png", help="draw error against bits")
    add_force(parser)
    add_conversion_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    path, asked = Path(arguments.model), single_formats(arguments.formats, "this command compares")
    file = file_named(arguments.model)
    _check(file, arguments)
    text = read_text(arguments.text) if arguments.text else None
    rounder = prepare_torch(arguments) if text is not None else None
    model = pretrained(arguments.model, arguments.device if arguments.text else "cpu") if file is None else file
    layers = layers_of(model)
    for fmt in asked:
        check_some_fit(fmt, layers, arguments.model)
    formats = list(dict.fromkeys([*asked, *(near for fmt in asked for near in _nearby(fmt, layers, arguments.nearby))]))
    imatrix, original = {} if file is None else load_imatrix(arguments.imatrix, file), None
    if text is None or rounder is None:
        rows = _sampled_rows(layers, formats, imatrix, arguments)
    elif isinstance(model, GgufFile):
        rows, original = _scored_files(model, formats, imatrix, text, rounder, arguments)
    else:
        rows, original = _scored_models(model, formats, text, rounder, arguments)
    rows.sort(key=lambda row: (row.bits, -row.error))
    _print(rows, asked, original)
    _print_notes(rows, layers, file is not None, arguments)
    if arguments.plot:
        _plot(arguments.plot, rows, asked, path.name)


def _check(file: GgufFile | None, arguments: argparse.Namespace) -> None:
    if file is None and (arguments.imatrix or arguments.save_imatrix or arguments.tensor):
        raise Error(f"--imatrix, --save-imatrix and --tensor name a GGUF file's tensors, and {arguments.model} is none")
    if arguments.save_imatrix and not arguments.text:
        raise Error("--save-imatrix needs --text")
    if (arguments.pure or arguments.tensor) and not arguments.text:
        raise Error("--pure and --tensor need --text, without which no whole model is quantized")
    inputs = [*paths_of_model(arguments.model, file), *files_read(arguments.formats, arguments)]
    check_outputs((arguments.plot, arguments.save_imatrix), inputs, arguments.force)
    if arguments.plot:
        check_plot(arguments.plot)


def _bits(fmt: Format, tensors: Sequence[Sampled]) -> float:
    stored = sum(math.prod(tensor.shape[:-1]) * fmt.row_bytes(tensor.shape[-1]) for tensor in tensors)
    return 8 * stored / sum(math.prod(tensor.shape) for tensor in tensors)


def _nearby(asked: Format, layers: Sequence[Sampled], count: int) -> list[Format]:
    """The built-in formats next in size, of those that fit every matrix that the asked one fits."""
    tensors = fitting(asked, layers)
    others = [fmt for fmt in map(load_format, format_names()) if fmt != asked and fitting(fmt, tensors) == tensors]
    extra_bits = {fmt: _bits(fmt, tensors) - _bits(asked, tensors) for fmt in others}
    nearest = sorted(others, key=lambda fmt: abs(extra_bits[fmt]))
    smaller, larger = [fmt for fmt in nearest if extra_bits[fmt] <= 0], [fmt for fmt in nearest if extra_bits[fmt] > 0]
    return smaller[:count] + larger[:count]


def _sampled_rows(
    layers: Sequence[Sampled], formats: list[Format], imatrix: Imatrix, arguments: argparse.Namespace
) -> list[_Row]:
    tensors = {fmt: fitting(fmt, layers) for fmt in formats}
    errors = sampled_errors(tensors, imatrix, arguments.device or "cpu", arguments.threads)
    pairs = zip(formats, tracked(errors, "Sampling", len(formats)), strict=True)
    return [_Row(fmt, _bits(fmt, tensors[fmt]), error) for fmt, error in pairs]


def _scored_files(
    model: GgufFile,
    formats: list[Format],
    imatrix: Imatrix,
    text: str,
    rounder: "Rounder",
    arguments: argparse.Namespace,
) -> tuple[list[_Row], "Score"]:
    """Each row describes the file that `qgen quantize` writes for its format. The score is the original model's."""
    from qgen.calibration.files import Calibration
    from qgen.calibration.hollow import HollowModel
    from qgen.torch.evaluation import Evaluation, decoded_model, importance_sums

    recipes = {fmt: recipe(model, fmt, overrides(arguments), pure=arguments.pure, has_imatrix=True) for fmt in formats}
    hollow, rows = HollowModel(model, arguments.device), []
    studied, scored = hollow.cutter().halves(text, arguments.chunks, arguments.text)
    original = decoded_model(model, arguments.device)
    if arguments.save_imatrix:
        sums = importance_sums(original, model, studied)
        write_imatrix(arguments.save_imatrix, sums, arguments.text.name, *studied.shape)
    evaluation, calibration = Evaluation(original, scored), Calibration(hollow, studied, imatrix, rounder, progress_bar)
    del original
    for fmt, steps in recipes.items():
        with scratch_folder(Path(tempfile.gettempdir())) as folder:
            conversion, path = plan_conversion(model, steps, imatrix), folder / "model.gguf"
            write_model(conversion, path, arguments, calibration, what=fmt.name)
            score = evaluation.score(decoded_model(read_gguf(path), arguments.device))
            rows.append(_Row(fmt, conversion.bits, relative_error(conversion.outcomes), score))
    return rows, evaluation.original


def _scored_models(
    model: "Pretrained", formats: list[Format], text: str, rounder: "Rounder", arguments: argparse.Namespace
) -> tuple[list[_Row], "Score"]:
    from qgen.torch.evaluation import Evaluation

    studied, scored = model.cutter().halves(text, arguments.chunks, arguments.text)
    evaluation = Evaluation(model.model, scored)

    def row(fmt: Format) -> _Row:
        trial = model.trial(fmt, studied, rounder)
        return _Row(fmt, trial.bits, trial.error, evaluation.score(trial.model))

    return list(map(row, tracked(formats, "Quantizing"))), evaluation.original


def _print(rows: list[_Row], asked: list[Format], original: "Score | None") -> None:
    def scores(score: "Score | None") -> list[str]:
        return [f"{score.perplexity:.3f}", f"{score.divergence:.5f}"] if score else []

    lines = [
        ["*" * (r.format in asked), r.format.name, f"{r.bits:.3f}", f"{r.error:.4f}", *scores(r.score)] for r in rows
    ]
    if original:
        lines.append(["", "original", "", "", *scores(original)])
    print_table(("", "format", "bits", "error", *["perplexity", "KL divergence"] * bool(original)), lines, text=(0, 1))


def _print_notes(rows: list[_Row], layers: Sequence[Sampled], is_file: bool, arguments: argparse.Namespace) -> None:
    if arguments.text:
        whole = (
            "the whole file that `qgen quantize` writes" if is_file else "the layers' matrices; the rest is unchanged"
        )
        say(f"\nEach row describes {whole}. The error is relative, in the matrices' outputs.")
        say(f"The text's first half calibrates, on the device {arguments.device}, and its second half is scored.")
    else:
        weighted = "weighted by importance" if arguments.imatrix else "unweighted"
        say(f"\nThe error is relative, {weighted}, on a sample of the rows of the layers' {len(layers)} matrices.")
    rest = "the others get a format with a smaller block" if arguments.text else "the others are left out"
    for row in rows:
        if (count := len(fitting(row.format, layers))) < len(layers):
            say(f"{row.format.name} fits the columns of {count} of the {len(layers)} matrices; {rest}.")


def _plot(path: Path, rows: list[_Row], asked: list[Format], model_name: str) -> None:
    with drawing(path, model_name.replace("$", r"\$"), "bits a weight", "relative error") as axes:
        for is_asked, label, style in ((False, "built in", "oC7"), (True, "asked for", "DC3")):
            if chosen := [row for row in rows if (row.format in asked) == is_asked]:
                axes.plot([row.bits for row in chosen], [row.error for row in chosen], style, label=label)
        for row in rows:
            axes.annotate(row.format.name, (row.bits, row.error), xytext=(5, 3), textcoords="offset points", size=8)
        axes.margins(0.12)
