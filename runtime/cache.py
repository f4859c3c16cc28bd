"""Compiled kernels on disk. Any number of processes may share the folder."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

from qgen.runtime.files import replacing

_DIGEST_BYTES = 32


def cache_folder() -> Path:
    return Path(os.environ.get("QGEN_CACHE_DIR") or platformdirs.user_cache_dir("qgen"))


def cached(key: Iterable[str], make: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`. An entry that is missing or damaged is made and stored."""
    path = cache_folder() / hashlib.sha256("\0".join(key).encode()).hexdigest()[:40]
    with suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[:-_DIGEST_BYTES]).digest() == entry[-_DIGEST_BYTES:]:
            return entry[:-_DIGEST_BYTES]
    made = make()
    try:
        with replacing(path) as draft:
            draft.write_bytes(made + hashlib.sha256(made).digest())
    except OSError as error:
        advice = "so every process will compile them again; set QGEN_CACHE_DIR to a folder that can be written"
        warnings.warn(f"cannot store kernels in {path.parent} ({error.strerror}), {advice}", stacklevel=1)
    return made
