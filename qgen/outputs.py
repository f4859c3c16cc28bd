"""Refuses, before any work is done, an output that cannot be written or that would destroy something."""

import os
from collections.abc import Iterable
from pathlib import Path

from qgen.codegen.errors import Error
from qgen.runtime.files import check_replaceable


def check_safe(outputs: Iterable[Path | None], inputs: Iterable[Path | None], force: bool, how: str) -> None:
    """Refuses outputs that are unsafe to write. Not even `force` overwrites an input. None is an absent option.

    `how` is what the user writes to set `force`.
    """
    sources, targets = [path for path in inputs if path and path.exists()], set[Path]()
    for path in filter(None, outputs):
        check_writable(path)
        if (target := Path(os.path.realpath(path))) in targets:
            raise Error(f"{path} is named for two outputs")
        targets.add(target)
        if not target.parent.is_dir():
            raise Error(f"cannot write {path}: its folder does not exist")
        if not os.access(target.parent, os.W_OK):
            raise Error(f"cannot write {path}: its folder is read-only")
        if path.exists() and any(map(path.samefile, sources)):
            raise Error(f"{path} is an input, and would be overwritten")
        if path.exists() and not force:
            raise Error(f"{path} exists; {how} overwrites it")


def check_writable(path: Path) -> None:
    try:
        check_replaceable(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
