"""Quantizes with error feedback: each rounding error is taken up by the columns that are still to come.

In each stage, the usual search settles the scales and offsets, and the codes are then chosen column by column. At the
end, all codes are chosen again, each with the errors of all others known.
"""

import numpy as np

from qgen.codegen.codec.modules import module_of, release_unused
from qgen.codegen.codec.rotation import rotated
from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.spec import Spec
from qgen.codegen.quantizer import chunks
from qgen.codegen.quantizer.arrays import where
from qgen.codegen.quantizer.blas import one_blas_thread
from qgen.codegen.quantizer.feedback.importance import misses
from qgen.codegen.quantizer.feedback.moments import Moments
from qgen.codegen.quantizer.feedback.sweeps import Sweeper, chosen_again, unit_of

_WEIGHTS_AT_ONCE, _WEIGHTS_AT_ONCE_ON_GPU = 1 << 22, 14 << 22  # each takes about 60 bytes


def quantize(spec: Spec, values: Array, moments: Array) -> Array:
    values = chunks.checked_weights(values)
    xp, columns = module_of(values), values.shape[-1]
    moments = _checked(chunks.checked_numbers(xp, moments, "moments"), values.shape)
    diagonals = moments.diagonal(axis1=-2, axis2=-1)
    packed = chunks.quantize(spec, values, diagonals[..., None, :] if moments.ndim > 2 else diagonals)
    step = max(1, (_WEIGHTS_AT_ONCE if xp is np else _WEIGHTS_AT_ONCE_ON_GPU) // columns)
    for index in np.ndindex(moments.shape[:-2]):
        if not diagonals[index].any() or not values.size:
            continue
        rows, best = values[index].reshape(-1, columns), packed[index].reshape(-1, packed.shape[-1])
        with np.errstate(all="ignore"), one_blas_thread():
            release_unused(xp)
            known = Moments(moments[index], unit_of(spec), _block_of(spec, columns), spec.rotation)
            for start in range(0, len(rows), step):
                some = slice(start, start + step)
                _improve(spec, rows[some].astype(np.float32, copy=False), known, best[some])
    return packed


def _checked(moments: Array, shape: tuple[int, ...]) -> Array:
    square = shape[-1], shape[-1]
    if moments.shape not in (shapes := dict.fromkeys([square, (*shape[:-2], *square)])):
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise Error(f"the moments need the shape {wanted}, not {list(moments.shape)}")
    if not module_of(moments).isfinite(moments).all() or (moments.diagonal(axis1=-2, axis2=-1) < 0).any():
        raise Error("the moments must be finite, and their diagonal must not be negative")
    return moments


def _block_of(spec: Spec, columns: int) -> int:
    """The neighbouring columns that are stored together, and share nothing with others."""
    return columns if spec.header.size else spec.block


def _improve(spec: Spec, values: Array, moments: Moments, best: Array) -> None:
    """Replaces those packed rows of `best` for which feedback leaves a smaller loss."""
    release_unused(module_of(values))
    stored = rotated(values, spec.rotation)
    packed = chosen_again(spec, stored, *_in_stages(spec, stored, moments), [moments])
    new, old = (moments.losses(misses(spec, values, rows)) for rows in (packed, best))
    best[...] = where((new < old)[:, None], packed, best)


def _in_stages(spec: Spec, values: Array, moments: Moments) -> tuple[dict[str, Array], Array]:
    """The fields with the settled scales, and the errors [columns, rows] that a first rounding leaves."""
    xp, (rows, columns) = module_of(values), values.shape
    blocks = values.reshape(rows, -1, _block_of(spec, columns))
    limits = values.min(axis=1, keepdims=True), values.max(axis=1, keepdims=True)
    errors, found = xp.empty((0, rows), np.float32), []
    for stage in moments.stages:
        shifts, aims = stage.carry.T @ errors, blocks.take(stage.blocks, axis=1).reshape(rows, -1)
        aims += xp.nan_to_num(shifts.take(xp.argsort(stage.order), axis=0).T)
        found.append(chunks.fields(spec, aims.clip(*limits), stage.importance))  # no new weight is too large to store
        sweeper = Sweeper(spec, aims, found[-1], stage.order, stage.importance)
        sweeper.sweep(stage.gains)
        errors = xp.concatenate([errors, sweeper.errors() - shifts])

    places, raws = xp.argsort(xp.concatenate([stage.blocks for stage in moments.stages])), {}
    for name in found[0]:
        by_block = xp.concatenate([own[name] for own in found], axis=1).reshape(rows, len(places), -1)
        raws[name] = by_block.take(places, axis=1).reshape(rows, -1)
    return raws, errors.take(xp.argsort(moments.order), axis=0)
