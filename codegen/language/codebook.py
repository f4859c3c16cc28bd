"""The meaning of `level`, enumerated over every value of its fields."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qgen.codegen.language import limits
from qgen.codegen.language.expressions import Array, Expr, Mistake, evaluate
from qgen.codegen.language.fields import Field, every_value, split_joined, total_bits
from qgen.codegen.language.tables import WIDTHS, Table, arrays


@dataclass(frozen=True, eq=False)
class Codebook:
    """The levels of every code in every variant.

    A code joins the raw bits of the fields of `level` that have the smallest `per`. A variant joins those of the rest.
    """

    code_fields: tuple[Field, ...]
    variant_fields: tuple[Field, ...]
    levels: Array  # int8 or float32 [variant, code, width], before signs

    @property
    def is_float(self) -> bool:
        """Whether the levels are floats. Some of those may be infinite or NaN."""
        return bool(self.levels.dtype == np.float32)

    @cached_property
    def width(self) -> int:
        """How many neighbouring weights one code decides."""
        return int(self.levels.shape[2])

    @property
    def storable_codes(self) -> Array:
        """The codes that can occur: all of them, unless a field is a trit."""
        codes = np.arange(self.levels.shape[1])
        raws = split_joined(self.code_fields, codes)
        return codes[np.all([raws[field.name] < field.choices for field in self.code_fields], axis=0)]


def enumerate_levels(level: Expr, fields: Mapping[str, Field], tables: Mapping[str, Table], signed: bool) -> Codebook:
    """Evaluates `level` for all values of its fields. `signed` says that the spec's `signs` may negate each level."""
    used = [field for field in fields.values() if field.name in level.names()]
    width = min((field.per for field in used if field.per), default=0)
    if width not in WIDTHS:
        hint = "declare its code as in `field code u4 per 1`"
        raise Mistake(level.at, f"the finest field of `level` must be per 1, 2, 4 or 8 weights; {hint}")
    if total_bits(used) > (most := min(limits.ENUMERATED_BITS, (limits.VALUES // width).bit_length() - 1)):
        cause = f"the fields of `level` have {total_bits(used)} bits; the limit is {most}"
        raise Mistake(level.at, f"{cause}, so give them fewer, or move a shared field to `scale` or `offset`")
    for field in used:
        if field.per and field.per % width:
            cause = f"{field.name} changes within a code: per {field.per} is no multiple of {width}"
            raise Mistake(field.at, f"{cause}; write `per {math.lcm(field.per, width)}`")
    for node in level.walk():
        if node.op == "lookup" and (wide := tables[node.name].values.shape[1]) not in (1, width):
            cause = f"table {node.name} has {wide} values an entry, but a code covers {width} weights"
            hint = f"declare the code `per {wide}`, or give each entry {width}; in a file, a comma parts two values"
            raise Mistake(node.at, f"{cause}; {hint}")

    codes = tuple(field for field in used if field.per == width)
    variants = tuple(field for field in used if field.per != width)
    values = {name: value[:, None] for name, value in every_value(codes + variants).items()}
    levels = evaluate(level, values, arrays(tables), np.arange(width))
    is_float, lowest = levels.dtype == np.float32, -127 if signed else -128
    if not np.isfinite(levels).any():
        raise Mistake(level.at, "every level is infinite or NaN; look for a division by zero")
    if not is_float and (levels.min() < lowest or levels.max() > 127):
        cause = f"levels run from {levels.min()} to {levels.max()}, outside int8 ({lowest} to 127)"
        raise Mistake(level.at, f"{cause}; move a factor to `scale`, or write `1.0 * (...)` for float levels")
    levels = np.broadcast_to(levels, (len(levels), width)).astype(np.float32 if is_float else np.int8)
    return Codebook(codes, variants, levels.reshape(1 << total_bits(variants), -1, width))
