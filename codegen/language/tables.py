"""Tables of integers: listed in the spec, read from a file or computed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from qgen.codegen.language.expressions import Array, Expr, Mistake, evaluate, is_float
from qgen.codegen.language.syntax import Statement, position

MAX_ENTRIES = 1 << 20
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
    values: Array  # int64 [entries, width]
    formula: Formula | None = None


def arrays(tables: Mapping[str, Table]) -> dict[str, Array]:
    return {name: table.values for name, table in tables.items()}


def read_table(statement: Statement, earlier: Mapping[str, Table], read_file: FileReader) -> Table:
    name, *parts = statement.parts
    if statement.kind == "list_table":
        return Table(np.array([evaluate_integers(item, {}, earlier) for item in parts]).reshape(-1, 1))
    if statement.kind == "file_table":
        try:
            table = Table(_parse_rows(read_file(parts[0][1:-1])))
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise Mistake(position(parts[0]), f"cannot read {parts[0]}: {cause}") from None
        _check_shape(statement, *table.values.shape)
        return table
    entry, entries, column, width, expr = parts
    if entry == column:
        raise Mistake(position(column), f"both indices of table {name} are called {entry}")
    _check_shape(statement, int(entries), int(width))
    indices = {str(entry): np.arange(int(entries))[:, None], str(column): np.arange(int(width))[None, :]}
    values = np.broadcast_to(evaluate_integers(expr, indices, earlier), (int(entries), int(width)))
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


def evaluate_integers(expr: Expr, variables: Mapping[str, Array], tables: Mapping[str, Table]) -> Array:
    check_names(expr, variables, tables)
    if is_float(expr, frozenset()):
        raise Mistake(expr.at, f"`{expr}` is a float, but a whole number is needed here")
    return evaluate(expr, variables, arrays(tables))


def _check_shape(statement: Statement, entries: int, width: int) -> None:
    if not 1 <= entries <= MAX_ENTRIES:
        raise Mistake(statement.at, f"a table has 1 to {MAX_ENTRIES} entries, not {entries}")
    if width not in WIDTHS:
        raise Mistake(statement.at, f"a table has 1, 2, 4 or 8 values an entry, not {width}")


def _parse_rows(text: str) -> Array:
    rows: list[list[int]] = []
    for number, line in enumerate(text.splitlines(), 1):
        if not (words := line.partition("#")[0].replace(",", " ").split()):
            continue
        try:
            rows.append([int(np.int64(word)) for word in words])
        except (ValueError, OverflowError):
            raise ValueError(f"line {number} is not a list of whole numbers") from None
        if len(words) != len(rows[0]):
            raise ValueError(f"line {number} has {len(words)} values, but the first entry has {len(rows[0])}")
    if not rows:
        raise ValueError("it has no entries")
    return np.array(rows, np.int64)
