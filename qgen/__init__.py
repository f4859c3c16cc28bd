"""Fast CUDA kernels for quantized weights, generated from short specs."""

import importlib
from typing import TYPE_CHECKING, Any

from qgen.codegen.errors import Error
from qgen.codegen.format import Format, format_names, load_format, parse_format
from qgen.gguf.composing import write_gguf
from qgen.gguf.file import GgufFile, Tensor, read_gguf
from qgen.runtime.operations import embedding, matmul, matmul_experts
from qgen.runtime.routing import choose_experts
from qgen.runtime.weights import Weights

if TYPE_CHECKING:
    from qgen.convert.encoding import encode_gguf

__all__ = [
    "Error",
    "Format",
    "GgufFile",
    "Tensor",
    "Weights",
    "choose_experts",
    "embedding",
    "encode_gguf",
    "format_names",
    "load_format",
    "matmul",
    "matmul_experts",
    "parse_format",
    "read_gguf",
    "write_gguf",
]


def __getattr__(name: str) -> Any:
    """`qgen.torch` imports torch, and `encode_gguf` the converter, so each is loaded only when it is first used."""
    if name == "torch":
        return importlib.import_module("qgen.torch")
    if name == "encode_gguf":
        return importlib.import_module("qgen.convert.encoding").encode_gguf
    raise AttributeError(f"module 'qgen' has no attribute {name!r}")
