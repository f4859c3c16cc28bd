"""Chooses how a kernel turns codes into int8 levels, from what the format's codebook looks like.

Each strategy claims its bits in the tile and fills in a `Strategy`; templates/strategies.cuh.j2 holds the code.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from qgen.codegen.cuda.expressions import Emitter, hex_words, inline_formulas, value_of, variable
from qgen.codegen.cuda.tile import UNITS, Bit, FieldBit, TileBuilder, bits_of, first_column, unit_columns
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.fields import Field, total_bits
from qgen.codegen.language.spec import Signs, Spec

MAX_NIBBLE_TABLE = 16 << 10  # bytes


@dataclass
class Strategy:
    macro: str
    title: str
    multiplier: int  # the decoder's bytes are the levels times this power of two, or its negative
    operands: dict[str, list[str]]  # each becomes a function of the tile and a compile-time index
    constants: dict[str, object] = field(default_factory=dict)
    signed: bool = True
    table: list[str] = field(default_factory=list)  # words
    table_is_shared: bool = True
    copies: int = 1  # of the table in shared memory
    negation: str = ""  # the function that negates bytes, where signs are applied after the look-up


def choose_strategy(spec: Spec, tile: TileBuilder, emitter: Emitter) -> Strategy:
    """The first that fits, from the cheapest."""
    strategy = (
        _even_steps(spec, tile)
        or _palette(spec, tile)
        or _nibble_grid(spec, tile)
        or _computed(spec, tile, emitter)
        or _byte_table(spec, tile)
    )
    if spec.signs:
        signs = [[[_sign(spec.signs, group, half, weight)] for weight in range(8)] for group, half in UNITS]
        strategy.operands["signs"] = tile.vectors(signs, low=2)
        if not strategy.constants.get("signs_in_palette"):
            lowest = spec.codebook.levels.min()
            strategy.negation = "negate_positive" if lowest > 0 else "negate_natural" if lowest == 0 else "negate_any"
    return strategy


def _even_steps(spec: Spec, tile: TileBuilder) -> Strategy | None:
    """The code, at the top of a byte, is already a multiple of the level: shift and mask."""
    book, bits = spec.codebook, total_bits(spec.codebook.code_fields)
    if book.width > 1 or book.variant_fields or spec.signs or bits > 8:
        return None
    codes, top, low = book.storable_codes, 1 << (bits - 1), 8 - bits
    levels = book.levels[0, codes, 0].astype(int)
    multipliers = [sign << shift for shift in range(8) for sign in (1, -1)]
    for signed, flips, multiplier in product((False, True), (0, top, 2 * top - 1, top - 1), multipliers):
        words = ((codes ^ flips) << low).astype(np.uint8).view(np.int8 if signed else np.uint8)
        fill = np.unique(levels * multiplier - words)
        if len(fill) == 1 and 0 <= fill[0] < 1 << low:
            flipped = [
                [[bit.flipped(flips >> n & 1) for n, bit in enumerate(code)] for code in vector]
                for vector in _code_vectors(spec, 4)
            ]
            operands, constants = {"codes": tile.vectors(flipped, low)}, {"fill": _in_each_byte(int(fill[0]))}
            return Strategy("even_steps", "shift and mask", multiplier, operands, dict(constants), signed)
    return None


def _palette(spec: Spec, tile: TileBuilder) -> Strategy | None:
    """Up to 16 levels in registers, picked by `prmt`."""
    book = spec.codebook
    if book.width > 1 or book.levels.shape[1] > 16 or not _variant_picks_palette(spec):
        return None
    operands = {"selectors": tile.vectors(_code_vectors(spec, 8), low=0)}
    return _with_palette(spec, tile, book.levels[:, :, 0], Strategy("palette", "prmt on constants", 1, operands))


def _nibble_grid(spec: Spec, tile: TileBuilder) -> Strategy | None:
    """A grid of few distinct values: one word of shared memory names a palette entry for each of 8 weights."""
    variants, codes, width = spec.codebook.levels.shape
    if width != 8 or 4 * codes > MAX_NIBBLE_TABLE or not _variant_picks_palette(spec):
        return None
    palette, nibbles = np.unique(spec.codebook.levels.reshape(variants, -1), axis=1, return_inverse=True)
    if palette.shape[1] > 8:
        return None
    table = (nibbles.reshape(codes, 8) << 4 * np.arange(8)).sum(axis=1).astype("<u4")
    strategy = Strategy("palette", "nibble-coded grid in shared memory", 1, {}, table=hex_words(table))
    return _with_palette(spec, tile, palette, _with_entries(spec, tile, 4, strategy))


def _computed(spec: Spec, tile: TileBuilder, emitter: Emitter) -> Strategy | None:
    """Too large for shared memory, so the kernel evaluates the expression."""
    book = spec.codebook
    levels = [inline_formulas(spec, spec.level, column) for column in range(book.width)]
    stored = [spec.tables[node.name].values for node in levels[0].walk() if node.op == "lookup"]
    if book.levels.size <= _table_room(spec) or any(table.shape[1] > 1 for table in stored):
        return None
    fields = spec.fields_of(spec.level)
    operands = {
        f"level_{variable(field)}": [value_of(field, raw) for raw in _numbers(tile, [field], book.width)]
        for field in fields
    }
    constants = {"variables": list(map(variable, fields)), "levels": list(map(emitter.low_bits, levels))}
    return Strategy("computed", "computed in the kernel", 1, operands, dict(constants))


def _byte_table(spec: Spec, tile: TileBuilder) -> Strategy:
    """Any codebook: its bytes, looked up one code at a time."""
    book, multiplier = spec.codebook, _widest_multiplier(spec)
    shared = book.levels.size <= _table_room(spec)
    title = f"byte table in {'shared' if shared else 'global'} memory"
    table = hex_words((book.levels.astype(int) * multiplier).astype(np.int8))
    strategy = Strategy("byte_table", title, multiplier, {}, table=table, table_is_shared=shared)
    _with_entries(spec, tile, book.width, strategy)
    if book.variant_fields:
        weights = 8 if _variant_is_per_unit(spec) else book.width
        strategy.operands["table_variant"] = _numbers(tile, book.variant_fields, weights)
        stride = book.levels[0].size * strategy.copies
        strategy.constants |= {"variant_entries": weights // book.width, "variant_stride": stride}
    return strategy


def _with_entries(spec: Spec, tile: TileBuilder, entry_bytes: int, strategy: Strategy) -> Strategy:
    """Claims the codes that index the table. From a code in a byte of its own, one instruction makes an address."""
    book, bits = spec.codebook, total_bits(spec.codebook.code_fields)
    copies = min(32, _table_room(spec) // (4 * len(strategy.table)))
    if entry_bytes == 4 and copies >= 16 and len(strategy.table) > 32:  # fewer copies prevent few conflicts
        strategy.copies = copies
    strategy.constants["stride"] = entry_bytes * strategy.copies
    if bits <= 8 and (book.width < 8 or bits % 2 == 0):  # the codes fill whole words
        strategy.operands["codes"] = tile.vectors(_code_vectors(spec, 4), low=0)
    else:
        strategy.operands["entry"] = _numbers(tile, book.code_fields, book.width)
    return strategy


def _with_palette(spec: Spec, tile: TileBuilder, palette: Array, strategy: Strategy) -> Strategy:
    """`palette` is [variant, entry]. With four entries or fewer, their negatives follow, and a sign picks those."""
    strategy.multiplier = _widest_multiplier(spec)
    entries = np.zeros((len(palette), 8 if palette.shape[1] <= 8 else 16), int)
    entries[:, : palette.shape[1]] = palette.astype(int) * strategy.multiplier
    if signs_in_palette := bool(spec.signs) and palette.shape[1] <= 4:
        entries[:, 4:] = -entries[:, :4]
    steps = np.unique(np.diff(entries % 256, axis=0))
    if entries.shape[1] == 16 and len(steps) == 1 and (np.diff(entries, axis=0) == steps[0]).all():
        # The variant adds a constant that carries out of no byte: two additions cost less than a new palette.
        entries, strategy.constants["variant_step"] = entries[:1], f"{int(steps[0]) * 0x01010101 % (1 << 32):#010x}"
    words = entries.astype(np.int8).view("<u4")
    strategy.constants |= {
        "palette": list(zip(hex_words(words[0]), hex_words(words[-1]), strict=True)),
        "signs_in_palette": signs_in_palette,
    }
    if spec.codebook.variant_fields:
        strategy.operands["variant"] = _numbers(tile, spec.codebook.variant_fields, 8)
    return strategy


def _table_room(spec: Spec) -> int:
    """The bytes of shared memory that leave room for the tiles on every GPU."""
    return 32 << 10 if spec.gpu_bits <= 9 else 16 << 10


def _variant_is_per_unit(spec: Spec) -> bool:
    return all((field.per or 8) % 8 == 0 for field in spec.codebook.variant_fields)


def _variant_picks_palette(spec: Spec) -> bool:
    return len(spec.codebook.levels) <= 2 and _variant_is_per_unit(spec)


def _widest_multiplier(spec: Spec) -> int:
    """Levels that fill their bytes lose least on the way to f16."""
    peak = int(np.abs(spec.codebook.levels.astype(int)).max())
    return 1 << max(0, 7 - peak.bit_length())


def _in_each_byte(byte: int) -> str:
    return f"{byte * 0x01010101:#010x}"


def _numbers(tile: TileBuilder, fields: Sequence[Field], width: int) -> list[str]:
    """The joined fields, once for every `width` weights of each unit."""
    starts = product(UNITS, range(0, 8, width))
    return [tile.number(bits_of(fields, half, unit_columns(group, weight))) for (group, half), weight in starts]


def _code_vectors(spec: Spec, length: int) -> list[list[list[Bit]]]:
    """The lane's codes in the order of their units, `length` to a word."""
    book = spec.codebook
    starts = product(UNITS, range(0, 8, book.width))
    codes = [bits_of(book.code_fields, half, unit_columns(group, weight)) for (group, half), weight in starts]
    return [codes[first : first + length] for first in range(0, len(codes), length)]


def _sign(signs: Signs, group: int, half: int, weight: int) -> Bit:
    """A stored sign, or the XOR of all of them: parity is restored once, by the repack."""
    terms = []
    for column in unit_columns(group, weight):
        first = first_column(signs.field, column)
        bits = [column - first] if column - first < signs.field.bits else range(signs.field.bits)
        terms.append(tuple(FieldBit(signs.field.name, first, bit) for bit in bits))
    return Bit(half, tuple(terms))
