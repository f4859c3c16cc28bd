"""The values of `scale`, `offset` and their parts, on the device that holds the weights."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from qgen.codegen.codec.values import WIDE_FLOATS
from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array, Expr
from qgen.codegen.language.fields import Field, every_value
from qgen.codegen.language.spec import Spec
from qgen.codegen.quantizer.arrays import Module

State = dict[str, Array]  # the value of each field of the scale and offset, as one float32 for each group

FLOAT_TYPES: dict[str, np.finfo[Any]] = {
    name: ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    for name, dtype in WIDE_FLOATS.items()
}
_MOST_BITS = 20  # that are enumerated; beyond that, fields keep their top bits only
ARITHMETIC: dict[str, Callable[..., Array]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
}


class Formulas:
    """Arithmetic runs on the device. Any other operation is looked up in a table of all values of its fields."""

    def __init__(self, xp: Module, spec: Spec, span: int) -> None:
        self.xp, self.spec, self.span, self.group = xp, spec, span, spec.group_size(span)
        self._tables: dict[Expr, Array] = {}

    def run(self, field: Field) -> int:
        """How many groups share one value of the field."""
        return (field.per or self.span) // self.group

    def finest_run(self, expr: Expr) -> int:
        """How many groups always share the expression's value."""
        return math.gcd(self.span // self.group, *map(self.run, self.spec.fields_of(expr)))

    def has_float(self, expr: Expr) -> bool:
        """Whether it reads a float of 16 or 32 bits. Narrower ones have so few values that they count as steps."""
        return any(field.type in FLOAT_TYPES for field in self.spec.fields_of(expr))

    def is_arithmetic_in(self, expr: Expr, name: str) -> bool:
        """Whether the expression has a value for fractions of the field too."""
        return all(node.op in ("name", *ARITHMETIC) for node in expr.walk() if name in node.names())

    def value(self, expr: Expr, state: State) -> Array:
        """One number for each group, or a single one if the expression reads no field."""
        if expr.op == "name":
            return state[expr.name]
        if expr.op in ARITHMETIC and expr.names():
            return ARITHMETIC[expr.op](*(self.value(arg, state) for arg in expr.args))
        fields = self.spec.fields_of(expr)
        if expr not in self._tables:
            self._tables[expr] = self.xp.asarray(self.spec.evaluate(expr, every_value(fields)).ravel(), np.float32)
        if not fields:
            return self._tables[expr]
        joined: Array = self.xp.zeros(1, np.int64)
        for field in reversed(fields):
            joined = joined << field.bits | self.raw(field, state[field.name])
        return self._tables[expr].take(joined)

    def raw(self, field: Field, values: Array) -> Array:
        """The bits that store a field's values."""
        if field.type in FLOAT_TYPES:
            return _float_bits(field, values).astype(np.int64)
        if field.is_float:
            rising, raws = np.unique(field.value(np.arange(field.choices)), return_index=True)
            found: Array = self.xp.asarray(raws).take(self.xp.searchsorted(self.xp.asarray(rising), values))
            return found
        return values.astype(np.int64) & (1 << field.bits) - 1

    def enumerated(self, expr: Expr) -> tuple[Array, State]:
        """The expression's finite values in rising order, and values of its fields that give each. On the host."""
        fields = _combinations(self.spec.fields_of(expr))
        values = self.spec.evaluate(expr, fields).astype(np.float32).ravel()
        finite = np.flatnonzero(np.isfinite([values, *fields.values()]).all(axis=0))
        if not finite.size:
            raise Error(f"nothing can be quantized to {self.spec.name}: `{expr}` is never finite")
        values, first = np.unique(values[finite], return_index=True)
        return values, {name: field[finite[first]].astype(np.float32) for name, field in fields.items()}

    def bounds(self, expr: Expr) -> tuple[float, float]:
        """Limits that the expression's finite values never pass."""
        fields = self.spec.fields_of(expr)
        if expr.op == "name" and fields[0].type in FLOAT_TYPES:
            largest = float(FLOAT_TYPES[fields[0].type].max)
            return -largest, largest
        repeats_its_field = len(fields) == 1 < sum(node.op == "name" for node in expr.walk())
        if expr.op not in ARITHMETIC or repeats_its_field or sum(field.bits for field in fields) <= 12:
            values = self.enumerated(expr)[0]
            return float(values[0]), float(values[-1])
        args = [self.bounds(arg) for arg in expr.args]
        if expr.op == "abs":
            return 0, max(map(abs, args[0]))
        if expr.op == "div" and args[1][0] <= 0 <= args[1][1]:
            return -float(np.finfo(np.float32).max), float(np.finfo(np.float32).max)
        corners = ARITHMETIC[expr.op](*np.meshgrid(*args)).clip(-1e39, 1e39)
        return float(corners.min()), float(corners.max())


def nearest_floats(field: Field, targets: Array) -> Array:
    """The finite values of a field of 16 or 32 bits that are nearest to the targets."""
    largest = float(FLOAT_TYPES[field.type].max)
    return field.value(_float_bits(field, targets.clip(-largest, largest)))


def _float_bits(field: Field, values: Array) -> Array:
    if field.type != "bf16":
        return values.astype(FLOAT_TYPES[field.type].dtype).view(f"u{field.bits // 8}")
    bits = values.astype(np.float32).view(np.uint32)  # CuPy has no such type
    rounded: Array = bits + (bits >> 16 & 1) + 0x7FFF >> 16
    return rounded


def _combinations(fields: Sequence[Field]) -> State:
    kept = [field.bits for field in fields]
    while sum(kept) > _MOST_BITS:
        kept[kept.index(max(kept))] -= 1
    values, rest = {}, np.arange(1 << sum(kept))
    for field, bits in zip(fields, kept, strict=True):
        raws = np.minimum(rest % (1 << bits) << (field.bits - bits), field.choices - 1)
        values[field.name], rest = field.value(raws), rest >> bits
    return values
