"""Everything that the kernels know of a format."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np

from qgen.codegen.language.expressions import Expr, is_float
from qgen.codegen.language.fields import Field
from qgen.codegen.language.spec import Signs, Spec
from qgen.codegen.lowering.formulas import inline_formulas
from qgen.codegen.lowering.strategies import Chooser, Strategy
from qgen.codegen.lowering.tile import (
    HALVES,
    UNITS,
    Bit,
    FieldBit,
    Number,
    Tile,
    TileBuilder,
    Vector,
    bits_of,
    first_column,
    slot_columns,
    unit_columns,
)


@dataclass(frozen=True, eq=False)
class Decoder:
    """Its expressions have their computed tables written in."""

    spec: Spec
    tile: Tile
    strategy: Strategy
    signs: tuple[Vector, ...]  # for each unit, a nibble a weight with the sign in bit 2; empty without signs
    group: int  # the weights under one scale: 16, or 32 for anything larger
    group_fields: dict[Field, tuple[Number, ...]]  # those of the scale and the offset, in each slot and half
    row_factor: Expr | None  # the part of the scale that is kept in a vector beside the tiles
    factors: tuple[Expr, ...]  # the rest of the scale, in their order
    offset: Expr | None
    cancels: bool  # whether the offset may cancel most of scale * an int8 level, where weights have a mean near zero

    @property
    def shared_table_bytes(self) -> int:
        return self.strategy.table.shared_bytes if self.strategy.table else 0


@lru_cache(maxsize=256)
def lower(spec: Spec, choosers: tuple[Chooser, ...], table_room: int, sign_order: tuple[int, ...]) -> Decoder:
    """The first strategy that suits the codebook is used."""
    row_factor, factors = _split_scale(spec)
    fields = sorted(spec.fields_of(*factors, spec.offset), key=lambda field: (not field.is_float, -field.bits))
    group = 16 if any((field.per or 0) % 32 for field in fields) else 32
    tile, places = TileBuilder(), list(product(range(64 // group), HALVES))
    group_fields = {
        field: tuple(tile.number(bits_of([field], half, slot_columns(group, slot))) for slot, half in places)
        for field in fields
    }
    strategy = next(filter(None, (choose(spec, tile, table_room) for choose in choosers)))
    signs = _signs(spec.signs, tile, sign_order) if spec.signs else ()
    return Decoder(
        spec,
        tile.finish(),
        strategy,
        signs,
        group,
        group_fields,
        row_factor=row_factor and inline_formulas(spec, row_factor),
        factors=tuple(inline_formulas(spec, factor) for factor in factors),
        offset=spec.offset and inline_formulas(spec, spec.offset),
        cancels=not spec.codebook.is_float and _offset_cancels(spec),
    )


def _signs(signs: Signs, tile: TileBuilder, order: tuple[int, ...]) -> tuple[Vector, ...]:
    return tile.vectors([[[_sign(signs, group, half, weight)] for weight in order] for group, half in UNITS], low=2)


def _sign(signs: Signs, group: int, half: int, weight: int) -> Bit:
    """A stored sign, or the XOR of all of them: parity is restored once, by the repack."""
    terms = []
    for column in unit_columns(group, weight):
        first = first_column(signs.field, column)
        bits = [column - first] if column - first < signs.field.bits else range(signs.field.bits)
        terms.append(tuple(FieldBit(signs.field.name, first, bit) for bit in bits))
    return Bit(half, tuple(terms))


def _offset_cancels(spec: Spec) -> bool:
    """Levels that are evenly spaced and reach zero are never much larger than their spread. Any others may be."""
    book = spec.codebook
    levels = np.unique(book.levels[:, book.storable_codes]).astype(int)
    is_plain = len(book.levels) == 1 and book.width == 1 and not spec.signs and len(np.unique(np.diff(levels))) == 1
    return bool(spec.offset) and not (is_plain and levels[0] <= 0 <= levels[-1])


def _split_scale(spec: Spec) -> tuple[Expr | None, list[Expr]]:
    """The leading float factors that hold for a whole row, and the other factors in their order.

    Row fields that cannot be split off like this are repeated in every tile.
    """
    head, factors = spec.scale, list[Expr]()
    while not spec.offset and is_float(head, spec.float_names):
        if head.names() and not any(field.per or field.type == "trit" for field in spec.fields_of(head)):
            return head, factors
        if head.op != "mul":
            break
        head, factors = head.args[0], [head.args[1], *factors]
    return None, [spec.scale]
