"""Set formats against the built-in ones of nearby size, on a model's tensors."""

import argparse
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from qgen.cli import quantize
from qgen.cli.options import positive
from qgen.cli.outputs import add_force, check_outputs
from qgen.cli.plots import check_plot, drawing
from qgen.cli.terminal import print_table, say, tracked
from qgen.codegen.errors import Error
from qgen.codegen.format import Format, format_names, load_format
from qgen.codegen.text import read_text
from qgen.convert.mixes import find_mix, weight_matrices
from qgen.convert.model import plan_conversion, relative_error
from qgen.convert.sampling import sampled_errors
from qgen.gguf.file import GgufFile, Tensor, read_gguf
from qgen.gguf.imatrix import write_imatrix
from qgen.runtime.device import CORES
from qgen.runtime.files import scratch_folder

if TYPE_CHECKING:
    from qgen.torch.evaluation import Score


@dataclass
class _Row:
    format: Format
    is_asked: bool
    bits: float
    error: float
    score: "Score | None" = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.gguf", help="best in F16, BF16 or F32")
    add("formats", nargs="+", metavar="FORMAT|FILE.quant")
    nearby_help = "built-in formats on each side (default: 2)"
    add("--nearby", type=int, choices=range(21), default=2, metavar="N", help=nearby_help)
    add("--text", type=Path, metavar="FILE", help="add perplexity and KL divergence on this text; needs [torch]")
    add("--chunks", type=positive, default=16, metavar="N", help="of 512 tokens of the text, at most (default: 16)")
    add("--save-imatrix", type=Path, metavar="OUT.gguf", help="gather the importance from the text, use it and save it")
    add("--plot", type=Path, metavar="OUT.png", help="draw error against bits")
    add_force(parser)
    quantize.add_conversion_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    if mix := next(filter(None, map(find_mix, arguments.formats)), None):
        raise Error(f"{mix.name} is a mix, and this command compares single formats, such as {mix.format.name}")
    model, asked = read_gguf(arguments.model), list(dict.fromkeys(map(load_format, arguments.formats)))
    _check(model, arguments)
    layers = _layers(model)
    for fmt in asked:
        if not _fitting(fmt, layers):
            raise Error(f"{model.paths[0]} has no weight matrix whose columns are a multiple of {fmt.block}")
    formats = list(dict.fromkeys([*asked, *(near for fmt in asked for near in _nearby(fmt, layers, arguments.nearby))]))
    original = None
    if arguments.text:
        rows, original = _scored_rows(model, formats, asked, arguments)
    else:
        rows = _sampled_rows(model, formats, asked, arguments)
    rows.sort(key=lambda row: (row.bits, -row.error))
    _print(rows, original)
    _print_notes(rows, layers, arguments)
    if arguments.plot:
        _plot(arguments.plot, rows, arguments.model.name)


def _check(model: GgufFile, arguments: argparse.Namespace) -> None:
    if arguments.save_imatrix and (arguments.imatrix or not arguments.text):
        raise Error("--save-imatrix needs --text, and takes the place of --imatrix")
    if (arguments.pure or arguments.tensor) and not arguments.text:
        raise Error("--pure and --tensor need --text, without which no whole model is quantized")
    inputs = [arguments.text, *quantize.files_read(model, arguments.formats, arguments)]
    check_outputs((arguments.plot, arguments.save_imatrix), inputs, arguments.force)
    if arguments.plot:
        check_plot(arguments.plot)


def _layers(model: GgufFile) -> list[Tensor]:
    """The weight matrices, without the embedding and the output."""
    matrices = weight_matrices(model)
    return [tensor for tensor in matrices if tensor.name.startswith("blk.")] or matrices


def _fitting(fmt: Format, tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.shape[-1] % fmt.block == 0]


def _bits(fmt: Format, tensors: list[Tensor]) -> float:
    stored = sum(math.prod(tensor.shape[:-1]) * fmt.row_bytes(tensor.shape[-1]) for tensor in tensors)
    return 8 * stored / sum(math.prod(tensor.shape) for tensor in tensors)


