"""Tables of times, as tab-separated files that other kernels' figures share."""

import csv
import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from qgen.codegen.errors import Error
from qgen.runtime.files import replacing


class Case(NamedTuple):
    format: str
    rows: int
    columns: int
    experts: int
    top_k: int  # 0 without experts
    tokens: int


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
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        reader = csv.DictReader(file, delimiter="\t")
        try:
            for row in reader:
                case, us = Case(row["format"].upper(), *(int(row[name]) for name in Case._fields[1:])), float(row["us"])
                if not 0 < us < math.inf:
                    raise ValueError
                best[case] = min(us, best.get(case, us))
        except (AttributeError, KeyError, TypeError, ValueError, csv.Error):
            wanted = f"tab-separated columns {', '.join(_COLUMNS)}"
            raise Error(f"{path}:{reader.line_num}: this is no row of times; the file needs the {wanted}") from None
    if not best:
        raise Error(f"{path} holds no times")
    return best


def write_timings(path: Path, timings: Iterable[Timing]) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerows([_COLUMNS, *(("qgen", *timing.case, f"{timing.us:.2f}") for timing in timings)])
