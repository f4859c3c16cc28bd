"""The options and the steps that `qgen quantize` and `qgen compare` share."""

import argparse
import math
import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from qgen.cli.options import cpu_or_cuda, positive
from qgen.cli.terminal import progress_bar
from qgen.codegen.errors import Error
from qgen.codegen.format import Format, files_of, load_format
from qgen.convert.mixes import find_mix
from qgen.convert.model import Conversion, convert_model
from qgen.convert.recipe import Target, is_plain, load_target
from qgen.gguf.file import GgufFile
from qgen.gguf.imatrix import Imatrix, read_imatrix
from qgen.runtime.device import CORES
from qgen.runtime.files import scratch_folder

if TYPE_CHECKING:
    from torch import Tensor

    from qgen.calibration.files import Calibration
    from qgen.calibration.hollow import HollowModel
    from qgen.calibration.rounding import Rounder


def add_conversion_arguments(parser: argparse.ArgumentParser) -> None:
    tensor_help = "another format, or F16, BF16, F32 or keep, for some tensors, as in ffn_down=F or 'blk.[0-3].*=F'"
    parser.add_argument("--tensor", type=_pair, action="append", default=[], metavar="PATTERN=FORMAT", help=tensor_help)
    parser.add_argument("--pure", action="store_true", help="treat all matrices alike, even the output layer")
    parser.add_argument("--imatrix", type=Path, metavar="FILE", help="an importance matrix from llama.cpp")
    device_help = "cpu, cuda or cuda:N (default: cpu, but with --text a GPU, if torch finds one and CuPy is installed)"
    parser.add_argument("--device", type=cpu_or_cuda, help=device_help)
    parser.add_argument("--threads", type=positive, metavar="N", help="use at most so many CPU cores (default: all)")


def _pair(text: str) -> tuple[str, str]:
    pattern, _, name = text.partition("=")
    if not pattern or not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not PATTERN=FORMAT")
    if find_mix(name):
        raise argparse.ArgumentTypeError(f"{name} is a mix for a whole model, and a tensor takes one format")
    return pattern, name


def single_formats(names: Sequence[str], taker: str) -> list[Format]:
    """The distinct formats with these names. `taker` is what refuses a mix, as in "--among takes"."""
    if mix := next(filter(None, map(find_mix, names)), None):
        raise Error(f"{mix.name} is a mix, and {taker} single formats, such as {mix.format.name}")
    return list(dict.fromkeys(map(load_format, names)))


def overrides(arguments: argparse.Namespace) -> list[tuple[str, Target]]:
    return [(pattern, load_target(name)) for pattern, name in arguments.tensor]


def files_read(formats: Sequence[str], arguments: argparse.Namespace) -> list[Path | None]:
    """The inputs other than the model."""
    names = [name for name in (*formats, *(name for _, name in arguments.tensor)) if not is_plain(name)]
    return [arguments.text, arguments.imatrix, *(path for name in names for path in files_of(name))]


def load_imatrix(path: Path | None, model: GgufFile) -> Imatrix:
    imatrix = read_imatrix(path) if path else {}
    if imatrix and not any(name in model for name in imatrix):
        raise Error(f"{path} is another model's: it names none of the tensors of {model.paths[0]}")
    return imatrix


def prepare_torch(arguments: argparse.Namespace) -> "Rounder":
    """For --text: settles `arguments.device`, and keeps torch within --threads."""
    from qgen.calibration.rounding import Rounder  # this import names the extra if torch is missing

    # isort: split
    import torch

    if arguments.threads:
        torch.set_num_threads(min(arguments.threads, CORES))
    arguments.device = arguments.device or ("cuda" if find_spec("cupy") and torch.cuda.is_available() else "cpu")
    return Rounder(arguments.device, min(arguments.threads or CORES, CORES))


def model_and_chunks(model: GgufFile, text: str, arguments: argparse.Namespace) -> tuple["HollowModel", "Tensor"]:
    """For --text: the model, ready to run a layer at a time, and the text's tokens."""
    from qgen.calibration.hollow import HollowModel

    try:
        hollow = HollowModel(model, arguments.device)
        cutter = hollow.cutter()
    except Error as error:
        raise Error(f"--text must run the model, and cannot: {error}. --imatrix works without running it") from None
    return hollow, cutter.chunks(text, arguments.chunks, arguments.text)


def write_model(
    conversion: Conversion,
    path: Path,
    arguments: argparse.Namespace,
    calibration: "Calibration | None",
    *,
    overwrite: bool = False,
    what: str = "Quantizing",
) -> None:
    """Converts the weights, and shows the progress."""
    with scratch_folder(Path(os.path.realpath(path)).parent) as folder:
        if calibration:
            calibration.quantize(conversion, folder, what)
        left = [
            outcome for outcome in conversion.outcomes if outcome.step.target is not None and not outcome.calibrated
        ]
        with progress_bar(what, sum(math.prod(outcome.entry.shape) for outcome in left)) as advance:
            convert_model(conversion, path, arguments.device or "cpu", advance, overwrite, arguments.threads)
