"""The kernels' arguments: mirrors of the structs in templates/arguments.cuh."""

from ctypes import Structure, c_int, c_int64, c_uint, c_void_p
from typing import Any

import numpy as np

from qgen.codegen.errors import Error

TYPES = {"float32": 0, "float16": 1, "bfloat16": 2}
ACTIVATIONS = {"silu": 1, "gelu": 2, "gelu_tanh": 3}
MAX_DIMENSIONS = 8
WEIGHTS = ("tiles", "row_scales", "gate_tiles", "gate_row_scales", "begin")  # the pointers that kernels read early


def type_name(dtype: Any) -> str:
    """The key in TYPES for a name, or a NumPy or torch dtype."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in TYPES:
        raise Error(f"weights can be decoded to {', '.join(TYPES)}, not to {name}")
    return name


def members(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Divisor(Structure):
    _fields_ = (("value", c_int), ("reciprocal", c_uint))


def divisor(value: int) -> Divisor:
    return Divisor(value, (1 << 31) // value + 1)


class Product(Structure):
    _fields_ = (
        *members(c_void_p, "tiles row_scales gate_tiles gate_row_scales x ids bias gate_bias y scratch"),
        *members(c_int64, "x_stride token_scales_at partials_at routes_at"),
        *members(c_int, "rows columns tokens experts type activation id_bytes"),
        *members(Divisor, "sharing splits shares teams"),
        *members(c_int, "tile_tokens token_tiles stages early"),
    )


class Repack(Structure):
    _fields_ = (
        *members(c_void_p, "packed tiles outputs terms"),
        *members(c_int64, "strip_bytes"),
        *members(c_int, "output_count rows periods header_bytes body_bytes period_bytes period_tile_bytes"),
    )


class Gather(Structure):
    _fields_ = (
        *members(c_void_p, "source target"),
        *members(c_int64, "count"),
        *members(c_int64 * MAX_DIMENSIONS, "shape strides"),
        *members(c_int, "dimensions item_bytes"),
    )


class Span(Structure):
    _fields_ = (*members(c_void_p, "begin sink"), *members(c_int64, "bytes"))
