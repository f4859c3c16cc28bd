"""Writes a GGUF file tensor by tensor. The `gguf` package's writer knows neither users' formats nor row headers."""

import math
import os
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from qgen.codegen.language.expressions import Array
from qgen.runtime.files import replacing

_START = struct.Struct("<4sIQQ")  # the magic word, the version, and the numbers of tensors and of keys


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # rows first
    type_id: int
    row_bytes: int

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


def encoded(key: str, value: str | int | list[str]) -> bytes:
    """One pair of the metadata."""
    if isinstance(value, int):
        return _string(key) + struct.pack("<II", GGUFValueType.UINT32, value)
    if isinstance(value, str):
        return _string(key) + struct.pack("<I", GGUFValueType.STRING) + _string(value)
    start = struct.pack("<IIQ", GGUFValueType.ARRAY, GGUFValueType.STRING, len(value))
    return _string(key) + start + b"".join(map(_string, value))


def write_gguf(
    path: Path,
    pairs: Mapping[str, bytes],
    entries: Sequence[Entry],
    pieces: Iterable[Array],
    alignment: int = GGUF_DEFAULT_ALIGNMENT,
    overwrite: bool = True,
) -> None:
    """`pieces` are the tensors' bytes, in order; none spans two tensors. The file appears whole or not at all."""
    with replacing(path, overwrite=overwrite) as draft, draft.open("wb") as file:
        file.write(_START.pack(b"GGUF", 3, len(entries), len(pairs)))
        file.writelines([*pairs.values(), *_descriptions(entries, alignment)])
        remaining = iter(pieces)
        for entry in entries:
            end = file.seek(-file.tell() % alignment, os.SEEK_CUR) + entry.size
            while file.tell() < end:
                file.write(next(remaining).data)
        file.truncate(file.tell() + -file.tell() % alignment)
        file.flush()
        os.fsync(file.fileno())


def gguf_size(pairs: Mapping[str, bytes], entries: Sequence[Entry], alignment: int) -> int:
    """The bytes of the file that `write_gguf` writes."""
    header = _START.size + sum(map(len, [*pairs.values(), *_descriptions(entries, alignment)]))
    return sum(size + -size % alignment for size in (header, *(entry.size for entry in entries)))


def _descriptions(entries: Iterable[Entry], alignment: int) -> Iterator[bytes]:
    offset = 0
    for entry in entries:
        numbers = len(entry.shape), *entry.shape[::-1], entry.type_id, offset
        yield _string(entry.name) + struct.pack(f"<I{len(entry.shape)}QIQ", *numbers)
        offset += entry.size + -entry.size % alignment


def _string(text: str) -> bytes:
    data = text.encode(errors="replace")
    return struct.pack("<Q", len(data)) + data
