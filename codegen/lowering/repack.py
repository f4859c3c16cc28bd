"""Maps between packed rows and tiles, for the kernel in repack.cuh.

Each output byte is the XOR of some terms, and a term is a few bits of one input byte. That covers permutations,
parity signs and Gray codes. Base-3 bytes are read as digits, and written from them.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from qgen.codegen.language.codings import TRITS_PER_BYTE, gray_coded, gray_decoded
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.spec import Spec
from qgen.codegen.language.storage import Storage
from qgen.codegen.lowering.decoder import Decoder
from qgen.codegen.lowering.tile import QUAD, TILE_COLUMNS, Bit, FieldBit


class Place(NamedTuple):
    """A byte, for all eight quads at once.

    In tiles, quad g finds it at offset + g * rows. In packed rows it lies in row g + rows, at an offset from the
    start of the period, or at a negative one from the end of the header.
    """

    offset: int
    rows: int


@dataclass(frozen=True, eq=False)
class ByteMap:
    outputs: Array  # int32 [bytes, 6]: the struct MapOutput
    terms: Array  # int32 [terms, 5]: the struct MapTerm


@dataclass(frozen=True, eq=False)
class Repack:
    """Both maps cover one period: the shortest run of columns that is whole blocks and whole tiles."""

    period: int
    to_tiles: ByteMap
    to_rows: ByteMap


@lru_cache(maxsize=256)
def repack_for(decoder: Decoder) -> Repack:
    spec = decoder.spec
    period = math.lcm(spec.block, TILE_COLUMNS)
    forward, backward = _MapBuilder(), _MapBuilder()
    restored: set[tuple[int, int, int]] = set()
    for phase, (place, position, bit, terms) in product(range(period // TILE_COLUMNS), list(_tile_bits(decoder))):
        place = place._replace(offset=place.offset + phase * decoder.tile.size)
        forward.invert(place, bit.inverted << position)
        for term in terms:
            storage, start, expanded = _locate(spec, term, phase)
            for byte, digit, source in _read_from(storage, expanded):
                forward.add(place, position, Place(start + byte, 8 * bit.half), source, digit)
            if len(terms) == 1 and start >= 0 and (bit.half, start, expanded) not in restored:
                restored.add((bit.half, start, expanded))
                for byte, target in _written_to(storage, expanded):
                    backward.add(output := Place(start + byte, 8 * bit.half), target, place, position)
                    backward.invert(output, bit.inverted << target)
    stored_bytes = period // spec.block * spec.storage.size
    for output in map(Place._make, product(range(stored_bytes), (0, 8))):
        backward.invert(output, 0)  # bytes that no field claims are written too, as zeros
        if output.offset % spec.storage.size in spec.storage.trit_bytes:
            backward.ternary.add(output)
    return Repack(period, forward.finish(), backward.finish())


def _tile_bits(decoder: Decoder) -> Iterator[tuple[Place, int, Bit, tuple[FieldBit, ...]]]:
    for plane in decoder.tile.planes:
        bits = decoder.tile.arrays[plane.array][8 * plane.start : 8 * (plane.start + plane.size)]
        for t, (n, bit) in product(QUAD[:: plane.sharing], enumerate(bits)):
            offset = plane.offset + t // plane.sharing * plane.size + n // 8
            yield Place(offset, plane.quad_bytes), n % 8, bit, bit.terms[t]


def _locate(spec: Spec, term: FieldBit, phase: int) -> tuple[Storage, int, int]:
    """The record that holds a field's bit, the record's offset, and the bit's position in its expanded form."""
    if not (per := spec.fields[term.field].per):
        return spec.header, -spec.header.size, int(spec.header.positions[term.field][0, term.bit])
    block, column = divmod(phase * TILE_COLUMNS + term.column, spec.block)
    return spec.storage, block * spec.storage.size, int(spec.storage.positions[term.field][column // per, term.bit])


def _read_from(storage: Storage, expanded: int) -> list[tuple[int, int, int]]:
    """The (byte, power of 3 or 0, bit) whose XOR is an expanded bit."""
    byte, bit = divmod(expanded, 8)
    if byte < storage.size:
        return [(byte, 0, bit)]
    if byte < storage.digits_start:
        word, n = divmod(expanded - 8 * storage.size, 16)
        return [(storage.gray_words[word] + m // 8, 0, m % 8) for m in range(16) if gray_decoded(1 << m) >> n & 1]
    which, digit = divmod(byte - storage.digits_start, TRITS_PER_BYTE)
    return [(storage.trit_bytes[which], 3**digit, bit)]


def _written_to(storage: Storage, expanded: int) -> list[tuple[int, int]]:
    """The (byte, bit) that an expanded bit flips. A base-3 byte is first gathered as five digits of two bits."""
    byte, bit = divmod(expanded, 8)
    if byte < storage.size:
        return [(byte, bit)]
    if byte < storage.digits_start:
        word, n = divmod(expanded - 8 * storage.size, 16)
        return [(storage.gray_words[word] + m // 8, m % 8) for m in range(16) if gray_coded(1 << n) >> m & 1]
    which, digit = divmod(byte - storage.digits_start, TRITS_PER_BYTE)
    return [(storage.trit_bytes[which], 2 * digit + bit)]


class _MapBuilder:
    def __init__(self) -> None:
        self.masks: dict[Place, dict[tuple[int, ...], int]] = defaultdict(lambda: defaultdict(int))
        self.inverted: dict[Place, int] = defaultdict(int)
        self.ternary: set[Place] = set()

    def add(self, output: Place, target: int, source: Place, bit: int, digit: int = 0) -> None:
        """Bits that move from the same byte by the same distance share a term."""
        self.masks[output][*source, digit, 16 + bit - target] ^= 1 << target

    def invert(self, output: Place, mask: int) -> None:
        self.inverted[output] ^= mask

    def finish(self) -> ByteMap:
        outputs, terms = [], list[tuple[int, ...]]()
        for output in sorted(self.inverted):
            first = len(terms)
            terms += [(*term, mask) for term, mask in self.masks[output].items()]
            outputs.append((*output, first, len(terms), self.inverted[output], output in self.ternary))
        return ByteMap(np.array(outputs, np.int32), np.array(terms, np.int32))
