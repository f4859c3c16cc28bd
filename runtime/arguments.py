"""The kernels' arguments: mirrors of the structs in templates/arguments.cuh."""

from ctypes import Structure, c_int, c_int64, c_void_p
from typing import Any

TYPES = {"float32": 0, "float16": 1, "bfloat16": 2}
MAX_DIMENSIONS = 8


def members(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Product(Structure):
    _fields_ = (
        *members(c_void_p, "tiles row_scales x y prepared token_scales partials"),
        *members(c_int64, "x_stride"),
        *members(c_int, "rows columns tokens type splits tile_tokens stages prefetch"),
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
