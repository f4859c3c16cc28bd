"""Fields: the numbers that a format stores, and what their raw bits are worth."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qgen.codegen.language.expressions import Array, Position

FLOAT_BITS = {"f16": 16, "f32": 32, "bf16": 16, "e4m3": 8, "e5m2": 8, "ue4m3": 8}
NAMED_TYPE_BITS = FLOAT_BITS | {"trit": 2}


@dataclass(frozen=True)
class Field:
    name: str
    type: str
    per: int | None  # how many weights share one value; None is a whole row
    at: Position

    @cached_property
    def bits(self) -> int:
        """The width of the raw value. A trit takes two bits once unpacked."""
        return NAMED_TYPE_BITS.get(self.type) or int(self.type[1:])

    @property
    def is_float(self) -> bool:
        return self.type in FLOAT_BITS

    @property
    def is_signed(self) -> bool:
        return self.type.startswith("i")

    @property
    def choices(self) -> int:
        """How many raw values can be stored."""
        return 3 if self.type == "trit" else 1 << self.bits

    def values_in(self, columns: int) -> int:
        """How many values it has in a row, or in a block, of so many columns."""
        return columns // self.per if self.per else 1

    def value(self, raw: Array) -> Array:
        """What the raw bits mean, as int64 or float32."""
        if self.type == "f16":
            return _from_f16(raw)
        if self.type == "e5m2":  # the top half of an f16
            return _from_f16(raw << np.uint16(8))
        if self.type == "f32":
            return raw.astype(np.uint32).view(np.float32)
        if self.type == "bf16":  # the top half of an f32
            return (raw.astype(np.uint32) << np.uint32(16)).view(np.float32)
        whole = raw.astype(np.int64)
        if self.type == "e4m3":  # shifted into an f16, it is 256 times too small
            return _from_f16((whole & 0x80) << 8 | np.where(whole & 0x7F == 0x7F, 0xFC, whole & 0x7F) << 7) * 256
        if self.type == "ue4m3":  # as llama.cpp reads it: the top bit is ignored, and 0x7f, the NaN, is zero
            exponent, mantissa = whole >> 3 & 15, whole & 7
            magnitude = np.where(exponent, (8 + mantissa) << exponent, 2 * mantissa) / 1024
            return np.where(whole == 0x7F, 0, magnitude).astype(np.float32)
        return whole - (whole >> (self.bits - 1) << self.bits) if self.is_signed else whole


def _from_f16(bits: Array) -> Array:
    return bits.astype(np.uint16, copy=False).view(np.float16).astype(np.float32)


def total_bits(fields: Iterable[Field]) -> int:
    return sum(field.bits for field in fields)


def split_joined(fields: Iterable[Field], joined: Array) -> dict[str, Array]:
    """Raw values of fields whose bits were joined into one number, the first field lowest."""
    raws = {}
    for field in fields:
        raws[field.name] = joined & ((1 << field.bits) - 1)
        joined = joined >> field.bits
    return raws


def every_value(fields: Iterable[Field]) -> dict[str, Array]:
    """Each field's values over all combinations, in the order of `split_joined`. A trit's unused 3 counts as 2."""
    fields = list(fields)
    raws = split_joined(fields, np.arange(1 << total_bits(fields)))
    return {field.name: field.value(np.minimum(raws[field.name], field.choices - 1)) for field in fields}
