"""Tables and progress bars. Names come from users' files, so nothing is read as markup."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from rich import box, progress
from rich.console import Console
from rich.table import Table

from qgen.runtime.device import CORES

T = TypeVar("T")
R = TypeVar("R")


def printable(text: object) -> str:
    """The text with its control characters spelt out, so that a stranger's file cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def say(text: object = "") -> None:
    width = None if sys.stdout.isatty() else 200  # a file or a pipe gets whole lines
    Console(markup=False, highlight=False, emoji=False, width=width).print(
        text if isinstance(text, Table) else printable(text)
    )


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], text: Sequence[int] = (0,)) -> None:
    """Prints a table. The columns whose indices are in `text` are set flush left; the others hold numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index in text else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    say(table)


def tracked(items: Iterable[T], what: str, total: int | None = None) -> Iterable[T]:
    """Yields the items, and shows a progress bar meanwhile if stderr is a terminal."""
    console = Console(stderr=True)
    return progress.track(items, what, total, console=console, transient=True, disable=not console.is_terminal)


@contextmanager
def progress_bar(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar if stderr is a terminal, and gives a function that advances the bar."""
    console = Console(stderr=True)
    with progress.Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        yield partial(bar.advance, bar.add_task(what, total=total))


def in_parallel(work: Callable[[T], R], items: Sequence[T], what: str) -> Iterator[R]:
    """Runs `work` on the items, with one thread for each core, and yields the results in order."""
    pool = ThreadPoolExecutor(CORES)
    try:
        yield from tracked(pool.map(work, items), what, len(items))
    finally:
        pool.shutdown(cancel_futures=True)


def size_text(count: float) -> str:
    unit, scale = next(pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 0)) if count >= pair[1])
    return f"{count / scale:.1f} {unit}" if scale else f"{count:.0f} B"


def shape_text(shape: Iterable[int]) -> str:
    return " x ".join(map(str, shape))
