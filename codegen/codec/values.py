"""The numbers that fields stand for, to packed rows and back."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from qgen.codegen.codec import rows
from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.fields import Field
from qgen.codegen.language.spec import Spec

FLOAT_DTYPES: dict[str, np.dtype[Any]] = {
    "f16": np.dtype(np.float16),
    "f32": np.dtype(np.float32),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "ue4m3": np.dtype(ml_dtypes.float8_e4m3fn),
}
WIDE_FLOATS = {name: dtype for name, dtype in FLOAT_DTYPES.items() if dtype.itemsize > 1}  # too many values to list


def unpack_values(spec: Spec, packed: Array) -> dict[str, Array]:
    return {name: spec.fields[name].value(raw) for name, raw in rows.unpack(spec, packed).items()}


def pack_values(spec: Spec, values: Mapping[str, Any]) -> Array:
    rows.check_names(spec, values)
    return rows.pack(spec, {name: _raw(spec.fields[name], own) for name, own in values.items()})


def plain_dtype(spec: Spec) -> np.dtype[Any] | None:
    """The dtype of a format that is nothing but one float for each weight."""
    field, *others = spec.fields.values()
    is_bare = (
        not others and not spec.offset and spec.rotation == 1 and (str(spec.scale), spec.level.op) == ("1", "name")
    )
    return FLOAT_DTYPES.get(field.type) if is_bare and field.per == 1 else None


def real_numbers(what: str, values: Any) -> Array:
    """As a NumPy array of at least one dimension, of integers, float32 or float64."""
    try:
        numbers = np.asarray(values)
        if numbers.dtype.kind not in "iu" and numbers.dtype != np.float64:
            numbers = numbers.astype(np.float32, casting="same_kind", copy=False)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"{what} must be an array of real numbers: {error}") from None
    if not numbers.ndim:
        raise Error(f"{what} must be an array of real numbers, not a single one")
    return numbers


def _raw(field: Field, values: Any) -> Array:
    numbers = real_numbers(f"field {field.name}", values)
    if field.is_float:
        dtype, is_unsigned = FLOAT_DTYPES[field.type], field.type == "ue4m3"
        with np.errstate(all="ignore"):
            rounded = (np.abs(numbers) if is_unsigned else numbers).astype(dtype, order="C")
        most = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        fits = np.isfinite(rounded) & ((numbers >= 0) if is_unsigned else True)
        _require(field, numbers, fits, f"finite numbers from {0 if is_unsigned else -most:g} to {most:g}")
        return rounded.view(f"u{dtype.itemsize}")
    lowest = -(field.choices // 2) if field.is_signed else 0
    highest = lowest + field.choices - 1
    fits = (numbers >= lowest) & (numbers <= highest) & (numbers == np.round(numbers))
    _require(field, numbers, fits, f"whole numbers from {lowest} to {highest}")
    return numbers.astype(np.int32) & (1 << field.bits) - 1


def _require(field: Field, numbers: Array, fits: Array, wanted: str) -> None:
    if not fits.all():
        at = np.unravel_index(fits.argmin(), fits.shape)
        raise Error(f"{field.name}{list(map(int, at))} is {numbers[at]:g}, but a field of {field.type} holds {wanted}")
