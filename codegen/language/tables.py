"""Tables of integers or of floats: listed in the spec, read from a file or computed."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from qgen.codegen.language import limits
from qgen.codegen.language.expressions import Array, Expr, Mistake, evaluate, is_float
from qgen.codegen.language.syntax import Statement, position

WIDTHS = (1, 2, 4, 8)

FileReader = Callable[[str], str]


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


def read_table(statement: Statement, earlier: Mapping[str, Table], read_file: FileReader) -> Table:
    """One float among its values makes all of them floats."""
    table = _read_table(statement, earlier, read_file)
    if not (is_finite := np.isfinite(table.values).all(axis=1)).all():
        entry = is_finite.argmin()
        cause = f"a table holds finite numbers, but entry {entry} is {' '.join(map(str, table.values[entry]))}"
        raise Mistake(statement.at, cause)
    return table


def _read_table(statement: Statement, earlier: Mapping[str, Table], read_file: FileReader) -> Table:
    name, *parts = statement.parts
    if statement.kind == "list_table":
        return Table(_as_array([_evaluate(item, {}, earlier).item() for item in parts]).reshape(-1, 1))
    if statement.kind == "file_table":
        try:
            table = Table(_parse_rows(read_file(parts[0][1:-1])))
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise Mistake(position(parts[0]), f"cannot read {parts[0]}: {cause}") from None
        _check_shape(statement, earlier, *table.values.shape)
        return table
    entry, entries, column, width, expr = parts
    if entry == column:
        raise Mistake(position(column), f"both indices of table {name} are called {entry}")
    _check_shape(statement, earlier, int(entries), int(width))
    indices = {str(entry): np.arange(int(entries))[:, None], str(column): np.arange(int(width))[None, :]}
    values = np.broadcast_to(_evaluate(expr, indices, earlier), (int(entries), int(width)))
    return Table(values, Formula(str(entry), str(column), expr))


def check_names(expr: Expr, names: Mapping[str, object], tables: Mapping[str, Table], *, grids: bool = False) -> None:
    """Every name must be known, and only `level` may look into a table that is wider than one."""
    for node in expr.walk():
        if node.op == "name" and node.name not in names:
            hint = f"; a table needs an index, as in {node.name}[...]" if node.name in tables else ""
            raise Mistake(node.at, f"unknown name {node.name}{hint}")
        if node.op == "lookup" and node.name not in tables:
            raise Mistake(node.at, f"unknown table {node.name}")
        if node.op == "lookup" and not grids and tables[node.name].values.shape[1] > 1:
            raise Mistake(node.at, f"table {node.name} has several values an entry, so only `level` can use it")
    if _operations(expr, tables, {}) > limits.OPERATIONS:
        cause = f"with its tables' formulas, the expression has more than {limits.OPERATIONS} operations"
        raise Mistake(expr.at, cause)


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
        raise Mistake(statement.at, cause)
    if width not in WIDTHS:
        raise Mistake(statement.at, f"a table has 1, 2, 4 or 8 values an entry, not {width}")


def _parse_rows(text: str) -> Array:
    rows: list[list[int | float]] = []
    for number, line in enumerate(io.StringIO(text), 1):
        if not (words := line.partition("#")[0].replace(",", " ").split(maxsplit=max(WIDTHS))):
            continue
        if len(words) > max(WIDTHS) or len(words) * len(rows) > limits.VALUES:
            raise ValueError(
                f"line {number} passes the limit of {max(WIDTHS)} values an entry, or of {limits.VALUES} in all"
            )
        try:
            rows.append([int(np.int64(word)) if set(word).isdisjoint(".eE") else float(word) for word in words])
        except (ValueError, OverflowError):
            raise ValueError(f"line {number} is not a list of numbers such as -3 or 0.25") from None
        if len(words) != len(rows[0]):
            raise ValueError(f"line {number} has {len(words)} values, but the first entry has {len(rows[0])}")
    if not rows:
        raise ValueError("it has no entries")
    return _as_array([number for row in rows for number in row]).reshape(len(rows), -1)
