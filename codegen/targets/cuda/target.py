"""The record of the CUDA target."""

from qgen.codegen.language.spec import Spec
from qgen.codegen.lowering import strategies
from qgen.codegen.structs import Address
from qgen.codegen.targets.target import Target


def _table_room(spec: Spec) -> int:
    """So much leaves room for the tiles on every GPU."""
    return 32 << 10 if spec.gpu_bits <= 9 else 16 << 10


def _pointer(address: Address) -> str:
    return f"{'' if address.is_written else 'const '}{address.item} *"


CUDA = Target(
    strategies=(
        strategies.even_steps,
        strategies.palette,
        strategies.nibble_grid,
        strategies.computed,
        strategies.byte_table,
    ),
    table_room=_table_room,
    suffixes={32: "u", 64: "ull"},
    pointer=_pointer,
)
