"""All that lowering and spelling know of a language and of the GPUs that run it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from qgen.codegen.language.spec import Spec
from qgen.codegen.lowering.decoder import Decoder, lower
from qgen.codegen.lowering.strategies import Chooser
from qgen.codegen.structs import Address


@dataclass(frozen=True, eq=False)
class Target:
    strategies: tuple[Chooser, ...]  # from the cheapest; the last must take any codebook
    table_room: Callable[[Spec], int]  # the bytes of shared memory that a format's table may take
    suffixes: Mapping[int, str]  # of an unsigned literal, by its bits
    pointer: Callable[[Address], str]  # its type, up to a member's name

    def lower(self, spec: Spec) -> Decoder:
        return lower(spec, self.strategies, self.table_room(spec))
