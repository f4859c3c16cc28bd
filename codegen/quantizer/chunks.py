"""Weights to packed rows, for any format, on NumPy or CuPy arrays."""

import math
from collections.abc import Iterator
from itertools import pairwise

import ml_dtypes
import numpy as np

from qgen.codegen.codec.modules import module_of
from qgen.codegen.codec.rotation import rotated
from qgen.codegen.codec.rows import pack_nearest
from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.spec import Spec
from qgen.codegen.quantizer.arrays import Module, run_sums, spread
from qgen.codegen.quantizer.blas import one_blas_thread
from qgen.codegen.quantizer.candidates import Raws, best_fields
from qgen.codegen.quantizer.feedback.importance import RotatedImportance

_LEAST_IMPORTANCE = 1e-6  # of a group's largest, so that no weight is free to go anywhere


def quantize(spec: Spec, values: Array, importance: Array | None = None) -> Array:
    values = checked_weights(values)
    *leading, columns = values.shape
    packed: Array = module_of(values).empty((math.prod(leading), spec.row_bytes(columns)), np.uint8)
    weigher = RotatedImportance(spec)
    for rows, chunk, own in checked_chunks(spec, values, importance):
        with np.errstate(all="ignore"), one_blas_thread():
            stored = stored_weights(spec, chunk)
            raws = best_fields(spec, stored, stored_importance(spec, own))
            packed[rows] = weigher.packed(chunk, stored, own, raws) if spec.rotation > 1 else pack_nearest(spec, raws)
    return packed.reshape(*leading, packed.shape[1])


def fields(spec: Spec, values: Array, importance: Array) -> Raws:
    """The best raw fields for weights that have had any rotation already."""
    with np.errstate(all="ignore"), one_blas_thread():
        chunks = _chunks(values, importance, spec.group_size(values.shape[-1]))
        found = [best_fields(spec, chunk, own) for _, chunk, own in chunks]
    return {name: module_of(values).concatenate([raws[name] for raws in found]) for name in found[0]}


def stored_weights(spec: Spec, values: Array) -> Array:
    stored = rotated(values, spec.rotation)
    if spec.rotation > 1 and not module_of(values).isfinite(stored).all():
        raise Error(f"a weight of {float(abs(values).max()):.3g} is too large for {spec.name}")
    return stored


def stored_importance(spec: Spec, importance: Array) -> Array:
    """A rotation spreads each stored weight's error evenly over its run."""
    return spread(run_sums(importance, spec.rotation), spec.rotation).reshape(importance.shape)


def checked_chunks(spec: Spec, values: Array, importance: Array | None) -> Iterator[tuple[slice, Array, Array]]:
    return _chunks(values, importance, math.lcm(spec.group_size(values.shape[-1]), spec.rotation))


def _chunks(values: Array, importance: Array | None, group: int) -> Iterator[tuple[slice, Array, Array]]:
    """A few rows at a time, and their importance, both as float32 [rows, columns]."""
    xp, (*leading, columns) = module_of(values), values.shape
    importance, sources = _checked_importance(xp, importance, values.shape)
    rows = math.prod(leading)
    count = min(rows, max(1, round(rows * columns / _chunk_weights(xp))))
    for start, end in pairwise(rows * chunk // max(count, 1) for chunk in range(count + 1)):
        where = xp.unravel_index(xp.arange(start, end), tuple(leading)) if leading else (None,)
        with np.errstate(all="ignore"):
            chunk = values[where].astype(np.float32, copy=False)  # copies no more than these rows
            if not xp.isfinite(chunk).all():
                raise Error("the weights hold a NaN, an infinity, or a number beyond float32")
            used, places = xp.unique(sources[where], return_inverse=True)
            own = _normalized(importance[used], group)[places]
        yield slice(start, end), chunk, own


def _chunk_weights(xp: Module) -> int:
    """About how many weights to search at once. On a CPU they fit its cache."""
    return 1 << 19 if xp is np else 1 << 24


def checked_weights(given: Array) -> Array:
    values = checked_numbers(module_of(given), given, "weights")
    if values.ndim == 0:
        raise Error("weights are an array [..., rows, columns], not a single number")
    return values


def checked_numbers(xp: Module, given: object, what: str) -> Array:
    try:
        array: Array = xp.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"the {what} must be a NumPy or CuPy array of numbers: {error}") from None
    if array.dtype.kind not in "fiu" and array.dtype != ml_dtypes.bfloat16:
        raise Error(f"the {what} must be real numbers, not {array.dtype}")
    return array


def _checked_importance(xp: Module, importance: Array | None, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The distinct rows of importance, and for each row of weights the number of its own."""
    importance = xp.ones(1, np.float32) if importance is None else checked_numbers(xp, importance, "importance")
    try:
        xp.broadcast_to(importance, shape)
    except ValueError:
        wanted = f"one value for each of {shape[-1]} columns, or a shape that broadcasts to {list(shape)}"
        raise Error(f"the importance needs {wanted}, not {list(importance.shape)}") from None
    if importance.size and not 0 <= float(importance.min()) <= float(importance.max()) < math.inf:
        raise Error("the importance must be finite, and not negative")
    count = math.prod(importance.shape[:-1])
    sources = xp.broadcast_to(xp.arange(count).reshape(importance.shape[:-1]), shape[:-1])
    return xp.broadcast_to(importance, (*importance.shape[:-1], shape[-1])).reshape(count, shape[-1]), sources


def _normalized(importance: Array, group: int) -> Array:
    """The importance over its row's largest. A group without any importance is fitted as if unweighted."""
    xp, (rows, columns) = module_of(importance), importance.shape
    peaks = importance.max(axis=1, keepdims=True)
    relative = (importance / xp.where(peaks > 0, peaks, 1)).astype(np.float32)
    means = xp.where(peaks[:, 0] > 0, relative.mean(axis=1), np.float32(1))[:, None, None]
    groups = relative.reshape(rows, -1, group)
    largest = groups.max(axis=2, keepdims=True)
    floored: Array = xp.maximum(groups, xp.where(largest > 1e-20, _LEAST_IMPORTANCE * largest, means))
    return floored.reshape(rows, columns)
