"""All that lowering and spelling know of a language and of the GPUs that run it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from qgen.codegen.language.spec import Spec
from qgen.codegen.lowering import floats
from qgen.codegen.lowering.decoder import Decoder, lower
from qgen.codegen.lowering.strategies import Chooser
from qgen.codegen.structs import Address, Member


class Words(NamedTuple):
    """How a language writes the declarations in a decoder. A parameter's type runs up to its name."""

    constant: str  # of a struct or of a function
    tile_read: str
    tile_written: str
    bytes: str  # in the device's memory
    table: str
    flippable: str  # before a function that XORs FLIP into its result


@dataclass(frozen=True, eq=False)
class Target:
    strategies: tuple[Chooser, ...]  # from the cheapest; the last must take any codebook of int8 levels
    float_strategies: tuple[Chooser, ...]  # likewise for float levels
    table_room: Callable[[Spec], int]  # the bytes of shared memory that a format's table may take
    sign_order: tuple[int, ...]  # the weight whose sign each nibble of a word holds
    words: Words
    suffixes: Mapping[int, str]  # of an unsigned literal, by its bits
    pointer: Callable[[Address], str]  # its type, up to a member's name

    def lower(self, spec: Spec) -> Decoder:
        if spec.codebook.is_float:
            return lower(spec, self.float_strategies, self.table_room(spec), floats.SIGN_ORDER)
        return lower(spec, self.strategies, self.table_room(spec), self.sign_order)

    def declaration(self, member: Member) -> str:
        kind = self.pointer(member.type) if isinstance(member.type, Address) else f"{member.type.name} "
        return kind + member.name + (f"[{member.length}]" if member.length else "")
