"""The record of the CUDA target."""

from qgen.codegen.language.spec import Spec
from qgen.codegen.lowering import floats, strategies
from qgen.codegen.structs import Address
from qgen.codegen.targets.target import Target, Words


def _table_room(spec: Spec) -> int:
    """So much leaves room for the tiles on every GPU. Float levels always need the larger stages of f16 tokens."""
    if spec.codebook.is_float:
        return (32 if spec.gpu_bits <= 7 else 16 if spec.gpu_bits <= 14 else 8) << 10
    return 32 << 10 if spec.gpu_bits <= 9 else 16 << 10


def _pointer(address: Address) -> str:
    return f"{'' if address.is_written else 'const '}{address.item} *"


CUDA = Target(
    strategies=(
        strategies.even_steps,
        strategies.halved_palette,
        strategies.palette,
        strategies.nibble_grid,
        strategies.computed,
        strategies.byte_table,
    ),
    float_strategies=(floats.small_floats, floats.half_table, floats.exact_floats),
    table_room=_table_room,
    sign_order=tuple(range(8)),
    words=Words(
        constant="static constexpr",
        tile_read="const Tile &",
        tile_written="Tile &",
        bytes="const uint8_t *",
        table="const uint32_t *",
        flippable="template <uint32_t FLIP = 0> ",
    ),
    suffixes={32: "u", 64: "ull"},
    pointer=_pointer,
)
