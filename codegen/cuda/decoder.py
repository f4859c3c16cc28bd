"""Everything that the kernels know of a format."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np

from qgen.codegen.cuda.expressions import Emitter, inline_formulas, value_of, variable
from qgen.codegen.cuda.strategies import Strategy, choose_strategy
from qgen.codegen.cuda.tile import HALVES, Tile, TileBuilder, bits_of, slot_columns
from qgen.codegen.language.expressions import Expr, is_float
from qgen.codegen.language.spec import Spec


@dataclass(frozen=True)
class GroupValue:
    """The scale or the offset, as C++."""

    variables: dict[str, str]  # name -> type
    code: str


@dataclass(frozen=True, eq=False)
class Decoder:
    spec: Spec
    tile: Tile
    strategy: Strategy
    group: int  # the weights under one scale: 16, or 32 for anything larger
    group_operands: dict[str, tuple[str, list[str]]]  # variable -> its type, and its value in each slot and half
    scale: GroupValue
    offset: GroupValue | None
    cancels: bool  # whether the offset may cancel most of scale * level, in weights whose mean is near zero
    row_factor: Expr | None  # the part of the scale that is kept in a vector beside the tiles
    row_factor_code: str | None
    arrays: dict[str, list[int]]

    @property
    def shared_table_bytes(self) -> int:
        words = len(self.strategy.table) * self.strategy.copies
        return -(-words // 4) * 16 if self.strategy.table_is_shared else 0


@lru_cache(maxsize=256)
def decoder_for(spec: Spec) -> Decoder:
    row_factor, factors = _split_scale(spec)
    fields = sorted(spec.fields_of(*factors, spec.offset), key=lambda field: (not field.is_float, -field.bits))
    group = 16 if any((field.per or 0) % 32 for field in fields) else 32
    tile, emitter = TileBuilder(), Emitter(spec)
    places = list(product(range(64 // group), HALVES))
    operands = {
        variable(field): (
            "float" if field.is_float else "uint32_t",
            [value_of(field, tile.number(bits_of([field], half, slot_columns(group, slot)))) for slot, half in places],
        )
        for field in fields
    }

    def group_value(exprs: list[Expr], *first: str) -> GroupValue:
        variables = {name: operands[name][0] for name in map(variable, spec.fields_of(*exprs))}
        return GroupValue(variables, " * ".join([*first, *(emitter.as_float(inline_formulas(spec, e)) for e in exprs)]))

    scale = group_value(factors, "row_factor") if row_factor else group_value(factors)
    offset = group_value([spec.offset]) if spec.offset else None
    strategy = choose_strategy(spec, tile, emitter)
    row_code = emitter.as_float(inline_formulas(spec, row_factor)) if row_factor else None
    values = scale, offset, _offset_cancels(spec)
    return Decoder(spec, tile.finish(), strategy, group, operands, *values, row_factor, row_code, emitter.arrays)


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
