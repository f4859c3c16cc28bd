"""Arguments that several commands share."""

import argparse
import re
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

from qgen.codegen.errors import Error
from qgen.codegen.format import Format, format_names, load_format
from qgen.gguf.file import GgufFile, Tensor, read_gguf
from qgen.gguf.header import is_some_model
from qgen.models.launches import quantized_matrices

SOURCES = "FORMAT|FILE.quant|MODEL.gguf"


def open_source(name: str) -> Format | GgufFile:
    """The format or the model with this name. Model stores keep files without a suffix, so the content counts too."""
    path = Path(name)
    is_model = path.suffix.lower() == ".gguf" or is_some_model(path)
    return read_gguf(name) if is_model else load_format(name)


def open_sources(names: Sequence[str]) -> list[Format | GgufFile]:
    """The formats and models with these names, or all built-in formats if there are no names."""
    return [open_source(name) for name in dict.fromkeys(names or format_names())]


def matrices_of(model: GgufFile) -> list[tuple[Tensor, Format]]:
    """The quantized tensors that can be multiplied."""
    if not (matrices := quantized_matrices(model)):
        raise Error(f"{model.paths[0]} has no quantized matrix in a format that qgen knows")
    return matrices


def positive(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def counts(text: str) -> list[int]:
    """Reads a list of numbers and ranges, as in 1,8,16-32."""
    ends = [[positive(end) for end in part.split("-", 1)] for part in text.split(",")]
    if any(not 0 <= pair[-1] - pair[0] < 4096 for pair in ends):
        raise argparse.ArgumentTypeError(f"{text!r} has a range that runs backwards, or over more than 4096 numbers")
    return sorted({count for pair in ends for count in range(pair[0], pair[-1] + 1)})


def shapes(text: str) -> list[tuple[int, int]]:
    pairs = [part.lower().split("x") for part in text.split(",")]
    if any(len(pair) != 2 for pair in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is not ROWSxCOLUMNS, such as 4096x14336")
    return [(positive(rows), positive(columns)) for rows, columns in pairs]


def cpu_or_cuda(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda or cuda:N")
    return text


def add_device(parser: argparse.ArgumentParser, choices: str = "cuda, cuda:N, vulkan or vulkan:N") -> None:
    parser.add_argument("--device", default="cuda", help=f"{choices} (default: cuda)")
    parser.add_argument("--arch", help="run the kernels of a lesser architecture, such as sm_80, or dots on Vulkan")


def byte_count(text: str) -> int:
    """Reads a size such as 4.2GB, 900MiB or 123456."""
    if not (match := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,15})?) ?(?:([kmgt])(i?))?b?", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 4.2GB or 900MiB")
    return int(Fraction(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def positive_number(text: str) -> Fraction:
    if not re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,15})?", text.strip()) or not Fraction(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number, such as 3.5")
    return Fraction(text)
