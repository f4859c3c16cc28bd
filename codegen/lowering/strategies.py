"""The ways in which a kernel can turn codes into int8 levels, and the codebooks that each one suits.

A chooser claims its bits in the tile and returns its strategy's record, or returns None and claims nothing.
templates/decoder/strategies.j2 has the code for each record. A unit is a run of 8 weights that a lane decodes at once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import ClassVar, NamedTuple

import numpy as np

from qgen.codegen.language.expressions import Array, Expr
from qgen.codegen.language.fields import Field, total_bits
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
    variant_is_per_unit,
    word_entries,
)
from qgen.codegen.lowering.formulas import inlined_levels
from qgen.codegen.lowering.tile import Number, TileBuilder, Vector

_MAX_NIBBLE_TABLE = 16 << 10  # bytes


@dataclass(frozen=True, eq=False, kw_only=True)
class Strategy:
    macro: ClassVar[str]  # its name in strategies.j2
    title: str
    multiplier: int = 1  # the decoder's bytes are the levels times this power of two, or its negative
    is_signed: bool = True  # whether those bytes are
    table: Table | None = None
    applies_signs: bool = False  # if not, the decoder negates bytes afterwards


@dataclass(frozen=True, eq=False, kw_only=True)
class EvenSteps(Strategy):
    macro = "even_steps"
    codes: tuple[Vector, ...]
    fill: int  # the bits below the code in each byte


@dataclass(frozen=True, eq=False, kw_only=True)
class Palette(Strategy):
    """Nibbles pick bytes of constants. They are the codes themselves, or the entries of `table`."""

    macro = "palette"
    words: Array  # uint32 [1 or 2 variants, 2 or 4]
    selectors: tuple[Vector, ...]
    variants: tuple[Number, ...]  # one for each unit
    variant_step: int | None  # what the second variant adds to every byte, if it needs no palette of its own


class Halves(NamedTuple):
    """16 bytes as `middle - below + above`, where `prmt` picks both terms for every code.

    For a code of the other half, it gives copies of an entry's top bit, and the entries allow for that.
    """

    middle: int
    below: Array  # uint32 [2], for the codes up to 7
    above: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class HalvedPalette(Strategy):
    macro = "halved_palette"
    plain: Halves
    flipped: Halves  # for the bytes with their top bits flipped
    selectors: tuple[Vector, ...]
    variants: tuple[Number, ...]  # one for each unit
    variant_step: int  # what the second variant adds to every byte


@dataclass(frozen=True, eq=False, kw_only=True)
class ByteTable(Strategy):
    macro = "byte_table"
    variants: tuple[Number, ...]
    variant_codes: int  # the neighbouring codes that share one of those
    variant_stride: int  # in the unit of the table's stride


@dataclass(frozen=True, eq=False, kw_only=True)
class NibbleTable(ByteTable):
    macro = "nibble_table"
    fill: int  # the low nibble of every level


@dataclass(frozen=True, eq=False, kw_only=True)
class Computed(Strategy):
    macro = "computed"
    fields: dict[Field, tuple[Number, ...]]  # one for each code
    levels: tuple[Expr, ...]  # one for each weight of a code


Chooser = Callable[[Spec, TileBuilder, int], Strategy | None]  # the number is the room for a table, in bytes


def even_steps(spec: Spec, tile: TileBuilder, room: int) -> Strategy | None:
    """The code, at the top of a byte, is already a multiple of the level: shift and mask."""
    book, bits = spec.codebook, total_bits(spec.codebook.code_fields)
    if book.width > 1 or book.variant_fields or spec.signs or bits > 8:
        return None
    codes, top, low = book.storable_codes, 1 << (bits - 1), 8 - bits
    levels = book.levels[0, codes, 0].astype(int)
    multipliers = [sign << shift for shift in range(8) for sign in (1, -1)]
    for is_signed, flips, multiplier in product((False, True), (0, top, 2 * top - 1, top - 1), multipliers):
        words = ((codes ^ flips) << low).astype(np.uint8).view(np.int8 if is_signed else np.uint8)
        fill = np.unique(levels * multiplier - words)
        if len(fill) == 1 and 0 <= fill[0] < 1 << low:
            flipped = [
                [[bit.flipped(flips >> n & 1) for n, bit in enumerate(code)] for code in vector]
                for vector in in_words(codes_of(spec, 1), 4)
            ]
            return EvenSteps(
                title="shift and mask",
                multiplier=multiplier,
                is_signed=is_signed,
                codes=tile.vectors(flipped, low),
                fill=int(fill[0]),
            )
    return None


def palette(spec: Spec, tile: TileBuilder, room: int) -> Strategy | None:
    """Up to 16 levels in registers, picked by `prmt`."""
    book = spec.codebook
    if book.width > 1 or book.levels.shape[1] > 16 or not _variant_picks_palette(spec):
        return None
    selectors = tile.vectors(in_words(codes_of(spec, 1), 8), low=0)
    return _palette(spec, tile, "prmt on constants", book.levels[:, :, 0], selectors=selectors)


def halved_palette(spec: Spec, tile: TileBuilder, room: int) -> Strategy | None:
    """16 levels whose halves do not overlap, as if sorted or with a sign bit. A sum of two picks then gives each."""
    book = spec.codebook
    if book.width > 1 or book.levels.shape[1] != 16 or spec.signs or not _variant_picks_palette(spec):
        return None
    entries = _bytes_of(spec)[:, :, 0].astype(int)
    step = _variant_step(entries) if len(entries) > 1 else 0
    plain, flipped = _halves(entries[0] % 256), _halves(entries[0] + 128)
    if step is None or not plain or not flipped:
        return None
    return HalvedPalette(
        title="prmt on two halves of constants",
        multiplier=_widest_multiplier(spec),
        plain=plain,
        flipped=flipped,
        selectors=tile.vectors(in_words(codes_of(spec, 1), 8), low=0),
        variants=numbers_of(tile, book.variant_fields, 8),
        variant_step=step,
    )


def nibble_grid(spec: Spec, tile: TileBuilder, room: int) -> Strategy | None:
    """A grid of few distinct values: one word of shared memory names a palette entry for each of 8 weights."""
    variants, codes, width = spec.codebook.levels.shape
    if width != 8 or 4 * codes > _MAX_NIBBLE_TABLE or not _variant_picks_palette(spec):
        return None
    levels, nibbles = np.unique(spec.codebook.levels.reshape(variants, -1), axis=1, return_inverse=True)
    if levels.shape[1] > 8:
        return None
    entries = (nibbles.reshape(codes, 8) << 4 * np.arange(8)).sum(axis=1).astype("<u4")
    table = copied_table(spec, tile, entries[:, None], room, width)
    return _palette(spec, tile, "nibble-coded grid in shared memory", levels, table=table)


def computed(spec: Spec, tile: TileBuilder, room: int) -> Strategy | None:
    """Too large for shared memory, so the kernel evaluates the expression."""
    book, levels = spec.codebook, inlined_levels(spec)
    stored = [spec.tables[node.name].values for node in levels[0].walk() if node.op == "lookup"]
    if book.levels.size <= room or any(table.shape[1] > 1 for table in stored):
        return None
    fields = {field: numbers_of(tile, [field], book.width) for field in spec.fields_of(spec.level)}
    return Computed(title="computed in the kernel", fields=fields, levels=levels)


def byte_table(spec: Spec, tile: TileBuilder, room: int) -> Strategy:
    """Any codebook: its bytes, looked up one code at a time."""
    table = copied_table(spec, tile, _bytes_of(spec), room, spec.codebook.width)
    title = f"byte table in {'shared' if table.is_shared else 'global'} memory"
    return ByteTable(title=title, multiplier=_widest_multiplier(spec), table=table, **table_variants(spec, tile, table))


def nibble_table(spec: Spec, tile: TileBuilder, room: int) -> Strategy | None:
    """A grid whose bytes all have the same low nibble: one word holds the high nibbles of 8 weights."""
    levels = _bytes_of(spec).view(np.uint8)
    if spec.codebook.width != 8 or len(fills := np.unique(levels & 15)) > 1 or levels.size // 2 > room:
        return None
    table = plain_table(spec, tile, levels[..., :4] & 0xF0 | levels[..., 4:] >> 4, room, width=8, stride=1)
    return NibbleTable(
        title="table of nibbles in shared memory",
        multiplier=_widest_multiplier(spec),
        table=table,
        fill=int(fills[0]),
        **table_variants(spec, tile, table),
    )


def word_table(spec: Spec, tile: TileBuilder, room: int) -> Strategy:
    """Any codebook, in entries of whole words."""
    book = spec.codebook
    entries, width = word_entries(spec, _bytes_of(spec), room)
    table = plain_table(spec, tile, entries, room, width, stride=1)
    joined = f", {width // book.width} codes at once" if width > book.width else ""
    title = f"table of words in {'shared' if table.is_shared else 'global'} memory{joined}"
    return ByteTable(title=title, multiplier=_widest_multiplier(spec), table=table, **table_variants(spec, tile, table))


def _bytes_of(spec: Spec) -> Array:
    """The levels times the widest multiplier, as int8 [variants, codes, width]."""
    return np.asarray(spec.codebook.levels.astype(int) * _widest_multiplier(spec), np.int8)


def _palette(
    spec: Spec,
    tile: TileBuilder,
    title: str,
    levels: Array,
    selectors: tuple[Vector, ...] = (),
    table: Table | None = None,
) -> Palette:
    """`levels` is [variant, entry]. With four entries or fewer, their negatives follow, and a sign picks those."""
    multiplier, variant_step = _widest_multiplier(spec), None
    entries = np.zeros((len(levels), 8 if levels.shape[1] <= 8 else 16), int)
    entries[:, : levels.shape[1]] = levels.astype(int) * multiplier
    if applies_signs := bool(spec.signs) and levels.shape[1] <= 4:
        entries[:, 4:] = -entries[:, :4]
    if entries.shape[1] == 16 and (variant_step := _variant_step(entries)) is not None:
        entries = entries[:1]  # two additions cost less than a new palette
    return Palette(
        title=title,
        multiplier=multiplier,
        table=table,
        applies_signs=applies_signs,
        words=entries.astype(np.int8).view("<u4"),
        selectors=selectors,
        variants=numbers_of(tile, spec.codebook.variant_fields, 8),
        variant_step=variant_step,
    )


def _variant_step(entries: Array) -> int | None:
    """What the second variant adds to the first, if that is one constant and carries out of no byte."""
    steps = np.unique(np.diff(entries % 256, axis=0))
    return int(steps[0]) if len(steps) == 1 and (np.diff(entries, axis=0) == steps[0]).all() else None


def _halves(wanted: Array) -> Halves | None:
    """`wanted` is 16 unsigned bytes. A code and the one 8 further on share their two entries."""
    top_bits = np.array(list(product((0, 1), repeat=2))).T[:, :, None]  # [below or above, choice, 1]
    low, high = wanted.reshape(2, 1, 8)
    for middle in range(256):
        entries = np.stack([middle - low, high - middle]) + 255 * top_bits[::-1]
        fits = (entries >> 7 == top_bits).all(axis=0)  # [choice, code]
        if fits.any(axis=0).all():
            below, above = entries[:, fits.argmax(axis=0), np.arange(8)].astype(np.uint8)
            return Halves(middle, as_words(below), as_words(above))
    return None


def _variant_picks_palette(spec: Spec) -> bool:
    return len(spec.codebook.levels) <= 2 and variant_is_per_unit(spec)


def _widest_multiplier(spec: Spec) -> int:
    """Levels that fill their bytes lose least on the way to f16."""
    peak = int(np.abs(spec.codebook.levels.astype(int)).max())
    return 1 << max(0, 7 - peak.bit_length())
