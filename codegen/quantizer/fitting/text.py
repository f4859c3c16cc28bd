"""Writes learnt tables into a spec's text, which then needs no table file. All its comments stay."""

import re
import textwrap
from collections.abc import Iterable, Mapping
from itertools import count, takewhile

import numpy as np

from qgen.codegen.errors import Error
from qgen.codegen.language import limits
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.spec import Spec
from qgen.codegen.language.syntax import Statement, parse
from qgen.codegen.language.tables import arrays
from qgen.codegen.quantizer.fitting.tables import Learnable, tables_read_by

_CODE = re.compile(r'(?:"[^"]*"|[^#])*')  # a line up to its comment
_NUMBERS_A_LINE = {"i": 16, "f": 8}
_LONGEST = {"i": np.int64(-127), "f": np.float32(-1.2345e-5)}  # of the numbers that are learnt, as a rule


def fitted_text(spec: Spec, values: Mapping[str, Array], name: str, note: str) -> str:
    """The spec with these tables, this name, and no `id`. The note ends its opening comment."""
    lines, statements = spec.source.text.rstrip().split("\n"), parse(spec.source.text)
    tables = {str(line.parts[0]): line for line in statements if line.kind.endswith("_table")}
    listed = {
        table: values.get(table, own)
        for table, own in arrays(spec.tables).items()
        if table in values or tables[table].kind == "file_table" or tables_read_by(tables[table]) & set(values)
    }
    unused = _needed(statements, ()) - _needed(statements, listed)
    taken, ends = {*spec.fields, *tables} - unused, [line.at.line - 1 for line in statements[1:]] + [len(lines)]
    written = _with_note(lines[: statements[0].at.line - 1], note)
    for statement, end in zip(statements, ends, strict=True):
        own, table = lines[statement.at.line - 1 : end], next((t for t in tables if tables[t] is statement), None)
        if statement.kind == "format":
            own = _replaced(own, [f"format {name}"])
        elif statement.kind == "id" or table in unused:
            own = _replaced(own, [])
        elif table in listed:
            own = _replaced(own, _statements(table, listed[table], taken))
        written += own
    return "\n".join([*written, ""])


def check_room(tables: Learnable, name: str, note: str) -> None:
    """Refuses, before they are learnt, tables that may not fit in a spec."""
    longest = {table: np.full(own.shape, _LONGEST[own.dtype.kind]) for table, own in tables.given.items()}
    count, text = sum(own.size for own in longest.values()), ""
    if count < limits.SPEC_CHARACTERS:
        text = fitted_text(tables.spec, longest, name, note)
    if not 0 < len(text) <= limits.SPEC_CHARACTERS:
        cause = f"written out, the tables of {tables.spec.name} could pass a spec's {limits.SPEC_CHARACTERS} characters"
        advice = "there is room for about 20,000 integers or 9,000 floats, so take fewer entries, or narrower ones"
        raise Error(f"{cause}: {count} values are to be fitted; {advice}")
    if (needed := sum(line.kind.endswith("_table") for line in parse(text))) > limits.TABLES:
        cause = f"written out, each grid of {tables.spec.name} takes two tables, which makes {needed}"
        raise Error(f"{cause}, and a spec has at most {limits.TABLES}; join some tables, or compute them")


def _with_note(lines: list[str], note: str) -> list[str]:
    """Takes the lines before the first statement. The opening comment ends at the first blank one after it."""
    blank = len(list(takewhile(lambda line: not line.strip(), lines)))
    end = blank + len(list(takewhile(str.strip, lines[blank:])))
    return [*lines[:end], *textwrap.wrap(note, 120, initial_indent="# ", subsequent_indent="# "), *lines[end:]]


def _needed(statements: list[Statement], listed: Iterable[str]) -> set[str]:
    """The tables that the format reads, directly or through others. Those that are `listed` read none."""
    needed: set[str] = set()
    for line in sorted(reversed(statements), key=lambda line: line.kind.endswith("_table")):
        if not line.kind.endswith("_table") or line.parts[0] in needed.difference(listed):
            needed |= tables_read_by(line)
    return needed


def _replaced(old: list[str], new: list[str]) -> list[str]:
    """Takes a statement's lines and those up to the next. The comments within the statement move to before it."""
    codes = [match[0] for line in old if (match := _CODE.match(line))]
    length = max(place for place, code in enumerate(codes) if code.strip()) + 1
    comments = [line[len(code) :] for line, code in zip(old[:length], codes, strict=False) if line != code]
    if length == 1 and comments and new:
        return [f"{new[0]}  {comments[0]}", *new[1:], *old[1:]]
    return [*comments, *new, *old[length:]]


def _statements(name: str, values: Array, taken: set[str]) -> list[str]:
    """A list has one number an entry, so a grid is computed from a list of its own, whose name joins those `taken`."""
    entries, width = values.shape
    if width > 1:
        stem = name[: limits.NAME_CHARACTERS - len("_values99")]
        flat = next(free for number in count() if (free := f"{stem}_values{number or ''}") not in taken)
        taken.add(flat)
        grid = f"table {name}[n < {entries}, j < {width}] = {flat}[{width}*n + j]"
        return [*_statements(flat, values.reshape(-1, 1), taken), grid]
    numbers, step = values.ravel().astype(str).tolist(), _NUMBERS_A_LINE[values.dtype.kind]
    rows = [", ".join(numbers[first : first + step]) for first in range(0, entries, step)]
    if len(rows) == 1:
        return [f"table {name} = [{rows[0]}]"]
    return [f"table {name} = [", *(f"  {row}," for row in rows[:-1]), f"  {rows[-1]}", "]"]
