"""Tables of integers or of floats: listed in the spec, read from a file or computed."""

import io
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from qgen.codegen.language import limits
from qgen.codegen.language.expressions import Array, Expr, Mistake, evaluate, is_float
from qgen.codegen.language.syntax import Statement, closest, position

WIDTHS = (1, 2, 4, 8)
_FLOAT_MARK = re.compile("[.eE]")
_ENTRIES = "in a file, write one entry a line, and a fraction with a point, since a comma parts two values"

EntriesReader = Callable[[str], Array]  # from the name of a file


@dataclass(frozen=True)
class Formula:
    """How a computed table was made, so that a kernel can do the same in place of a look-up."""

    entry: str
    column: str
    expr: Expr


@dataclass(frozen=True, eq=False)
class Table:
    values: Array  # int64 or float32 [entries, width]
    formula: Formula | None = None


def float_tables(tables: Mapping[str, Table]) -> frozenset[str]:
    """Their names, as `is_float` takes them."""
    return frozenset(f"{name}[]" for name, table in tables.items() if table.values.dtype == np.float32)


def arrays(tables: Mapping[str, Table]) -> dict[str, Array]:
    return {name: table.values for name, table in tables.items()}


def read_table(statement: Statement, earlier: Mapping[str, Table], read_file: EntriesReader) -> Table:
    """One float among its values makes all of them floats."""
    table = _read_table(statement, earlier, read_file)
    if not (is_finite := np.isfinite(table.values).all(axis=1)).all():
        entry = is_finite.argmin()
        cause = f"a table holds finite numbers, but entry {entry} is {' '.join(map(str, table.values[entry]))}"
        raise Mistake(statement.at, f"{cause}; keep it within float32's 3.4e38, and divide by no zero")
    return table


def _read_table(statement: Statement, earlier: Mapping[str, Table], read_file: EntriesReader) -> Table:
    name, *parts = statement.parts
    if statement.kind == "list_table":
        return Table(_as_array([_evaluate(item, {}, earlier).item() for item in parts]).reshape(-1, 1))
    if statement.kind == "file_table":
        try:
            table = Table(read_file(parts[0][1:-1]))
        except (OSError, ValueError) as error:
            cause = f"{error.strerror}; the path starts at the spec's folder" if isinstance(error, OSError) else error
            raise Mistake(position(parts[0]), f"cannot read {parts[0]}: {cause}") from None
        _check_shape(statement, earlier, *table.values.shape)
        return table
    entry, entries, column, width, expr = parts
    if entry == column:
        raise Mistake(position(column), f"both indices of table {name} are called {entry}; rename one")
    _check_shape(statement, earlier, int(entries), int(width))
    indices = {str(entry): np.arange(int(entries))[:, None], str(column): np.arange(int(width))[None, :]}
    values = np.broadcast_to(_evaluate(expr, indices, earlier), (int(entries), int(width)))
    return Table(values, Formula(str(entry), str(column), expr))


def check_names(expr: Expr, names: Mapping[str, object], tables: Mapping[str, Table], *, grids: bool = False) -> None:
    """Every name must be known, and only `level` may look into a table that is wider than one."""
    for node in expr.walk():
        if node.op == "name" and node.name not in names:
            if node.name in tables:
                raise Mistake(node.at, f"unknown name {node.name}; a table needs an index, as in {node.name}[...]")
            raise Mistake(node.at, unknown("name", node.name, names))
        if node.op == "lookup" and node.name not in tables:
            if node.name in names:
                raise Mistake(node.at, f"unknown table {node.name}; that is a number, so write it without an index")
            raise Mistake(node.at, unknown("table", node.name, tables))
        if node.op == "lookup" and not grids and tables[node.name].values.shape[1] > 1:
            cause = f"table {node.name} has several values an entry, so only `level` can use it"
            raise Mistake(node.at, f"{cause}; here, use a table of one value an entry")
    if _operations(expr, tables, {}) > limits.OPERATIONS:
        cause = f"with its tables' formulas, the expression has more than {limits.OPERATIONS} operations"
        raise Mistake(expr.at, f"{cause}; list a table's values, or put them in a file, in place of its formula")


def unknown(what: str, name: str, known: Collection[str]) -> str:
    """The refusal of a name, with those that would do."""
    if meant := closest(name, known):
        return f"unknown {what} {name}; did you mean {meant}?"
    if known:
        return f"unknown {what} {name}; here you can use {', '.join(known)}"
    return f"unknown {what} {name}; {'declare it on an earlier line' if what == 'table' else 'write a number'}"


def _operations(expr: Expr, tables: Mapping[str, Table], sizes: Mapping[str, int]) -> int:
    """Counts an expression's operations once its tables' formulas are written in. A name counts as its `sizes` says."""
    args = [_operations(arg, tables, sizes) for arg in expr.args]
    if expr.op == "lookup" and (formula := tables[expr.name].formula):
        return args[0] + _operations(formula.expr, tables, {formula.entry: args[0]})
    return sum(args) + (sizes.get(expr.name, 1) if expr.op == "name" else 1)


def evaluate_integers(expr: Expr, variables: Mapping[str, Array], tables: Mapping[str, Table]) -> Array:
    if (values := _evaluate(expr, variables, tables)).dtype == np.float32:
        raise Mistake(expr.at, f"`{expr}` is a float, but a whole number is needed here; `//` divides integers")
    return values


def _evaluate(expr: Expr, variables: Mapping[str, Array], tables: Mapping[str, Table]) -> Array:
    check_names(expr, variables, tables)
    is_float(expr, float_tables(tables))  # refuses a float among the operands of `&` and the like
    return evaluate(expr, variables, arrays(tables))


@np.errstate(over="ignore")
def _as_array(numbers: list[int | float]) -> Array:
    return np.array(numbers, np.float32 if float in map(type, numbers) else np.int64)


def _check_shape(statement: Statement, earlier: Mapping[str, Table], entries: int, width: int) -> None:
    if not entries or entries * width + sum(table.values.size for table in earlier.values()) > limits.VALUES:
        cause = f"a table needs an entry, and all tables hold at most {limits.VALUES} values, not {entries} x {width}"
        raise Mistake(statement.at, f"{cause}; {'combine smaller tables, as in a[i] + b[j]' if entries else 'add one'}")
    if width not in WIDTHS:
        raise Mistake(statement.at, f"a table has 1, 2, 4 or 8 values an entry, not {width}; {_ENTRIES}")


def parse_entries(text: str) -> Array:
    """The text of a table's file, as [entries, width]."""
    values: list[int | float] = []
    width = 0
    for number, line in enumerate(io.StringIO(text), 1):
        if not (words := line.partition("#")[0].replace(",", " ").split(maxsplit=max(WIDTHS))):
            continue
        if len(words) > max(WIDTHS) or len(values) > limits.VALUES:
            cause = f"line {number} passes the limit of {max(WIDTHS)} values an entry, or of {limits.VALUES} in all"
            raise ValueError(f"{cause}; {_ENTRIES}")
        try:
            values += [float(word) if _FLOAT_MARK.search(word) else int(np.int64(word)) for word in words]
        except (ValueError, OverflowError):
            cause = f"line {number} is not a list of numbers such as -3 or 0.25"
            raise ValueError(f"{cause}; part them by spaces or commas, and start a comment with #") from None
        if len(words) != (width := width or len(words)):
            raise ValueError(f"line {number} has {len(words)} values, but the first entry has {width}; {_ENTRIES}")
    if not values:
        raise ValueError("it has no entries; write one on each line")
    return _as_array(values).reshape(-1, width)
