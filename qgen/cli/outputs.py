"""The option by which a command may overwrite its outputs."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from qgen.outputs import check_safe


def add_force(parser: argparse.ArgumentParser, what: str = "overwrite outputs that exist") -> None:
    parser.add_argument("--force", action="store_true", help=what)


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None], force: bool) -> None:
    check_safe(outputs, inputs, force, "--force")
