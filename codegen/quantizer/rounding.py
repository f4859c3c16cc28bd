"""A format's levels as the search sees them, and the fields that store a choice among them."""

import math
from dataclasses import replace
from functools import reduce
from operator import or_

import numpy as np
from numpy.typing import DTypeLike

from qgen.codegen.language.codebook import Codebook
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.fields import split_joined
from qgen.codegen.language.spec import Spec
from qgen.codegen.quantizer.arrays import Module, on_device
from qgen.codegen.quantizer.books import arranged, with_digits
from qgen.codegen.quantizer.levels import REACH, tried_variants, usable_codes
from qgen.codegen.quantizer.loops.book import Choice

_MOST_LOWER_PEAKS = 7


class Rounder:
    """Has the books for some variants of the codebook, by default those that are tried. A choice counts among these."""

    def __init__(self, xp: Module, spec: Spec, span: int, variants: Array | None = None) -> None:
        book = with_digits(spec.codebook)
        variants = tried_variants(book) if variants is None or book is not spec.codebook else variants
        spec = replace(spec, codebook=book)
        self._xp, self._spec, self._span = xp, spec, span
        self.variant_unit = math.lcm(book.width, *(field.per or span for field in book.variant_fields))
        group = spec.group_size(span)
        books = arranged(spec, variants, variant_unit=math.gcd(group, self.variant_unit))
        self.variant_count, self._variants, self._codes = len(variants), xp.asarray(variants), xp.asarray(books.codes)
        self.groups_share_variants = len(variants) > 1 and group % self.variant_unit != 0
        self.fine, self.rough = (on_device(xp, own) for own in (books.fine, books.rough))
        self.largest = float(np.abs(books.fine.levels).max())  # which may lie far beyond `highest`
        # Evenly spaced levels mostly have codes that count up, from 0 or, if they are signed, from the middle.
        flips = np.unique(books.codes ^ np.arange(books.codes.size).reshape(books.codes.shape))
        self._code_flip = int(flips[0]) if len(flips) == len(variants) == 1 else None
        levels = _within_reach(book, variants)
        levels = np.abs(levels) if spec.signs else levels
        values = np.unique(np.concatenate([levels, -levels]) if spec.signs else levels)
        self.lowest, self.highest = float(values[0]), float(values[-1])
        self.step = max(self.highest - self.lowest, 1) / max(len(values) - 1, 1)  # between levels, on average
        self.lower_peaks = _lower_peaks(values) if book.is_float else []
        self.is_grid, self.mean = book.width > 1, 0.0 if spec.signs else float(levels.mean())
        self.variance = float(np.square(levels - self.mean).mean())
        # A grid is dense if it has many levels for its reach. Clipping then costs more than rounding, as for scalars.
        per_weight = levels.shape[1] ** (1 / book.width) * (2 if spec.signs else 1)
        self.is_dense = per_weight * self.variance > 0.75 * (self.highest - self.lowest) ** 2
        self.is_rich = per_weight > 5 and not self.is_dense
        entries = levels.reshape(-1, book.width)[:4096]
        self.variants_differ = len(levels) == 1 or _mostly_differ(levels[0][:4096], levels[1:, :4096])
        self.differs_from_its_mirror = not spec.signs and _mostly_differ(entries, -entries)
        self.is_symmetric = bool(spec.signs) or _are_mirrored(entries, 0)
        self.is_symmetric_about_its_middle = self.is_symmetric or _are_mirrored(entries, values[0] + values[-1])

    def raws(self, choice: Choice) -> dict[str, Array]:
        """The fields of `level` and the signs, as [spans, values]. The lanes run through one span after another."""
        xp, spec, book = self._xp, self._spec, self._spec.codebook

        def in_order(array: Array, per: int, dtype: DTypeLike | None = None) -> Array:
            """Every `per`-th weight's item."""
            step = math.gcd(per, len(array))
            turned = array[::step].T.astype(dtype or array.dtype, order="C")
            return turned.reshape(-1, self._span // step)[:, :: per // step]

        entries = in_order(choice.entries, book.width, np.int32 if self.variant_count > 1 else self._codes.dtype)
        if self.variant_count > 1:
            entries += in_order(choice.variants, book.width, np.int32) * self._codes.shape[1]
        codes = self._codes.take(entries) if self._code_flip is None else entries ^ self._code_flip
        raws = split_joined(book.code_fields, codes)
        for field in book.variant_fields:
            variants = self._variants.take(in_order(choice.variants, field.per or self._span))
            raws[field.name] = split_joined(book.variant_fields, variants)[field.name]
        if signs := spec.signs:
            own = self.fine.is_negative.reshape(-1, book.width).take(entries, axis=0).reshape(len(entries), -1)
            runs = (in_order(xp.signbit(choice.levels), 1) ^ own).reshape(len(entries), -1, signs.field.per or 1)
            bits = runs.astype(np.min_scalar_type(signs.field.choices - 1))
            raws[signs.field.name] = reduce(or_, (bits[..., bit] << bit for bit in range(signs.field.bits)))
        return raws


def blank_choice(xp: Module, shape: tuple[int, ...]) -> Choice:
    return Choice(
        levels=xp.empty(shape, np.float32),
        entries=xp.empty(shape, np.int32),
        variants=xp.zeros(shape, np.uint16),
        sizes=xp.empty(shape, np.float32),
        tally=xp.empty(shape[1], np.int32),
        gains=xp.empty(shape[1], np.float32),
    )


def _within_reach(book: Codebook, variants: Array) -> Array:
    """The levels of the codes that can be stored. A variant's smallest entry stands for those that are not aimed at."""
    levels, usable = (array[variants][:, book.storable_codes] for array in (book.levels, usable_codes(book)))
    sizes = np.where(usable, np.abs(levels.astype(np.float64)).max(axis=2), np.inf)
    smallest = np.take_along_axis(levels, sizes.argmin(axis=1)[:, None, None], axis=1)
    return np.where(sizes[..., None] <= REACH, levels, smallest).astype(np.float64)


def _lower_peaks(values: Array) -> list[float]:
    """The gains of a scale that move the largest weight from the top level to others of the top octave."""
    sizes = np.unique(np.abs(values))
    lower = sizes[:-1][sizes[:-1] > sizes[-1] / 2]
    gains: list[float] = (sizes[-1] / lower[:: max(1, -(-len(lower) // _MOST_LOWER_PEAKS))]).tolist()
    return gains


def _mostly_differ(entries: Array, others: Array) -> bool:
    """Whether the others add at least half as many entries again."""
    both = np.concatenate([entries, others.reshape(-1, entries.shape[1])])
    return len(np.unique(both, axis=0)) >= 1.5 * len(np.unique(entries, axis=0))


def _are_mirrored(entries: Array, twice_the_middle: float) -> bool:
    return np.array_equal(np.unique(entries, axis=0), np.unique(twice_the_middle - entries, axis=0))
