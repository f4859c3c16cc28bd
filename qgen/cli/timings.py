"""Tables of times: those that `qgen bench` writes, and those of other programs, its peers, that it reads."""

import csv
import io
import math
import re
from collections.abc import Iterable
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from qgen.cli.terminal import shape_text
from qgen.codegen.errors import Error
from qgen.codegen.text import read_text
from qgen.runtime.files import replacing


class Case(NamedTuple):
    format: str
    rows: int
    columns: int
    experts: int
    top_k: int  # 0 without experts
    tokens: int

    @property
    def size(self) -> str:
        return shape_text((self.rows, self.columns)) + (f", {self.top_k} of {self.experts}" if self.experts else "")

    @property
    def operations(self) -> int:
        return 2 * self.rows * self.columns * self.tokens * max(self.top_k, 1)


class Timing(NamedTuple):
    case: Case
    us: float
    floor_us: float
    bytes_read: float
    peer_us: float | None

    @property
    def speed_up(self) -> float | None:
        return self.peer_us and self.peer_us / self.us


_COLUMNS = ("peer", *Case._fields, "us")


def read_peers(path: Path) -> dict[Case, float]:
    """The best time in the file for each case."""
    best: dict[Case, float] = {}
    for line, row in _rows(path):
        if not row["format"] or not row["format"].isprintable():
            raise Error(f"{path}:{line}: format is {row['format']!r:.40}, and not the name of a format")
        case = Case(row["format"].upper(), *(_whole(path, line, name, row[name]) for name in Case._fields[1:]))
        us = _number(row["us"])
        if not 0 < us < math.inf:
            raise Error(f"{path}:{line}: us is {row['us']!r:.40}, and not a positive number such as 17.5")
        best[case] = min(us, best.get(case, us))
    if not best:
        raise Error(f"{path} holds no times")
    return best


def _rows(path: Path) -> list[tuple[int, dict[str, str]]]:
    """The file's rows with their line numbers. Of tab, comma and semicolon, the one that gives a heading cuts them."""
    text = read_text(path)
    for separator in "\t,;":
        if (rows := _rows_below_heading(path, text, separator)) is not None:
            return rows
    raise Error(f"{path} is no table of times: it needs a heading with the columns {', '.join(_COLUMNS)}")


def _rows_below_heading(path: Path, text: str, separator: str) -> list[tuple[int, dict[str, str]]] | None:
    """Each row with its line, or None without a heading. Titles, empty rows and comments are passed over."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        lines = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise Error(f"{path}:{reader.line_num}: {error}") from None
    heading, rows = list[str](), []
    for line, cells in lines:
        names = ["_".join(re.findall(r"[^\W_]+", cell.lower())) for cell in cells]
        if set(_COLUMNS[1:]) <= set(names):
            if twice := [name for name in _COLUMNS[1:] if names.count(name) > 1]:
                raise Error(f"{path}:{line}: two columns are called {twice[0]}")
            heading = names
        elif heading and any(cells) and not cells[0].startswith("#"):
            if separator != "\t" and any(cells[len(heading) :]):  # as when a decimal comma splits a time
                raise Error(f"{path}:{line}: the row has more cells than the heading")
            rows.append((line, dict(zip_longest(heading, cells, fillvalue=""))))
    return rows if heading else None


def _whole(path: Path, line: int, name: str, cell: str) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,18}(\.0{1,2})?", cell):  # not 4.000, which in some locales means 4000
        raise Error(f"{path}:{line}: {name} is {cell!r:.40}, and not a whole number such as 4096")
    return int(cell.partition(".")[0])


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def write_timings(path: Path, timings: Iterable[Timing]) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerows([_COLUMNS, *(("qgen", *timing.case, f"{timing.us:.2f}") for timing in timings)])
