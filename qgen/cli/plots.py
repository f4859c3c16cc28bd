"""Figures, through matplotlib, which is the extra [plot]."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qgen.codegen.errors import Error
from qgen.runtime.files import replacing


def check_plot(path: Path) -> None:
    """Refuses a plot that could not be drawn, before the long work that it would show."""
    kinds = _figure().canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in kinds:
        raise Error(f"cannot draw {path}: its name must end in .png, .svg or .pdf")


@contextmanager
def drawing(path: Path, title: str, x_label: str, y_label: str) -> Iterator[Any]:
    """Gives axes with a logarithmic y, and saves the figure when the `with` statement ends."""
    from matplotlib import ticker

    figure = _figure()
    axes = figure.add_subplot(title=title, xlabel=x_label, ylabel=y_label, yscale="log")
    yield axes
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend()
    with replacing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower(), dpi=130)


def _figure() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise Error("--plot needs matplotlib; install qgen with the extra [plot]") from None
    return Figure(figsize=(7, 4.4), layout="constrained")
