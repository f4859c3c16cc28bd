"""Quantizes with error feedback: each rounding error is taken up by the columns that are still to come.

The usual search settles the scales, offsets and variants. The codes and signs are then chosen again, column by column.
"""

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from qgen.codegen.codec import rows as codec
from qgen.codegen.codec.modules import module_of, to_host
from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.spec import Spec
from qgen.codegen.quantizer import chunks
from qgen.codegen.quantizer.arrays import Module, divide, spread, where
from qgen.codegen.quantizer.blas import one_blas_thread
from qgen.codegen.quantizer.books import tried_variants
from qgen.codegen.quantizer.formulas import Formulas
from qgen.codegen.quantizer.groups import units_of
from qgen.codegen.quantizer.loops.compiler import PADDING
from qgen.codegen.quantizer.loops.feedback import Columns, round_block
from qgen.codegen.quantizer.moments import Moments
from qgen.codegen.quantizer.readings import lifted, shares_a_variant_field
from qgen.codegen.quantizer.rounding import Rounder, blank_choice

_COLUMNS_AT_ONCE = 64  # that take up all earlier errors in one matrix product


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
    raws = {name: xp.asarray(raw) for name, raw in raws.items()}
    rounding = _Rounding(lifted(spec) or spec, values, raws, moments)
    rounding.sweep(moments.gains, is_first=True)
    packed = codec.pack_nearest(spec, raws | rounding.raws())
    new, old = (moments.losses(values - xp.asarray(codec.dequantize(spec, to_host(rows)))) for rows in (packed, best))
    best[...] = where((new < old)[:, None], packed, best)


class _Rounding:
    """Chooses codes and signs for settled scales. Values are in units of each row's peak."""

    def __init__(self, spec: Spec, values: Array, raws: Mapping[str, Array], moments: Moments) -> None:
        xp, book, (rows, columns) = module_of(values), spec.codebook, values.shape
        self._xp, self._moments, self._rows, self.units = xp, moments, rows, units_of(abs(values).max(axis=1))
        formulas, shape = Formulas(xp, spec, columns), (columns, rows + PADDING)
        state = {
            field.name: spread(field.value(raws[field.name]).astype(np.float32), formulas.run(field))
            for field in spec.fields_of(spec.scale, spec.offset)
        }

        def in_order(array: Array, dtype: type = np.float32) -> Array:
            """From [rows, runs of columns] to [columns, rows]."""
            turned: Array = xp.zeros((array.shape[-1], shape[1]), dtype)
            turned[:, :rows] = xp.atleast_2d(array).T
            return turned.take(moments.order // (columns // len(turned)), axis=0)

        scales, targets = (
            formulas.value(spec.scale, state) / self.units[:, None],
            in_order(values / self.units[:, None]),
        )
        if spec.offset:
            targets -= in_order(formulas.value(spec.offset, state) / self.units[:, None])
        relative = divide(scales, abs(scales).max(axis=1, keepdims=True))
        importance = (in_order(relative * relative) * moments.importance[moments.order, None]).clip(1e-30, None)
        choice, variants = blank_choice(xp, shape), tried_variants(book)
        if book.variant_fields:
            finest = math.lcm(*(field.values_in(columns) for field in book.variant_fields))
            stored = codec.join(book.variant_fields, raws, finest)
            variants = np.union1d(variants, to_host(xp.unique(stored)))
            choice.variants[...] = in_order(xp.searchsorted(xp.asarray(variants), stored), np.uint16)
        self._rounder, unit = _rounder(xp, spec, columns, tuple(variants.tolist())), _unit_of(spec)
        holds = unit % self._rounder.variant_unit != 0 or shares_a_variant_field(spec)
        self.columns = Columns(
            values=targets,
            scales=in_order(scales),
            importance=importance,
            errors=xp.zeros(shape, np.float32),
            targets=xp.empty(shape, np.float32),
            choice=choice,
            spare=choice if holds else blank_choice(xp, shape),
            unit=unit,
            holds_variants=holds,
        )

    def sweep(self, gains: Array, is_first: bool) -> None:
        """Rounds each column, aiming off by the others' errors times `gains`. At first, only earlier ones have any."""
        columns, step = self.columns, math.lcm(_COLUMNS_AT_ONCE, self.columns.unit)
        for first in range(0, len(gains), step):
            block, known = slice(first, first + step), slice(first if is_first else None)
            shifts = self._xp.ascontiguousarray(gains[known, block].T @ columns.errors[known])
            round_block.over(self._rows)(self._rounder.fine, columns, first, gains[block, block].copy(), shifts)

    def raws(self) -> dict[str, Array]:
        """The fields of `level` and the signs, as [rows, values a row]."""
        places, choice = self._xp.argsort(self._moments.order), self.columns.choice
        chosen = {name: getattr(choice, name)[places, : self._rows] for name in ("levels", "entries", "variants")}
        return self._rounder.raws(choice._replace(**chosen))


@lru_cache(maxsize=64)
def _rounder(xp: Module, spec: Spec, columns: int, variants: tuple[int, ...]) -> Rounder:
    return Rounder(xp, spec, columns, np.array(variants))
