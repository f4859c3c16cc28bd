"""The strategies for float levels.

Each can evaluate the spec's expression, which gives the exact level. All but the last also have a fast way to the
levels as f16, which products then take. templates/decoder/floats.j2 has their code.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qgen.codegen.language.expressions import Array, Expr
from qgen.codegen.language.fields import total_bits
from qgen.codegen.language.spec import Spec
from qgen.codegen.lowering.codes import (
    Table,
    as_words,
    codes_of,
    copied_table,
    in_words,
    numbers_of,
    plain_table,
    table_variants,
    word_entries,
)
from qgen.codegen.lowering.formulas import inlined_levels
from qgen.codegen.lowering.strategies import Strategy
from qgen.codegen.lowering.tile import Number, TileBuilder, Vector

SIGN_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # so that one shift brings two signs to a pair of halves
_F16_ERROR = 2.0**-11
_WIDEST_EXPONENT = 60  # of a unit, which must leave float32 room for the scale


@dataclass(frozen=True, eq=False, kw_only=True)
class ExactFloats(Strategy):
    """An entry joins the codes of `width` weights. Either `codes` or `entries` is empty."""

    macro = "exact_floats"
    levels: tuple[Expr, ...]  # one for each weight of a code
    width: int
    codes: tuple[Vector, ...] = ()  # an entry to a byte
    shifts: tuple[int, ...] = (0, 8, 16, 24)  # of the four entries in such a word
    entries: tuple[Number, ...] = ()
    variants: tuple[Number, ...] = ()
    variant_codes: int = 1  # the neighbouring entries that share one of those
    half_unit: float = 0  # the level that an f16 of 1 stands for, or 0 if there are no halves


@dataclass(frozen=True, eq=False, kw_only=True)
class SmallFloats(ExactFloats):
    macro = "small_floats"
    gap: int  # the exponent's bits that f16 has and the code lacks


@dataclass(frozen=True, eq=False, kw_only=True)
class HalfTable(ExactFloats):
    macro = "half_table"
    variant_stride: int  # in the unit of the table's stride
    palettes: tuple[Array, ...] = ()  # uint32 [4]: of 16 levels, the low bytes and the high ones, for `prmt`


@np.errstate(all="ignore")
def small_floats(spec: Spec, tile: TileBuilder, room: int) -> Strategy | None:
    """The code is a sign, an exponent and a mantissa, which only have to move to their places in an f16."""
    book, bits = spec.codebook, total_bits(spec.codebook.code_fields)
    if book.width > 1 or book.variant_fields or not 2 <= bits <= 8 or _offset_cancels(spec):
        return None
    tops, levels = np.arange(1 << bits, dtype=np.uint16) << 16 - bits, book.levels.ravel()
    for gap in range(5):
        halves = (tops & 0x8000 | (tops & 0x7FFF) >> gap).view(np.float16).astype(np.float64)
        unit = levels[1] / halves[1]
        is_equal = np.isclose(halves * unit, levels, rtol=2**-20, atol=0) | ~np.isfinite(levels)
        if is_equal.all() and abs(np.log2(abs(unit))) < _WIDEST_EXPONENT:
            words = [[c, a, d, b] for a, b, c, d in in_words(codes_of(spec, 1), 4)]  # a pair is a word's odd bytes
            return SmallFloats(
                title="shift and mask, to f16",
                levels=inlined_levels(spec),
                width=1,
                codes=tile.vectors(words, low=8 - bits),
                shifts=tuple(8 * byte + 8 - bits for byte in (1, 3, 0, 2)),
                half_unit=float(unit),
                gap=gap,
            )
    return None


def half_table(spec: Spec, tile: TileBuilder, room: int) -> Strategy | None:
    """The levels as f16 in shared memory. Its rate would bound MMVQ, so some of 16 levels come from registers."""
    if not (found := _half_entries(spec, room)):
        return None
    entries, width, unit = found
    strategy = _of_half_table(spec, tile, copied_table(spec, tile, entries, room, width), unit)
    if spec.codebook.levels.shape != (1, 16, 1):
        return strategy
    return replace(strategy, palettes=tuple(map(as_words, entries[0, :16, :1].view(np.uint8).T)))


def half_words(spec: Spec, tile: TileBuilder, room: int) -> Strategy | None:
    """The same, for a target that counts entries, and makes the table's copies itself."""
    if not (found := _half_entries(spec, room)):
        return None
    entries, width, unit = found
    return _of_half_table(spec, tile, plain_table(spec, tile, entries, room, width, stride=1), unit)


def exact_floats(spec: Spec, tile: TileBuilder, room: int) -> Strategy:
    """Any codebook. A weight is computed in float32, and only then rounded to f16."""
    book = spec.codebook
    return ExactFloats(
        title="computed in float32",
        levels=inlined_levels(spec),
        width=book.width,
        entries=numbers_of(tile, book.code_fields, book.width),
        variants=numbers_of(tile, book.variant_fields, book.width),
    )


def _half_entries(spec: Spec, room: int) -> tuple[Array, int, float] | None:
    """A table's entries, their weights and their unit, if the levels fit both the room and f16's range."""
    levels = _finite_levels(spec)
    if 2 * max(levels.size, 2 * levels[..., 0].size) > room or not levels.any() or _offset_cancels(spec):
        return None
    sizes = np.abs(levels).max(axis=2, keepdims=True)
    exponent = int(np.frexp(sizes.max())[1]) - 7  # that leaves equal room for small levels and for small scales
    halves = (levels * 2.0**-exponent).astype(np.float16)
    floor = np.unique(sizes[sizes > 0])[:2].max()  # one entry that is nearly zero needs no digits of its own
    errors = np.abs(halves.astype(np.float64) * 2.0**exponent - levels)
    if abs(exponent) >= _WIDEST_EXPONENT or (errors > _F16_ERROR * np.maximum(sizes, floor)).any():
        return None
    return *word_entries(spec, halves, room), 2.0**exponent


def _of_half_table(spec: Spec, tile: TileBuilder, table: Table, unit: float) -> HalfTable:
    places: dict[str, Any] = {"codes": table.codes, "entries": table.entries, **table_variants(spec, tile, table)}
    joined = ", two codes at once" * (table.width > spec.codebook.width)
    title = f"table of f16 in shared memory{joined}"
    return HalfTable(title=title, table=table, levels=inlined_levels(spec), width=table.width, half_unit=unit, **places)


def _finite_levels(spec: Spec) -> Array:
    """As float64, with zero for any other. A row that has such a level gets NaN as its gain, and so as its result."""
    return np.where(np.isfinite(levels := spec.codebook.levels), levels, 0).astype(np.float64)


def _offset_cancels(spec: Spec) -> bool:
    """Whether most of a variant's levels lie far from zero, so that f16 would keep little of their differences."""
    if not spec.offset:
        return False
    levels = _finite_levels(spec).reshape(len(spec.codebook.levels), -1)
    middles = np.median(levels, axis=1)
    return bool((np.abs(middles) > 4 * np.median(np.abs(levels - middles[:, None]), axis=1)).any())
