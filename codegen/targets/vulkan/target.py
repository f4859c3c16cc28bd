"""The record of the Vulkan target."""

from qgen.codegen.lowering import floats, strategies
from qgen.codegen.targets.target import Target, Words

# Vulkan has no instruction that picks bytes, so tables take the place of palettes.
VULKAN = Target(
    strategies=(strategies.even_steps, strategies.nibble_table, strategies.computed, strategies.word_table),
    float_strategies=(floats.small_floats, floats.half_words, floats.exact_floats),
    table_room=lambda spec: 16 << 10,  # half of the shared memory that every device has
    sign_order=(0, 4, 1, 5, 2, 6, 3, 7),  # so that one shift brings four signs to their bytes
    words=Words(
        constant="static const",
        tile_read="Tile ",
        tile_written="inout Tile ",
        bytes="Address ",
        table="Table ",
        flippable="",
    ),
    suffixes={32: "u", 64: "ull"},
    pointer=lambda address: "Address ",
)
