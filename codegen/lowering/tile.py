"""The layout of a tile: 16 rows x 256 weights, arranged as a warp's lanes want them.

Lane (g, t), with g = lane // 4 and t = lane % 4, owns weights 8t to 8t + 7 of each 32-group, in row g (half 0) and
row g + 8 (half 1). That is an int8 `mma` fragment as it stands. A decode strategy asks a `TileBuilder` for the bits
that it needs; the builder gives them a place and answers with a `Number` or a `Vector` that says where it is.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from qgen.codegen.language.fields import Field

TILE_ROWS, TILE_COLUMNS = 16, 256
_SECTOR_BYTES = 32  # the unit in which a GPU reads memory; a tile that starts inside one is copied more slowly
QUAD = range(4)
HALVES = range(2)
UNITS = tuple(product(range(8), HALVES))  # (group, half): the sixteen runs of 8 weights that a lane decodes

# The arrays of a decoder's Tile, and how many lanes of a quad share one copy.
SHARING = {"codes": 1, "own": 1, "duo": 2, "quad": 4}


class FieldBit(NamedTuple):
    field: str
    column: int  # the first weight in the tile that has this value of the field
    bit: int


@dataclass(frozen=True)
class Bit:
    """One bit of a lane's words. For each lane of the quad, it is the XOR of some bits of fields."""

    half: int
    terms: tuple[tuple[FieldBit, ...], ...]
    inverted: bool = False

    def flipped(self, flip: int) -> "Bit":
        return replace(self, inverted=self.inverted ^ bool(flip))


def first_column(field: Field, column: int) -> int:
    return column - column % math.gcd(field.per or TILE_COLUMNS, TILE_COLUMNS)


def bits_of(fields: Sequence[Field], half: int, columns: Sequence[int]) -> list[Bit]:
    """The joined raw bits of the fields, as they stand at each lane's column."""
    return [
        Bit(half, tuple((FieldBit(field.name, first_column(field, column), bit),) for column in columns))
        for field in fields
        for bit in range(field.bits)
    ]


def unit_columns(group: int, weight: int) -> list[int]:
    """Where one of a unit's 8 weights lies, for each lane of the quad."""
    return [32 * group + 8 * t + weight for t in QUAD]


def slot_columns(group_size: int, slot: int) -> list[int]:
    """Which scale each lane of the quad decodes in a slot. templates/decoder/operators.j2 has the inverse."""
    if group_size == 32:
        return [64 * t + 32 * slot for t in QUAD]
    return [128 * (slot // 2) + 64 * (t % 2) + 32 * (slot % 2) + 16 * (t // 2) for t in QUAD]


@dataclass(frozen=True)
class Plane:
    """What one load instruction reads: `size` bytes of an array for each lane, or each set of lanes that share."""

    array: str
    start: int  # the first byte within the array
    size: int
    offset: int  # within the tile

    @property
    def sharing(self) -> int:
        return SHARING[self.array]

    @property
    def quad_bytes(self) -> int:
        return self.size * 4 // self.sharing


@dataclass(frozen=True, eq=False)
class Tile:
    arrays: dict[str, list[Bit]]
    planes: tuple[Plane, ...]
    size: int

    @property
    def words(self) -> dict[str, int]:
        return {name: -(-len(bits) // 32) for name, bits in self.arrays.items() if bits}


class Number(NamedTuple):
    """An unsigned number in one of a lane's arrays. It may run on into the next word."""

    array: str
    word: int
    shift: int
    bits: int


class Move(NamedTuple):
    """One word of the array "codes", shifted left, or right if the distance is negative, and then masked."""

    word: int
    distance: int
    mask: int


Vector = tuple[Move, ...]  # ORed together, they make a word of 4 bytes or 8 nibbles


class _Piece(NamedTuple):
    word: int
    column: int
    bits: int


class TileBuilder:
    def __init__(self) -> None:
        self._arrays: dict[str, list[Bit]] = {name: [] for name in SHARING}
        self._known: dict[tuple[Bit, ...], Number] = {}

    def number(self, bits: Sequence[Bit]) -> Number:
        """A number is stored once for the lanes that agree on it."""
        if tuple(bits) not in self._known:
            array = next(name for name in ("quad", "duo", "own") if _shared_by(bits, SHARING[name]))
            word, shift = divmod(len(self._arrays[array]), 32)
            self._arrays[array] += bits
            self._known[tuple(bits)] = Number(array, word, shift, len(bits))
        return self._known[tuple(bits)]

    def vectors(self, vectors: Sequence[Sequence[Sequence[Bit]]], low: int) -> tuple[Vector, ...]:
        """Words of 4 bytes or 8 nibbles, each holding a code from its bit `low` up: vectors[word][element][bit]."""
        stride, width = 32 // len(vectors[0]), len(vectors[0][0])
        first_word = len(self._arrays["codes"]) // 32
        placed: dict[int, Bit] = {}
        made = []
        for vector, pieces in zip(vectors, _cut(len(vectors), width, stride), strict=True):
            moves, done = [], 0
            for word, column, count in pieces:
                for (element, code), bit in product(enumerate(vector), range(count)):
                    placed[32 * word + stride * element + column + bit] = code[done + bit]
                mask = sum(((1 << count) - 1) << (low + done + at) for at in range(0, 32, stride))
                moves.append(Move(first_word + word, low + done - column, mask))
                done += count
            made.append(tuple(moves))
        self._arrays["codes"] += [placed[bit] for bit in range(len(placed))]
        return tuple(made)

    def finish(self) -> Tile:
        loads = []
        for array, bits in self._arrays.items():
            start, end = 0, -(-len(bits) // 8)
            while start < end:
                loads.append(Plane(array, start, size := next(n for n in (16, 8, 4, 2, 1) if n <= end - start), 0))
                start += size
        planes, offset = [], 0
        for load in sorted(loads, key=lambda load: -load.size):  # the widest first keeps each one aligned
            planes.append(replace(load, offset=offset))
            offset += 8 * load.quad_bytes
        return Tile(self._arrays, tuple(planes), -(-offset // _SECTOR_BYTES) * _SECTOR_BYTES)


def _shared_by(bits: Sequence[Bit], lanes: int) -> bool:
    return all(bit.terms[t] == bit.terms[t - t % lanes] for bit in bits for t in QUAD)


def _cut(vectors: int, width: int, stride: int) -> list[list[_Piece]]:
    """Whole codes fill each word from the top; the other codes are pieced together from what is left below."""
    words, whole = vectors * width // stride, stride // width
    cuts = [[_Piece(word, stride - width * (n + 1), width)] for word in range(words) for n in range(whole)]
    left = [(word, column) for word in range(words) for column in range(stride - whole * width)]
    for start in range(0, len(left), width):
        pieces: list[_Piece] = []
        for word, column in left[start : start + width]:
            if pieces and pieces[-1].word == word:
                pieces[-1] = pieces[-1]._replace(bits=pieces[-1].bits + 1)
            else:
                pieces.append(_Piece(word, column, 1))
        cuts.append(pieces)
    return cuts
