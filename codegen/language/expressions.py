"""Expressions and their interpreter. Integers have 64 bits and wrap; floats are float32."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_RANKED = (
    {"or": "|"},
    {"xor": "^"},
    {"and": "&"},
    {"left": "<<", "right": ">>"},
    {"add": "+", "sub": "-"},
    {"mul": "*", "div": "/", "floordiv": "//", "mod": "%"},
    {"neg": "-"},
    {"pow": "**"},
)
_PRECEDENCE = {op: rank for rank, symbols in enumerate(_RANKED) for op in symbols}
SYMBOLS = {op: symbol for symbols in _RANKED for op, symbol in symbols.items() if op != "neg"}
FUNCTIONS = ("abs", "bytesum", "pow2")


class Position(NamedTuple):
    line: int
    column: int


class Mistake(Exception):
    """A fault at one place in a spec. The reader turns it into an `Error` that names the file."""

    def __init__(self, at: Position, cause: str) -> None:
        super().__init__(cause)
        self.at = at


@dataclass(frozen=True)
class Expr:
    """`op` is "number", "name", "lookup" (in the table `name`), "neg", a key of SYMBOLS or one of FUNCTIONS.

    A look-up's `number` is added to the column that it reads.
    """

    op: str
    args: tuple["Expr", ...] = ()
    name: str = ""
    number: int | float = 0
    at: Position = field(default=Position(1, 1), compare=False)

    def walk(self) -> Iterator["Expr"]:
        yield self
        for arg in self.args:
            yield from arg.walk()

    def names(self) -> set[str]:
        """The fields or variables that it reads."""
        return set(self._names)

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(node.name for node in self.walk() if node.op == "name")

    def __str__(self) -> str:
        if self.op in ("number", "name"):
            return self.name or (f"{self.number:#x}" if self._is_bit_pattern() else str(self.number))
        if self.op == "lookup":
            return f"{self.name}[{self.args[0]}]"
        if self.op in FUNCTIONS:
            return f"{self.op}({self.args[0]})"
        rank = _PRECEDENCE[self.op]
        if self.op == "neg":
            return f"-{self.args[0]._within(rank)}"
        left, right = self.args
        return f"{left._within(rank + (self.op == 'pow'))} {SYMBOLS[self.op]} {right._within(rank + 1)}"

    def _within(self, rank: int) -> str:
        """Its text as an operand, in brackets if its own precedence is lower than `rank`."""
        return f"({self})" if _PRECEDENCE.get(self.op, rank) < rank else str(self)

    def _is_bit_pattern(self) -> bool:
        return isinstance(self.number, int) and self.number >= 1 << 20


def is_float(expr: Expr, float_names: frozenset[str]) -> bool:
    """Whether the value is a float. Refuses floats where only integers make sense.

    Among `float_names`, that of a table ends in "[]".
    """
    floats = [is_float(arg, float_names) for arg in expr.args]
    if any(floats) and expr.op not in ("add", "sub", "mul", "div", "neg", "abs"):
        what = "a table's index" if expr.op == "lookup" else f"`{SYMBOLS.get(expr.op, expr.op)}`"
        cause = f"{what} takes integers, but `{expr.args[floats.index(True)]}` is a float"
        hint = "use integer fields and tables, and divide with `//`"
        raise Mistake(expr.at, f"{cause}; {'write a product, or pow2(n)' if expr.op == 'pow' else hint}")
    if expr.op in ("name", "lookup"):
        return expr.name + "[]" * (expr.op == "lookup") in float_names
    return any(floats) or expr.op in ("div", "pow2") or isinstance(expr.number, float)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "and": np.bitwise_and,
    "left": np.left_shift,
    "right": np.right_shift,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "pow": np.power,
    "neg": np.negative,
    "abs": np.abs,
    "bytesum": lambda n: sum(n >> shift & 255 for shift in (0, 8, 16, 24)),
    "pow2": lambda n: np.ldexp(np.float32(1), n.clip(-200, 200).astype(np.int32)),
}


@np.errstate(all="ignore")
def evaluate(
    expr: Expr, values: Mapping[str, Array], tables: Mapping[str, Array], column: Array | int = 0, xp: Any = np
) -> Array:
    """The expression's value, broadcast over `values`, which are int64 or float32 arrays of the module `xp`.

    `column` picks within a table's entries.
    """
    return _value(expr, values, tables, column, xp.asarray)


def _value(
    expr: Expr,
    values: Mapping[str, Array],
    tables: Mapping[str, Array],
    column: Array | int,
    as_array: Callable[..., Array],
) -> Array:
    if expr.op == "number":
        return as_array(expr.number, np.float32 if isinstance(expr.number, float) else np.int64)
    if expr.op == "name":
        return values[expr.name]
    args = [_value(arg, values, tables, column, as_array) for arg in expr.args]
    if expr.op == "lookup":
        return as_array(_look_up(expr, as_array(tables[expr.name]), args[0], column + int(expr.number)))
    if expr.op in ("floordiv", "mod") and not args[1].all():
        raise Mistake(expr.args[1].at, f"division by zero: `{expr.args[1]}` can be 0; add 1 to it, or divide with `/`")
    if expr.op == "pow" and (args[1] < 0).any():
        raise Mistake(expr.args[1].at, f"the exponent `{expr.args[1]}` can be negative; use pow2 or a division")
    if expr.op in ("left", "right") and ((args[1] < 0) | (args[1] > 63)).any():
        reach = f"`{expr.args[1]}` runs from {args[1].min()} to {args[1].max()}"
        raise Mistake(expr.args[1].at, f"a shift is by 0 to 63 bits, but {reach}; `& 63` would keep it there")
    if expr.op == "div" or np.float32 in [arg.dtype.type for arg in args]:
        args = [arg.astype(np.float32, copy=False) for arg in args]
    return as_array(_OPERATIONS[expr.op](*args))


def _look_up(expr: Expr, table: Array, index: Array, column: Array | int) -> Array:
    outside = index[(index < 0) | (index >= len(table))]
    if outside.size:
        worst = outside.max() if outside.max() > 0 else outside.min()
        cause = f"the index `{expr.args[0]}` reaches {worst}, but table {expr.name} has {len(table)} entries"
        hint = f"keep it from 0 to {len(table) - 1}, as with `% {len(table)}`"
        raise Mistake(expr.at, f"{cause}; {hint}{f', or give the table {worst + 1}' if worst > 0 else ''}")
    found: Array = table[index, column if table.shape[1] > 1 else 0]
    return found
