"""Learn a spec's tables from a model's weights, and write a spec that holds them."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from qgen.cli.converting import load_imatrix, model_and_chunks, single_formats
from qgen.cli.layers import MODEL_HELP, check_some_fit, file_named, fitting, layers_of, paths_of_model, pretrained
from qgen.cli.options import cpu_or_cuda, positive
from qgen.cli.outputs import add_force, check_outputs
from qgen.cli.terminal import printable, progress_bar, say
from qgen.codegen.errors import Error
from qgen.codegen.format import Format, files_of, format_from_source, format_names
from qgen.codegen.language import limits
from qgen.codegen.language.spec import Source
from qgen.codegen.text import read_text
from qgen.convert.mixes import find_mix
from qgen.convert.recipe import is_plain
from qgen.convert.sampling import sampled_slabs
from qgen.gguf.file import GgufFile
from qgen.gguf.imatrix import Imatrix, means
from qgen.runtime.files import replacing

if TYPE_CHECKING:
    from qgen.calibration.pretrained import Pretrained
    from qgen.codegen.quantizer.fitting.learning import Learnt

_SUFFIX = "_FIT"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("input", metavar="IN.quant", help="the spec whose tables are the start, or a built-in format's name")
    add("output", type=Path, metavar="OUT.quant", help="the new format is named after this file")
    choose = parser.add_mutually_exclusive_group().add_argument
    choose("--imatrix", type=Path, metavar="FILE", help="an importance matrix from llama.cpp")
    choose("--text", type=Path, metavar="FILE", help="take the importance from this text; needs [torch]")
    add("--chunks", type=positive, default=16, metavar="N", help="of 512 tokens of the text, at most (default: 16)")
    add("--device", type=cpu_or_cuda, default="cpu", help="where the model reads the text (default: cpu)")
    add_force(parser, "overwrite OUT.quant if it exists")


def run(arguments: argparse.Namespace) -> None:
    from qgen.codegen.quantizer.fitting import learning, samples, tables, text  # which load Numba

    (fmt,), file = single_formats([arguments.input], "this command fits"), file_named(arguments.model)
    _check(file, arguments)
    learnable, name = tables.Learnable(fmt), _name_for(arguments.output, fmt)
    note = f"Fitted from {fmt.name} to the weights of {printable(Path(arguments.model).name)}."
    text.check_room(learnable, name, note)
    prose = read_text(arguments.text) if arguments.text else None
    model = pretrained(arguments.model, arguments.device) if file is None else file
    check_some_fit(fmt, layers := layers_of(model), arguments.model)
    imatrix, matrices = _importance(model, prose, arguments), fitting(fmt, layers)
    rows = (samples.Rows(slab.name, slab.values, slab.importance) for slab in sampled_slabs(fmt, matrices, imatrix))
    with progress_bar("Fitting", learning.ROUNDS) as advance:
        learnt = learning.learn(learnable, rows, advance)
    written = text.fitted_text(fmt, learnt.values, name, note)
    format_from_source(Source(written, ()), str(arguments.output))  # nothing is written that cannot be read
    with replacing(arguments.output, overwrite=arguments.force) as draft:
        draft.write_bytes(written.encode())

    weighted = sum(tensor.name in imatrix for tensor in matrices)
    _print(f"{arguments.output}: the format {name}", learnt, f"{len(matrices)} of the layers' {len(layers)}", weighted)


def _print(written: str, learnt: "Learnt", matrices: str, weighted: int) -> None:
    say(f"{written}, with {' and '.join(learnt.values)} fitted to {learnt.weights} weights.")
    say(f"They come from {matrices} matrices, {weighted or 'none'} with importance.")
    before, after = learnt.error_before, learnt.error
    if after < before:
        say(f"On other weights of theirs, the relative error fell from {before:.4f} to {after:.4f}.")
    else:
        say(f"Nothing was found that lowers the relative error of {before:.4f}, so the values are as they were.")


def _check(file: GgufFile | None, arguments: argparse.Namespace) -> None:
    inputs = [*paths_of_model(arguments.model, file), *files_of(arguments.input), arguments.text, arguments.imatrix]
    check_outputs([arguments.output], inputs, arguments.force)
    if arguments.output.suffix.lower() != ".quant":
        raise Error(f"the output is a spec, so name it {arguments.output.stem}.quant, not {arguments.output.name}")
    if file is None and arguments.imatrix:
        raise Error(f"--imatrix names a GGUF file's tensors, and {arguments.model} is none; --text works for it")


def _name_for(output: Path, start: Format) -> str:
    """The file's name in capitals, unless the new format could then be taken for another."""
    name = re.sub(r"[^A-Z0-9]+", "_", output.stem.upper()).strip("_")
    name = name if name[:1].isalpha() else f"{start.name}_{name}".rstrip("_")
    name = name[: limits.NAME_CHARACTERS - len(_SUFFIX)]
    is_taken = name.upper() in map(str.upper, [*format_names(), start.name]) or find_mix(name) or is_plain(name)
    return name + _SUFFIX if is_taken else name


def _importance(model: "GgufFile | Pretrained", prose: str | None, arguments: argparse.Namespace) -> Imatrix:
    if prose is None:
        return load_imatrix(arguments.imatrix, model) if isinstance(model, GgufFile) else {}
    from qgen.torch.evaluation import decoded_model, importance_sums, input_sums

    if not isinstance(model, GgufFile):
        found = input_sums(model.model, model.cutter().chunks(prose, arguments.chunks, arguments.text))
        return {path: means(sums.squares, sums.counts) for path, sums in found.items()}
    _, chunks = model_and_chunks(model, prose, arguments)
    sums = importance_sums(decoded_model(model, arguments.device), model, chunks)
    return {name: means(*own) for name, own in sums.items()}