def _nearby(asked: Format, layers: list[Tensor], count: int) -> list[Format]:
    """The built-in formats next in size, of those that fit every matrix that the asked one fits."""
    tensors = _fitting(asked, layers)
    others = [fmt for fmt in map(load_format, format_names()) if fmt != asked and _fitting(fmt, tensors) == tensors]
    extra_bits = {fmt: _bits(fmt, tensors) - _bits(asked, tensors) for fmt in others}
    nearest = sorted(others, key=lambda fmt: abs(extra_bits[fmt]))
    smaller, larger = [fmt for fmt in nearest if extra_bits[fmt] <= 0], [fmt for fmt in nearest if extra_bits[fmt] > 0]
    return smaller[:count] + larger[:count]


def _sampled_rows(
    model: GgufFile, formats: list[Format], asked: list[Format], arguments: argparse.Namespace
) -> list[_Row]:
    layers, imatrix = _layers(model), quantize.load_imatrix(arguments.imatrix, model)
    tensors = {fmt: _fitting(fmt, layers) for fmt in formats}
    errors = tracked(sampled_errors(tensors, imatrix, arguments.device, arguments.threads), "Sampling", len(formats))
    return [_Row(fmt, fmt in asked, _bits(fmt, tensors[fmt]), e) for fmt, e in zip(formats, errors, strict=True)]


def _scored_rows(
    model: GgufFile, formats: list[Format], asked: list[Format], arguments: argparse.Namespace
) -> tuple[list[_Row], "Score"]:
    """Each row describes the file that `qgen quantize` writes for its format. The score is the original model's."""
    text, imatrix = read_text(arguments.text), quantize.load_imatrix(arguments.imatrix, model)
    has_imatrix = bool(arguments.imatrix or arguments.save_imatrix)
    recipes = {fmt: quantize.steps_for(model, fmt, arguments, has_imatrix) for fmt in formats}
    from qgen.torch.evaluation import Evaluation

    if arguments.threads:
        import torch

        torch.set_num_threads(min(arguments.threads, CORES))
    evaluation, rows = Evaluation(model, text, arguments.chunks, arguments.device), []
    if arguments.save_imatrix:
        write_imatrix(arguments.save_imatrix, evaluation.sums, arguments.text.name, *evaluation.chunks.shape)
        imatrix = quantize.load_imatrix(arguments.save_imatrix, model)
    for fmt, steps in recipes.items():
        with scratch_folder(Path(tempfile.gettempdir())) as folder:
            path = folder / "model.gguf"
            conversion = plan_conversion(model, steps, imatrix)
            quantize.convert_with_progress(conversion, path, arguments, what=fmt.name)
            bits, error = quantize.file_bits(conversion), relative_error(conversion.outcomes)
            rows.append(_Row(fmt, fmt in asked, bits, error, evaluation.score(path)))
    return rows, evaluation.original


def _print(rows: list[_Row], original: "Score | None") -> None:
    def scores(score: "Score | None") -> list[str]:
        return [f"{score.perplexity:.3f}", f"{score.divergence:.5f}"] if score else []

    lines = [["*" * r.is_asked, r.format.name, f"{r.bits:.3f}", f"{r.error:.4f}", *scores(r.score)] for r in rows]
    if original:
        lines.append(["", "original", "", "", *scores(original)])
    print_table(("", "format", "bits", "error", *["perplexity", "KL divergence"] * bool(original)), lines, text=(0, 1))


def _print_notes(rows: list[_Row], layers: list[Tensor], arguments: argparse.Namespace) -> None:
    weighted = "weighted by importance" if arguments.imatrix or arguments.save_imatrix else "unweighted"
    if arguments.text:
        say(f"\nEach row is the whole file that `qgen quantize` writes. The error is relative, and {weighted}.")
    else:
        say(f"\nThe error is relative, {weighted}, on a sample of the rows of the layers' {len(layers)} matrices.")
    rest = "the others get a format with a smaller block" if arguments.text else "the others are left out"
    for row in rows:
        if (count := len(_fitting(row.format, layers))) < len(layers):
            say(f"{row.format.name} fits the columns of {count} of the {len(layers)} matrices; {rest}.")


def _plot(path: Path, rows: list[_Row], model_name: str) -> None:
    with drawing(path, model_name.replace("$", r"\$"), "bits a weight", "relative error") as axes:
        for is_asked, label, style in ((False, "built in", "oC7"), (True, "asked for", "DC3")):
            if chosen := [row for row in rows if row.is_asked == is_asked]:
                axes.plot([row.bits for row in chosen], [row.error for row in chosen], style, label=label)
        for row in rows:
            axes.annotate(row.format.name, (row.bits, row.error), xytext=(5, 3), textcoords="offset points", size=8)
        axes.margins(0.12)
