"""Chooses codes for settled scales column by column, with each column aiming off by the errors of others."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import product

import numpy as np

from qgen.codegen.codec import rows as codec
from qgen.codegen.codec.modules import module_of, release_unused, to_host
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.spec import Spec
from qgen.codegen.quantizer.arrays import Module, divide, spread
from qgen.codegen.quantizer.feedback.moments import Moments
from qgen.codegen.quantizer.groups import units_of
from qgen.codegen.quantizer.levels import REACH, resized, tried_variants
from qgen.codegen.quantizer.loops.compiler import PADDING
from qgen.codegen.quantizer.loops.feedback import Columns, round_block
from qgen.codegen.quantizer.planning.formulas import Formulas
from qgen.codegen.quantizer.planning.readings import lifted, shares_a_variant_field
from qgen.codegen.quantizer.rounding import Rounder, blank_choice

_FINAL_SWEEPS = 2
_COLUMNS_AT_ONCE = 64  # that take up the errors of all other columns in one matrix product
_FARTHEST = 8  # times the largest level, for a target


def unit_of(spec: Spec) -> int:
    """The neighbouring columns that must be rounded together, since they share a code or a parity."""
    signs = spec.signs.field.bits + 1 if spec.signs and spec.signs.parity else 1
    return math.lcm(spec.codebook.width, signs, spec.group_size(spec.block) if spec.storage.gray_words else 1)


class Sweeper:
    """Takes values [rows, columns], the fields that have their scales, and an order and importance for the columns."""

    def __init__(self, spec: Spec, values: Array, raws: Mapping[str, Array], order: Array, importance: Array) -> None:
        spec = resized(lifted(spec) or spec)
        xp, book, (rows, columns) = module_of(values), spec.codebook, values.shape
        self._xp, self._rows, self._units = xp, rows, units_of(abs(values).max(axis=1))
        formulas, shape = Formulas(xp, spec, columns), (columns, rows + PADDING)
        state = {
            field.name: spread(field.value(raws[field.name]).astype(np.float32), formulas.run(field))
            for field in spec.fields_of(spec.scale, spec.offset)
        }

        def in_order(array: Array, dtype: type = np.float32) -> Array:
            """From [rows, runs of columns] to [columns, rows]."""
            turned: Array = xp.zeros((array.shape[-1], shape[1]), dtype)
            turned[:, :rows] = xp.atleast_2d(array).T
            ordered: Array = turned.take(order // (columns // len(turned)), axis=0)
            return ordered

        units = self._units[:, None]
        scales, values = formulas.value(spec.scale, state) / units, in_order(values / units)
        if spec.offset:
            values -= in_order(formulas.value(spec.offset, state) / units)
        relative = divide(scales, abs(scales).max(axis=1, keepdims=True))
        costs = in_order(relative * relative)
        costs *= importance[order, None]
        costs, scales = costs.clip(1e-30, None), in_order(scales)  # before the rest, to keep the peak of memory low
        choice, variants = blank_choice(xp, shape), tried_variants(book)
        if book.variant_fields:
            finest = math.lcm(*(field.values_in(columns) for field in book.variant_fields))
            stored = codec.join(book.variant_fields, raws, finest)
            variants = np.union1d(variants, to_host(xp.unique(stored)))
            choice.variants[...] = in_order(xp.searchsorted(xp.asarray(variants), stored), np.uint16)
        self._rounder, unit = _rounder(xp, spec, columns, tuple(variants.tolist())), unit_of(spec)
        holds = (
            unit % self._rounder.variant_unit != 0
            or self._rounder.groups_share_variants
            or shares_a_variant_field(spec)
        )
        self._columns = Columns(
            values=values,
            scales=scales,
            importance=costs,
            errors=xp.zeros(shape, np.float32),
            targets=xp.empty(shape, np.float32),
            choice=choice,
            spare=choice if holds else blank_choice(xp, shape),
            unit=unit,
            holds_variants=holds,
            farthest=np.float32(min(_FARTHEST * max(self._rounder.largest, REACH), 3e38)),
        )
        self._rounded = 0  # columns

    def resume(self, errors: Array) -> None:
        """Takes the errors that an earlier rounding of all columns left, as `errors` gives them."""
        self._xp.divide(errors, self._units, out=self._columns.errors[:, : self._rows])
        self._rounded = len(errors)

    def sweep(self, gains: Array, start: int = 0) -> None:
        """Rounds one column after the other. Column j aims off by the errors of those rounded, times gains[:, j].

        The gains are those among the columns from `start` on.
        """
        columns, step = self._columns, math.lcm(_COLUMNS_AT_ONCE, self._columns.unit)
        for first in range(0, len(gains), step):
            block, known = slice(first, first + step), slice(min(self._rounded - start, len(gains)))
            shifts = self._xp.ascontiguousarray(gains[known, block].T @ columns.errors[start:][known])
            own = gains[block, block].copy()
            round_block.over(self._rows)(self._rounder.fine, columns, start + first, own, shifts)
            self._rounded = max(self._rounded, start + first + len(own))

    def errors(self) -> Array:
        """Each value minus what it is rounded to, as [columns, rows] in their order."""
        errors: Array = self._columns.errors[:, : self._rows] * self._units
        return errors

    def raws(self) -> dict[str, Array]:
        """The fields of `level` and the signs, as [rows, values a row]. The columns must be in their own order."""
        choice = self._columns.choice
        chosen = {name: getattr(choice, name)[:, : self._rows] for name in ("levels", "entries", "variants")}
        return self._rounder.raws(choice._replace(**chosen))


def chosen_again(
    spec: Spec, values: Array, raws: Mapping[str, Array], errors: Array, parts: Sequence[Moments]
) -> Array:
    """Packs the rows, with each code chosen again for the errors [columns, rows] of all others in its part of a row."""
    release_unused(xp := module_of(values))
    importance = xp.concatenate([part.final_importance for part in parts])
    sweeper = Sweeper(spec, values, raws, xp.arange(values.shape[1]), importance)
    sweeper.resume(errors)
    for _, (place, part) in product(range(_FINAL_SWEEPS), enumerate(parts)):
        sweeper.sweep(part.final_gains, place * len(part.order))
    return codec.pack_nearest(spec, {**raws, **sweeper.raws()})


@lru_cache(maxsize=64)
def _rounder(xp: Module, spec: Spec, columns: int, variants: tuple[int, ...]) -> Rounder:
    return Rounder(xp, spec, columns, np.array(variants))
