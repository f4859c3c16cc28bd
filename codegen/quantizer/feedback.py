"""Quantizes with error feedback: each rounding error is taken up by the columns that are still to come.

The usual search settles the scales, offsets and variants. The codes and signs are then chosen again, column by column.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from qgen.codegen.codec import rows as codec
from qgen.codegen.codec.modules import module_of, to_host
from qgen.codegen.errors import Error
from qgen.codegen.language.codebook import Codebook
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.spec import Spec
from qgen.codegen.quantizer import chunks
from qgen.codegen.quantizer.arrays import Module, divide, where
from qgen.codegen.quantizer.blas import one_blas_thread
from qgen.codegen.quantizer.groups import units_of
from qgen.codegen.quantizer.moments import Moments
from qgen.codegen.quantizer.readings import lifted
from qgen.codegen.quantizer.rounding import Rounder

_COLUMNS_AT_ONCE = 64  # that take up all earlier errors in one matrix product
_FARTHEST = 1024  # of a target, in levels


def quantize(spec: Spec, values: Array, moments: Array) -> Array:
    values = chunks.checked_weights(values)
    xp, columns = module_of(values), values.shape[-1]
    moments = _checked(chunks.checked_numbers(xp, moments, "moments"), values.shape)
    diagonals = moments.diagonal(axis1=-2, axis2=-1)
    packed = chunks.quantize(spec, values, diagonals[..., None, :] if moments.ndim > 2 else diagonals)
    step = max(1, (1 << 22 if xp is np else 1 << 26) // columns)
    for index in np.ndindex(moments.shape[:-2]):
        if not diagonals[index].any() or not values.size:
            continue
        rows, best = values[index].reshape(-1, columns), packed[index].reshape(-1, packed.shape[-1])
        with np.errstate(all="ignore"), one_blas_thread():
            known = Moments(moments[index], _unit_of(spec))
            for start in range(0, len(rows), step):
                _improve(spec, rows[start : start + step].astype(np.float32), known, best[start : start + step])
    return packed


def _checked(moments: Array, shape: tuple[int, ...]) -> Array:
    square = shape[-1], shape[-1]
    if moments.shape not in (shapes := dict.fromkeys([square, (*shape[:-2], *square)])):
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise Error(f"the moments need the shape {wanted}, not {list(moments.shape)}")
    if not module_of(moments).isfinite(moments).all() or (moments.diagonal(axis1=-2, axis2=-1) < 0).any():
        raise Error("the moments must be finite, and their diagonal must not be negative")
    return moments


def _unit_of(spec: Spec) -> int:
    """The neighbouring columns that must be rounded together, since they share a code or a parity."""
    signs = spec.signs.field.bits + 1 if spec.signs and spec.signs.parity else 1
    return math.lcm(spec.codebook.width, signs, spec.group_size(spec.block) if spec.storage.gray_words else 1)


def _improve(spec: Spec, values: Array, moments: Moments, best: Array) -> None:
    """Replaces those packed rows of `best` for which feedback leaves a smaller loss."""
    xp = module_of(values)
    raws = codec.unpack(spec, to_host(chunks.quantize(spec, values, moments.importance)))
    rounding = _Rounding(lifted(spec) or spec, values, raws, moments)
    packed = codec.pack_nearest(spec, {name: xp.asarray(raw) for name, raw in raws.items()} | rounding.raws())
    new, old = (moments.losses(values - xp.asarray(codec.dequantize(spec, to_host(rows)))) for rows in (packed, best))
    best[...] = where((new < old)[:, None], packed, best)


class _Rounding:
    """Chooses codes and signs for settled scales. Its arrays are [columns, rows], in units of each row's peak."""

    def __init__(self, spec: Spec, values: Array, raws: Mapping[str, Array], moments: Moments) -> None:
        xp, book, columns = module_of(values), spec.codebook, values.shape[1]
        self._spec, self._moments, units = spec, moments, units_of(abs(values).max(axis=1))

        def by_column(array: Array) -> Array:
            turned: Array = xp.ascontiguousarray(xp.asarray(np.broadcast_to(array, values.shape)).T)
            return turned

        self._scales = by_column(codec.per_weight(spec, spec.scale, raws, columns)) / units
        self._values: Array = xp.ascontiguousarray(values.T) / units
        if spec.offset:
            self._values -= by_column(codec.per_weight(spec, spec.offset, raws, columns)) / units
        relative = divide(self._scales, abs(self._scales).max(axis=0))
        self._importance = (moments.importance[:, None] * relative * relative).clip(1e-30, None)
        variants = codec.join(book.variant_fields, raws, columns)
        self._rounders = {int(number): _rounder(xp, spec, int(number)) for number in np.unique(variants)}
        self._variants = by_column(variants)

    def raws(self) -> dict[str, Array]:
        """The fields of the codes and the signs, as [rows, values a row]."""
        spec, targets, raws = self._spec, self._targets(), dict[str, Array]()
        columns, size = len(targets), spec.group_size(spec.block)
        size = math.lcm(size, spec.signs.field.per or 1) if spec.signs else size
        targets, importance = (array.T.reshape(-1, size).T.copy() for array in (targets, self._importance))
        for number, rounder in self._rounders.items():
            for name, raw in rounder.raws(targets, importance, stakes=importance[0], span=columns)[0].items():
                is_own = np.equal(self._variants[:: spec.fields[name].per].T, number)
                raws[name] = where(is_own, raw, raws.get(name, raw))
        return raws

    def _targets(self) -> Array:
        """What each weight aims at, in levels, after it has taken up the errors before it."""
        order, gains = self._moments.order, self._moments.gains
        unit, firsts = _unit_of(self._spec), to_host(order).tolist()
        targets, errors, step = self._values.copy(), self._values.copy(), math.lcm(_COLUMNS_AT_ONCE, unit)
        for start in range(0, len(order), step):
            shifts = gains[:start, start : start + step].T @ errors[:start]
            for done in range(start, start + len(shifts), unit):
                at = slice(firsts[done], firsts[done] + unit)
                shift = shifts[done - start :][:unit] + gains[start:done, done : done + unit].T @ errors[start:done]
                targets[at] = divide(self._values[at] + shift, self._scales[at]).clip(-_FARTHEST, _FARTHEST)
                errors[done : done + unit] = self._values[at] - self._scales[at] * self._levels(targets[at], at)
        return targets

    def _levels(self, targets: Array, at: slice) -> Array:
        levels = None
        for number, rounder in self._rounders.items():
            own = rounder.levels(targets, self._importance[at], stakes=None, span=len(targets))
            levels = own if levels is None else where(self._variants[at] == number, own, levels)
        assert levels is not None
        return levels


@lru_cache(maxsize=256)
def _rounder(xp: Module, spec: Spec, variant: int) -> Rounder:
    book = spec.codebook
    return Rounder(xp, replace(spec, codebook=Codebook(book.code_fields, (), book.levels[variant : variant + 1])))
