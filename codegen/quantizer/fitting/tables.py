"""Which of a spec's tables can be learnt, and which values they may take."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from qgen.codegen.errors import Error
from qgen.codegen.language.codebook import enumerate_levels
from qgen.codegen.language.expressions import Array, Expr, evaluate
from qgen.codegen.language.fields import every_value
from qgen.codegen.language.spec import Spec
from qgen.codegen.language.syntax import Statement, parse
from qgen.codegen.language.tables import Table, arrays
from qgen.codegen.quantizer.planning.algebra import factored, factors
from qgen.codegen.quantizer.planning.formulas import ARITHMETIC, FLOAT_TYPES

Values = dict[str, Array]  # of the tables that are learnt, by name

DIGITS = 5  # significant ones, of a learnt float
_LARGEST_LEVEL = 127


def lookups(*exprs: Expr | None) -> list[Expr]:
    """The distinct look-ups."""
    return list(dict.fromkeys(node for expr in exprs if expr for node in expr.walk() if node.op == "lookup"))


def tables_read_by(statement: Statement) -> set[str]:
    inner = (tables_read_by(part) for part in statement.parts if isinstance(part, Statement))
    return {node.name for node in lookups(*(part for part in statement.parts if isinstance(part, Expr)))}.union(*inner)


def with_tables(spec: Spec, values: Mapping[str, Array]) -> Spec:
    tables = {**spec.tables, **{name: Table(own) for name, own in values.items()}}
    return replace(spec, tables=tables, codebook=enumerate_levels(spec.level, spec.fields, tables, bool(spec.signs)))


class Learnable:
    """The tables whose values reach the weights by arithmetic alone, so that a small change has a small effect."""

    def __init__(self, spec: Spec) -> None:
        exprs = [expr for expr in (spec.level, spec.scale, spec.offset) if expr]
        read = dict.fromkeys(node.name for node in lookups(*exprs))
        fixed = {node.name for expr in exprs for node in _beyond_arithmetic(expr)}
        fixed = fixed.union(*(tables_read_by(line) for line in parse(spec.source.text) if line.kind == "place"))
        self.spec, self.given = spec, {name: spec.tables[name].values for name in read if name not in fixed}
        if not self.given:
            raise Error(_nothing_to_learn(spec, list(read)))
        book = spec.codebook
        self._codes = {name: own[:, None] for name, own in every_value(book.code_fields + book.variant_fields).items()}
        self._in_level = [node for node in lookups(spec.level) if node.name in self.given]
        self._levels = self._levels_of(self.given)
        self._reach = self._free_reach()

    def allowed(self, wished: Values, otherwise: Values) -> Values:
        """The wished values, but the others in those entries that would spoil a level."""
        values = {name: np.where(np.isfinite(own), own, otherwise[name]) for name, own in wished.items()}
        if self._reach and (largest := np.abs(self._levels_of(values)).max()) > 0:
            gain = np.float32(self._reach / largest * (1 - 1e-6))
            values, otherwise = (self._resized(own, gain) for own in (values, otherwise))
        return self._mended(values, otherwise)

    def final(self, values: Values) -> Values:
        """Rounds to whole numbers where the spec's tables have those, and to a few digits elsewhere."""
        nearest, lower = dict(values), dict(values)
        for name, given in self.given.items():
            if given.dtype == np.float32:
                nearest[name] = lower[name] = np.char.mod(f"%.{DIGITS}g", values[name]).astype(np.float32)
            else:
                nearest[name], lower[name] = (how(values[name]).astype(np.int64) for how in (np.rint, np.trunc))
        return self._mended(nearest, self._mended(lower, self.given))

    def _levels_of(self, values: Values) -> Array:
        width = self.spec.codebook.width
        levels = evaluate(self.spec.level, self._codes, arrays(self.spec.tables) | values, np.arange(width))
        return np.broadcast_to(levels, (len(levels), width))

    def _resized(self, values: Values, gain: np.float32) -> Values:
        return values | {node.name: gain * values[node.name].astype(np.float32) for node in self._in_level}

    def _free_reach(self) -> float:
        """What the largest level is kept at, if a float of the scale makes up for the tables' size. Otherwise 0."""
        spec, levels = self.spec, self._levels
        floats = {part.name for part in factors(factored(spec.scale)) if part.op == "name"}
        floats = {name for name in floats if spec.fields[name].type in FLOAT_TYPES}
        is_free = floats - (spec.offset.names() if spec.offset else set()) and np.isfinite(levels).all()
        if not is_free or not np.array_equal(self._levels_of(self._resized(self.given, np.float32(2))), 2 * levels):
            return 0
        return float(np.abs(levels).max()) if spec.codebook.is_float else _LARGEST_LEVEL

    def _spoilt(self, values: Values) -> Array:
        """Integer levels stay within an int8. Under `signs` no level changes its side, which would be slow."""
        levels = self._levels_of(values)
        spoilt = np.zeros(levels.shape, bool)
        if not self.spec.codebook.is_float:
            spoilt |= (levels > _LARGEST_LEVEL) | (levels < -_LARGEST_LEVEL - (not self.spec.signs))
        if self.spec.signs:
            spoilt |= np.where(self._levels < 0, levels > 0, levels < 0)
        return spoilt

    def _mended(self, values: Values, otherwise: Values) -> Values:
        """Ends once no level is spoilt, or all that such a level reads has the other value."""
        values, tables = {name: own.copy() for name, own in values.items()}, arrays(self.spec.tables)
        for _ in range(len(self._in_level) + 1):
            cells, columns = np.nonzero(spoilt := self._spoilt(values))
            if not len(cells):
                return values
            for node in self._in_level:
                entries = evaluate(node.args[0], self._codes, tables, np.arange(spoilt.shape[1]))
                at = np.broadcast_to(entries, spoilt.shape)[cells, columns], columns % values[node.name].shape[1]
                values[node.name][at] = otherwise[node.name][at]
        return otherwise


def _beyond_arithmetic(expr: Expr) -> Iterator[Expr]:
    """The look-ups within an index or a divisor, or under an operation on whole numbers."""
    for place, arg in enumerate(expr.args):
        is_smooth = expr.op in ARITHMETIC and (expr.op, place) != ("div", 1)
        yield from _beyond_arithmetic(arg) if is_smooth else lookups(arg)


def _nothing_to_learn(spec: Spec, read: list[str]) -> str:
    book = spec.codebook
    found = "its expressions look into none"
    if read:
        found = (
            f"the values of {' and '.join(read)} go into an index, a divisor, the layout or an operation on integers"
        )
    code, *others = book.code_fields
    advice = "look the levels up in a table last, and then only add, subtract, multiply or take `abs`"
    if not others and not read and code.type[0] in "ui" and book.width == 1 and not book.variant_fields:
        first = f"table steps[n < {code.choices}, j < 1] = n - {code.choices // 2}"
        index = f"{code.name} + {code.choices // 2}" if code.is_signed else code.name
        advice = f"write `{first}` and `level steps[{index}]`" if code.bits <= 8 and not spec.signs else advice
    return f"{spec.name} has no table that can be fitted, since {found}; {advice}"
