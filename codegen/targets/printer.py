"""Spells a decoder's data, for the templates in templates/decoder."""

from collections.abc import Iterable

from qgen.codegen.language.expressions import Expr
from qgen.codegen.language.fields import Field
from qgen.codegen.lowering.decoder import Decoder
from qgen.codegen.lowering.tile import Move, Number, Vector
from qgen.codegen.targets.expressions import Emitter, value_of, variable
from qgen.codegen.targets.target import Target


class Printer(Emitter):
    """In its text, `w` is the lane's `Tile`."""

    variable, value_of = staticmethod(variable), staticmethod(value_of)

    def __init__(self, decoder: Decoder, target: Target) -> None:
        super().__init__(decoder.spec, target)
        self.decoder, self.words = decoder, target.words

    def fetches(self, places: Iterable[Number | Vector], field: Field | None = None) -> list[str]:
        """What reads each place: its raw bits, or its value as `field`."""
        raws = [_number(at) if isinstance(at, Number) else " | ".join(map(_move, at)) for at in places]
        return [value_of(field, raw) for raw in raws] if field else raws

    def product(self, factors: Iterable[Expr], *first: str) -> str:
        return " * ".join([*first, *map(self.as_float, factors)])

    def fields_of(self, exprs: Iterable[Expr]) -> list[Field]:
        return self.spec.fields_of(*exprs)

    @staticmethod
    def type_of(field: Field) -> str:
        return "float" if field.is_float else "uint32_t"

    @staticmethod
    def word(value: int) -> str:
        return f"{int(value) % (1 << 32):#010x}u"

    @property
    def negation(self) -> str | None:
        """The function that negates four bytes, where signs are applied after the look-up."""
        if not self.decoder.signs or self.decoder.strategy.applies_signs:
            return None
        lowest = self.spec.codebook.levels.min()
        return "negate_positive" if lowest > 0 else "negate_natural" if lowest == 0 else "negate_any"


def _number(number: Number) -> str:
    count = 1 + (number.shift + number.bits > 32)
    words = ", ".join(f"w.{number.array}[{number.word + n}]" for n in range(count))
    return f"extract({words}, {number.shift}, {number.bits})"


def _move(move: Move) -> str:
    word = f"w.codes[{move.word}]"
    if move.mask == 0xFFFFFFFF:
        return word
    shift = f" << {move.distance}" if move.distance > 0 else f" >> {-move.distance}" if move.distance else ""
    return f"({word}{shift} & {move.mask:#010x}u)"
