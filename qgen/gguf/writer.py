"""Writes a GGUF file tensor by tensor. The `gguf` package's writer knows neither users' formats nor row headers."""

import math
import os
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.gguf.header import NUMBER_CODES
from qgen.runtime.files import replacing

_START = struct.Struct("<4sIQQ")  # the magic word, the version, and the numbers of tensors and of keys
_NUMBER_TYPES = {np.dtype(code): kind for kind, code in NUMBER_CODES.items()}


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # rows first
    type_id: int
    row_bytes: int

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


def encoded(key: str, value: Any) -> bytes:
    """One pair of the metadata."""
    if not isinstance(key, str):
        raise Error(f"a metadata key is a string, not {key!r:.40}")
    try:
        kind, data = _value(value)
    except (TypeError, ValueError, OverflowError):
        wanted = "a string, a bool, a number of up to 64 bits, or a flat list of one of these kinds"
        raise Error(f"the metadata key {key} takes {wanted}, not {value!r:.60}") from None
    return _string(key) + struct.pack("<I", kind) + data


def _value(value: Any) -> tuple[int, bytes]:
    """Its type and its bytes."""
    if isinstance(value, str):
        return GGUFValueType.STRING, _string(value)
    is_list = isinstance(value, list | tuple) or np.ndim(value) == 1
    if is_list and len(value) and all(isinstance(item, str) for item in value):
        kind, data = int(GGUFValueType.STRING), b"".join(map(_string, value))
    else:
        numbers = np.asarray(value) if isinstance(value, np.ndarray | np.generic) else _usual_numbers(value)
        if numbers.dtype not in _NUMBER_TYPES or numbers.ndim > 1:
            raise TypeError
        kind, data = _NUMBER_TYPES[numbers.dtype], numbers.tobytes()
    return (GGUFValueType.ARRAY, struct.pack("<IQ", kind, len(value)) + data) if is_list else (kind, data)


def _usual_numbers(value: Any) -> Array:
    """Python's numbers in the types that llama.cpp expects of most keys, or in wider ones if they need those."""
    numbers = np.asarray(value)
    with np.errstate(over="ignore"):
        if numbers.dtype.kind == "f" and (np.isinf(narrow := numbers.astype(np.float32)) == np.isinf(numbers)).all():
            return narrow
    if numbers.dtype.kind == "i":
        fitting = (numbers.astype(dtype) for dtype in ((np.int32,) if numbers.ndim else (np.uint32, np.int32)))
        return next((narrow for narrow in fitting if (narrow == numbers).all()), numbers)
    return numbers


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
