"""Where each bit of each field is stored.

Positions count bits in the *expanded* record: the stored bytes, then two bytes for each Gray-coded word, then five
bytes for each base-3 byte, one a digit. In that record, storage is a plain permutation of bits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qgen.codegen.language import limits
from qgen.codegen.language.codings import TRITS_PER_BYTE
from qgen.codegen.language.expressions import Array, Expr, Mistake, Position
from qgen.codegen.language.fields import Field
from qgen.codegen.language.syntax import Statement, position
from qgen.codegen.language.tables import Table, evaluate_integers


@dataclass(frozen=True, eq=False)
class Storage:
    """The layout of one record, which is a block or a row's header."""

    size: int  # stored bytes
    positions: Mapping[str, Array]  # for each field, the position of each bit of each value: [values, bits]
    gray_words: tuple[int, ...] = ()  # the first byte of each
    trit_bytes: tuple[int, ...] = ()

    @property
    def digits_start(self) -> int:
        return self.size + 2 * len(self.gray_words)

    @cached_property
    def expanded_size(self) -> int:
        return self.digits_start + TRITS_PER_BYTE * len(self.trit_bytes)

    def stored_bits(self, position: int) -> Sequence[int]:
        """The stored bits to draw for a bit of the expanded record. A trit has none, so it gets its whole byte."""
        if position < 8 * self.size:
            return [position]
        if position < 8 * self.digits_start:
            word, bit = divmod(position - 8 * self.size, 16)
            return [8 * self.gray_words[word] + max(bit, 1)]
        byte = self.trit_bytes[(position // 8 - self.digits_start) // TRITS_PER_BYTE]
        return range(8 * byte, 8 * byte + 8)


def store_in_order(fields: Sequence[Field], block: int) -> Storage:
    """The layout in which each field's values follow the previous field's, with no gaps. Trits take whole bytes."""
    claims, end = _Claims(fields, block), 0
    for field in fields:
        count = field.values_in(block)
        if field.type == "trit":
            end = -(-end // 8) * 8
            for index in range(count):
                claims.trit(field, index, end // 8 + index // TRITS_PER_BYTE, index % TRITS_PER_BYTE, field.at)
            end += 8 * -(-count // TRITS_PER_BYTE)
        else:
            for index, bit in np.ndindex(count, field.bits):
                claims.plain(field, index, bit, end + index * field.bits + bit, field.at)
            end += count * field.bits
    return claims.finish(-(-end // 8))


def store_as_placed(
    fields: Sequence[Field], block: int, layout: Statement, places: Sequence[Statement], tables: Mapping[str, Table]
) -> Storage:
    size = int(layout.parts[1])
    if not 1 <= size <= limits.BLOCK_BYTES:
        needed = -(-sum(field.bits * field.values_in(block) for field in fields) // 8)
        cause = f"a block takes 1 to {limits.BLOCK_BYTES} bytes, not {size}"
        raise Mistake(position(layout.parts[1]), f"{cause}; its fields fit in {needed}")
    claims, by_name = _Claims(fields, block, size), {field.name: field for field in fields}
    for place in places:
        name, index, *pieces = place.parts
        if name not in by_name:
            cause = f"{name} is not a field of the block (`per row` fields go in the row's header)"
            raise Mistake(place.at, f"{cause}; place only {', '.join(by_name)}")
        field = by_name[name]
        indices = _indices(field, field.values_in(block), index, place.at)
        variables = {str(index.parts[1]): indices} if index else {}
        low = 0
        for piece, width in zip(pieces, _widths(field, pieces, place.at), strict=True):
            _, byte, unit, within = piece.parts
            where = [evaluate_integers(e, variables, tables) for e in (byte, within or Expr("number"))]
            for element, at_byte, at_bit in np.broadcast(indices, *where):
                claims.piece(field, int(element), range(low, low + width), unit, int(at_byte), int(at_bit), piece.at)
            low += width
    return claims.finish(size)


def _indices(field: Field, count: int, index: Statement | None, at: Position) -> Array:
    if index is None:
        if count > 1:
            raise Mistake(at, f"a block has {count} values of {field.name}, so write {field.name}[i]")
        return np.arange(1)
    low, _, below, at_least = index.parts
    begin, end = max(int(low or 0), int(at_least or 0)), int(below or count)
    if not begin < end <= count:
        cause = f"the range is empty or goes past the {count} values of {field.name}"
        raise Mistake(index.at, f"{cause}; keep it within `0 <= {index.parts[1]} < {count}`")
    return np.arange(begin, end)


def _widths(field: Field, pieces: Sequence[Statement], at: Position) -> list[int]:
    widths = [field.bits if piece.parts[0] is None else int(piece.parts[0]) for piece in pieces]
    if sum(widths) != field.bits:
        cause = f"the pieces hold {sum(widths)} bits, but {field.name} has {field.bits}"
        raise Mistake(at, f"{cause}; start each with `N bits`, so that they add up to that")
    for piece, width in zip(pieces, widths, strict=True):
        if (piece.parts[2] == "trit") != (field.type == "trit") or (field.type == "trit" and width != field.bits):
            hint = "write that" if field.type == "trit" else "write `at BYTE bit BIT`"
            raise Mistake(piece.at, f"a trit field, and no other, is placed whole with `at BYTE trit DIGIT`; {hint}")
    return widths


class _Claims:
    """Collects who owns each stored bit, and refuses overlaps, gaps in a field and bits outside the block."""

    def __init__(self, fields: Sequence[Field], block: int, size: int | None = None) -> None:
        self.fields, self.block, self.size = fields, block, size
        self.owners: dict[tuple[str, int, int], str] = {}  # (unit, byte, bit or digit) -> its owner's name
        self.places: dict[tuple[str, int, int], tuple[str, int, int]] = {}  # (field, index, bit) -> (unit, byte, bit)
        self.coded: dict[str, dict[int, Position]] = {"gray": {}, "trit": {}}

    def piece(
        self, field: Field, index: int, bits: range, unit: str | None, byte: int, start: int, at: Position
    ) -> None:
        if unit == "trit":
            self.trit(field, index, byte, start, at)
            return
        for step, bit in enumerate(bits):
            if unit == "gray":
                self.gray(field, index, bit, byte, start + step, at)
            else:
                self.plain(field, index, bit, 8 * byte + start + step, at)

    def plain(self, field: Field, index: int, bit: int, stored: int, at: Position) -> None:
        self._own("bit", *divmod(stored, 8), f"{field.name}[{index}]", at)
        self._place(field, index, bit, ("bit", *divmod(stored, 8)), at)

    def gray(self, field: Field, index: int, bit: int, byte: int, decoded: int, at: Position) -> None:
        if not 0 <= decoded < 16:
            cause = f"{field.name}[{index}] reaches bit {decoded} of a Gray-coded word, which has 16"
            raise Mistake(at, f"{cause}; go on in the next word, as in `at 2*(n // 16) gray n % 16`")
        self._reserve("gray", byte, range(1, 16), f"the Gray-coded word at byte {byte}", at)
        self._own("gray", byte, decoded, f"{field.name}[{index}]", at)
        self._place(field, index, bit, ("gray", byte, decoded), at)

    def trit(self, field: Field, index: int, byte: int, digit: int, at: Position) -> None:
        if not 0 <= digit < TRITS_PER_BYTE:
            cause = f"{field.name}[{index}] is digit {digit} of its byte, which has digits 0 to 4"
            raise Mistake(at, f"{cause}; go on in the next byte, as in `at i // 5 trit i % 5`")
        self._reserve("trit", byte, range(8), f"the base-3 byte {byte}", at)
        self._own("trit", byte, digit, f"{field.name}[{index}]", at)
        for bit in range(field.bits):
            self._place(field, index, bit, ("trit", byte, 8 * digit + bit), at)

    def _reserve(self, unit: str, byte: int, bits: range, owner: str, at: Position) -> None:
        if byte not in self.coded[unit]:
            self.coded[unit][byte] = at
            for bit in bits:
                self._own("bit", byte + bit // 8, bit % 8, owner, at)

    def _own(self, unit: str, byte: int, bit: int, owner: str, at: Position) -> None:
        if self.size is not None and not 0 <= byte < self.size:
            hint = f"move it, or give `layout` {byte + 1} bytes or more" if byte > 0 else "count from byte 0"
            raise Mistake(at, f"{owner} lies in byte {byte}, outside the block's {self.size} bytes; {hint}")
        if other := self.owners.get((unit, byte, bit)):
            raise Mistake(at, f"{owner} overlaps {other} at byte {byte} {unit} {bit}; move one of them")
        self.owners[unit, byte, bit] = owner

    def _place(self, field: Field, index: int, bit: int, place: tuple[str, int, int], at: Position) -> None:
        if self.places.setdefault((field.name, index, bit), place) != place:
            raise Mistake(at, f"{field.name}[{index}] is placed twice; remove one place, or narrow its range")

    def finish(self, size: int) -> Storage:
        gray_words, trit_bytes = (tuple(sorted(self.coded[unit])) for unit in ("gray", "trit"))
        for byte, at in self.coded["gray"].items():
            if any(("gray", byte, bit) not in self.owners for bit in range(16)):
                cause = f"fields must fill all 16 bits of the Gray-coded word at byte {byte}"
                raise Mistake(at, f"{cause}; place more there, or use `bit` in place of `gray`")
        starts = {("gray", byte): size + 2 * n for n, byte in enumerate(gray_words)}
        starts |= {("trit", byte): size + 2 * len(gray_words) + TRITS_PER_BYTE * n for n, byte in enumerate(trit_bytes)}
        positions = {}
        for field in self.fields:
            positions[field.name] = np.empty((field.values_in(self.block), field.bits), np.int64)
            for index, bit in np.ndindex(positions[field.name].shape):
                if (field.name, index, bit) not in self.places:
                    example = f"{field.name}{'[i]' * (field.values_in(self.block) > 1)} at BYTE"
                    raise Mistake(field.at, f"the layout has no place for {field.name}[{index}]; add `{example}`")
                unit, byte, within = self.places[field.name, index, bit]
                positions[field.name][index, bit] = 8 * starts.get((unit, byte), byte) + within
        return Storage(size, positions, gray_words, trit_bytes)
