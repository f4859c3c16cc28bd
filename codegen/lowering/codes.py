"""What the strategies share: the places of a lane's codes and variants, and the tables that those index."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from qgen.codegen.language.expressions import Array
from qgen.codegen.language.fields import Field
from qgen.codegen.language.spec import Spec
from qgen.codegen.lowering.tile import UNITS, Bit, Number, TileBuilder, Vector, bits_of, unit_columns


class Table(NamedTuple):
    """Entries in memory, and the codes that index them. Either `codes` or `entries` is empty."""

    words: Array  # uint32
    is_shared: bool  # whether kernels copy it to shared memory
    copies: int  # there, interleaved, so that lanes meet less often in a bank
    width: int  # the weights that an entry gives
    entry_bytes: int
    stride: int  # from one entry to the next, in the unit of the target's `look_up`
    codes: tuple[Vector, ...]  # a code to a byte, from which one instruction makes an address
    entries: tuple[Number, ...]

    @property
    def shared_bytes(self) -> int:
        """In whole lines of 128 bytes, since copies to what follows are slow unless that starts at one."""
        return -(-len(self.words) * self.copies // 32) * 128 if self.is_shared else 0


def as_words(data: Array) -> Array:
    """The bytes as little-endian words, padded with zeros."""
    raw = data.tobytes()
    return np.frombuffer(raw + bytes(-len(raw) % 4), "<u4")


def word_entries(spec: Spec, levels: Array, room: int) -> tuple[Array, int]:
    """Entries of whole words for levels [variant, code, width], and the weights that each gives.

    Neighbouring codes that fit in a byte together share an entry.
    """
    in_word = 4 // levels.itemsize
    while levels.shape[2] < in_word and levels.shape[1] <= 16 and variant_is_per_unit(spec):
        if 4 * len(levels) * levels.shape[1] ** 2 > room:
            break
        low, high = np.broadcast_arrays(levels[:, None], levels[:, :, None])
        levels = np.concatenate([low, high], axis=3).reshape(len(levels), -1, 2 * levels.shape[2])
    return np.pad(levels, [(0, 0), (0, 0), (0, -levels.shape[2] % in_word)]), levels.shape[2]


def copied_table(spec: Spec, tile: TileBuilder, entries: Array, room: int, width: int) -> Table:
    """A table whose stride counts bytes, those of its copies too."""
    words, entry_bytes = as_words(entries), entries.shape[-1] * entries.itemsize
    copies = min(32, room // words.nbytes)
    if entry_bytes != 4 or copies < 16 or len(words) <= 32:  # fewer copies prevent few conflicts
        copies = 1
    return plain_table(spec, tile, entries, room, width, entry_bytes * copies)._replace(copies=copies)


def plain_table(spec: Spec, tile: TileBuilder, entries: Array, room: int, width: int, stride: int) -> Table:
    """An entry is the last axis of `entries`."""
    bits = len((codes := codes_of(spec, width))[0])
    fills_words = bits <= 8 and (width < 8 or bits % 2 == 0)
    return Table(
        as_words(entries),
        is_shared=entries.nbytes <= room,
        copies=1,
        width=width,
        entry_bytes=entries.shape[-1] * entries.itemsize,
        stride=stride,
        codes=tile.vectors(in_words(codes, 4), low=0) if fills_words else (),
        entries=() if fills_words else tuple(map(tile.number, codes)),
    )


def table_variants(spec: Spec, tile: TileBuilder, table: Table) -> dict[str, Any]:
    """A ByteTable's members that choose among the table's variants."""
    book, weights = spec.codebook, 8 if variant_is_per_unit(spec) else table.width
    return {
        "variants": numbers_of(tile, book.variant_fields, weights),
        "variant_codes": weights // table.width,
        "variant_stride": book.levels.shape[1] ** (table.width // book.width) * table.stride,
    }


def variant_is_per_unit(spec: Spec) -> bool:
    return all((field.per or 8) % 8 == 0 for field in spec.codebook.variant_fields)


def numbers_of(tile: TileBuilder, fields: Sequence[Field], width: int) -> tuple[Number, ...]:
    """The joined fields, if there are any, once for every `width` weights of each unit."""
    starts = product(UNITS, range(0, 8, width)) if fields else ()
    return tuple(tile.number(bits_of(fields, half, unit_columns(group, weight))) for (group, half), weight in starts)


def codes_of(spec: Spec, width: int) -> list[list[Bit]]:
    """The lane's codes in the order of their units. Those of each `width` weights are joined, the first lowest."""
    book = spec.codebook
    return [
        [
            bit
            for weight in range(first, first + width, book.width)
            for bit in bits_of(book.code_fields, half, unit_columns(group, weight))
        ]
        for (group, half), first in product(UNITS, range(0, 8, width))
    ]


def in_words(codes: list[list[Bit]], length: int) -> list[list[list[Bit]]]:
    return [codes[first : first + length] for first in range(0, len(codes), length)]
