"""Files that appear whole or not at all."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PREFIX = ".qgen-"


@contextmanager
def replacing(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Gives a path to write to. It takes the place of `path` if the block ends without an exception.

    A link's target is written, and a file keeps its mode.
    """
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(target.parent) as folder:
        yield (draft := folder / target.name)
        check_replaceable(path)
        if target.exists():
            if not overwrite:
                raise FileExistsError(errno.EEXIST, "another program has written it in the meantime", str(path))
            shutil.copymode(target, draft)
        draft.replace(target)


def check_replaceable(path: Path) -> None:
    """Raises an OSError unless `path` is absent, or is a plain file that may be written."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, "it is a folder", str(path))
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "it is a device, a pipe or a socket, and not a plain file", str(path))
    if not mode & 0o222 or not os.access(path, os.W_OK):  # the system lets root write a read-only file
        raise PermissionError(errno.EACCES, "it is read-only", str(path))


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder that ends with the block or, if the process is killed, when the next one is made beside it.

    While it is in use, its process holds a lock on a file in it that has the folder's own name.
    """
    _remove_abandoned(parent)
    with (
        tempfile.TemporaryDirectory(dir=parent, prefix=_PREFIX, ignore_cleanup_errors=True) as name,
        ExitStack() as held,
    ):
        folder = Path(name)
        with suppress(OSError):  # on a file system without locks, the folder is never taken for abandoned
            held.enter_context(FileLock(folder / "lock"))
            (folder / "lock").rename(folder / folder.name)
        yield folder


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # it is in use, or is another user's
            if (folder / folder.name).is_file():
                with FileLock(folder / folder.name, blocking=False):
                    shutil.rmtree(folder)
