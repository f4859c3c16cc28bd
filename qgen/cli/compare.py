"""Set formats against the built-in ones of nearby size, on a model's tensors."""

import argparse
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from qgen.cli.options import check_output, positive
from qgen.cli.plots import check_plot, drawing
from qgen.cli.quantize import add_importance_and_device, convert_with_progress, load_imatrix
from qgen.cli.terminal import print_table, say, tracked
from qgen.codegen.errors import Error
from qgen.codegen.format import Format, format_names, load_format
from qgen.runtime.convert.recipe import Step, is_weight_matrix
from qgen.runtime.convert.sampling import sampled_errors
from qgen.runtime.gguf_file import GgufFile, Tensor, read_gguf
from qgen.runtime.imatrix import Imatrix, means, write_imatrix

if TYPE_CHECKING:
    from qgen.torch.evaluation import Evaluation, Score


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
    add_importance_and_device(parser)


def run(arguments: argparse.Namespace) -> None:
    model, asked = read_gguf(arguments.model), list(dict.fromkeys(map(load_format, arguments.formats)))
    if arguments.save_imatrix and (arguments.imatrix or not arguments.text):
        raise Error("--save-imatrix needs --text, and takes the place of --imatrix")
    for output in filter(None, (arguments.plot, arguments.save_imatrix)):
        check_output(output, [*model.paths, arguments.text, arguments.imatrix, *map(Path, arguments.formats)])
    if arguments.plot:
        check_plot(arguments.plot)
    tensors = _tensors(model, asked)
    formats = [*asked, *_nearby(asked, tensors, arguments.nearby)]
    imatrix, evaluation = load_imatrix(arguments.imatrix, model), _evaluation(model, arguments)
    if evaluation and arguments.save_imatrix:
        write_imatrix(arguments.save_imatrix, evaluation.sums, arguments.text.name, *evaluation.chunks.shape)
        imatrix = {name: means(*sums) for name, sums in evaluation.sums.items()}

    errors = tracked(sampled_errors(tensors, formats, imatrix, arguments.device), "Sampling", len(formats))
    rows = [_Row(fmt, fmt in asked, _bits(fmt, tensors), error) for fmt, error in zip(formats, errors, strict=True)]
    rows.sort(key=lambda row: (row.bits, -row.error))
    for row in rows if evaluation else ():
        assert evaluation
        row.score = _score(evaluation, model, tensors, row.format, imatrix, arguments.device)
    _print(rows, evaluation)
    weighted = "weighted by importance" if imatrix else "unweighted"
    say(f"\nThe error is relative, {weighted}, on a sample of the rows of {len(tensors)} matrices.")
    if arguments.plot:
        _plot(arguments.plot, rows, arguments.model.name)


def _tensors(model: GgufFile, formats: list[Format]) -> list[Tensor]:
    """The layers' matrices that fit all the formats. The embedding and the output stay as they are."""
    block = math.lcm(*(fmt.block for fmt in formats))
    matrices = [tensor for tensor in model.values() if is_weight_matrix(tensor) and tensor.shape[-1] % block == 0]
    if not matrices:
        raise Error(f"{model.paths[0]} has no weight matrix whose columns are a multiple of {block}")
    return [tensor for tensor in matrices if tensor.name.startswith("blk.")] or matrices


def _bits(fmt: Format, tensors: list[Tensor]) -> float:
    stored = sum(math.prod(tensor.shape[:-1]) * fmt.row_bytes(tensor.shape[-1]) for tensor in tensors)
    return 8 * stored / sum(math.prod(tensor.shape) for tensor in tensors)


def _nearby(asked: list[Format], tensors: list[Tensor], count: int) -> list[Format]:
    others = [fmt for fmt in map(load_format, format_names()) if fmt not in asked]
    bits = {fmt: _bits(fmt, tensors) for fmt in others if all(t.shape[-1] % fmt.block == 0 for t in tensors)}
    chosen: list[Format] = []
    for size in (_bits(fmt, tensors) for fmt in asked):
        nearest = sorted(bits, key=lambda fmt: abs(bits[fmt] - size))
        chosen += [fmt for fmt in nearest if bits[fmt] <= size][:count]
        chosen += [fmt for fmt in nearest if bits[fmt] > size][:count]
    return list(dict.fromkeys(chosen))


def _evaluation(model: GgufFile, arguments: argparse.Namespace) -> "Evaluation | None":
    if not arguments.text:
        return None
    from qgen.torch.evaluation import Evaluation

    return Evaluation(model, arguments.text.read_text("utf-8-sig", "replace"), arguments.chunks, arguments.device)


def _score(
    evaluation: "Evaluation", model: GgufFile, tensors: list[Tensor], fmt: Format, imatrix: Imatrix, device: str
) -> "Score":
    steps = [Step(tensor.unscaled, fmt if tensor in tensors else None) for tensor in model.values()]
    with tempfile.TemporaryDirectory() as folder:
        convert_with_progress(model, steps, path := Path(folder, "model.gguf"), imatrix, device, fmt.name)
        return evaluation.score(path)


def _print(rows: list[_Row], evaluation: "Evaluation | None") -> None:
    def scores(score: "Score | None") -> list[str]:
        return [f"{score.perplexity:.3f}", f"{score.divergence:.5f}"] if score else []

    lines = [["*" * r.is_asked, r.format.name, f"{r.bits:.3f}", f"{r.error:.4f}", *scores(r.score)] for r in rows]
    if evaluation:
        lines.append(["", "original", "", "", *scores(evaluation.original)])
    print_table(
        ("", "format", "bits", "error", *["perplexity", "KL divergence"] * bool(evaluation)), lines, text=(0, 1)
    )


def _plot(path: Path, rows: list[_Row], model_name: str) -> None:
    with drawing(path, model_name.replace("$", r"\$"), "bits a weight", "relative error") as axes:
        for is_asked, label, style in ((False, "built in", "oC7"), (True, "asked for", "DC3")):
            if chosen := [row for row in rows if row.is_asked == is_asked]:
                axes.plot([row.bits for row in chosen], [row.error for row in chosen], style, label=label)
        for row in rows:
            axes.annotate(row.format.name, (row.bits, row.error), xytext=(5, 3), textcoords="offset points", size=8)
        axes.margins(0.12)
