"""Parses the header of one GGUF file.

The `gguf` package's reader would reject a whole file for one type id that it does not know, and it believes any count
that a header claims. Its constants serve here.
"""

import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType, Keys

from qgen.codegen.errors import Error

MAX_DIMENSIONS = 8
_MAX_NESTING = 8
MAX_TENSORS, MAX_KEYS, MAX_ITEMS, MAX_BYTES = 1 << 17, 1 << 16, 1 << 22, 1 << 28  # the last two for a whole header
_MAX_ALIGNMENT = 1 << 20
_LFS_POINTER = b"version https://git-lfs"
_HOW_TO_CONVERT = "llama.cpp makes one from a transformers model: `python convert_hf_to_gguf.py FOLDER --outtype f16`"
NUMBER_CODES: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # rows first
    type_id: int
    offset: int  # from the start of the file


@dataclass(frozen=True)
class Header:
    path: Path
    data: mmap.mmap
    metadata: dict[str, Any]
    spans: dict[str, slice]  # where each key and its value lie
    alignment: int
    data_start: int  # where the first tensor belongs
    tensors: list[TensorEntry]


def starts_as_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            _check_start(path, file.read(64))
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except IsADirectoryError:
        raise Error(f"{path} is not a GGUF file: it is a folder; {_HOW_TO_CONVERT}") from None
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    cursor = _Cursor(path, data)
    tensor_count, key_count = cursor.count(24, "tensors", MAX_TENSORS), cursor.count(13, "metadata keys", MAX_KEYS)
    metadata, spans = {}, {}
    for _ in range(key_count):
        begin, key = cursor.at, cursor.string()
        metadata[key] = cursor.value(cursor.number("I"))
        spans[key] = slice(begin, cursor.at)
    entries = [cursor.tensor() for _ in range(tensor_count)]
    alignment = metadata.get(Keys.General.ALIGNMENT, GGUF_DEFAULT_ALIGNMENT)
    if not is_alignment(alignment):
        raise Error(f"{path} is damaged: its alignment, {alignment!r:.40}, is not a power of two up to 2^20")
    start = cursor.at + -cursor.at % alignment
    tensors = [entry._replace(offset=start + entry.offset) for entry in entries]
    return Header(path, data, metadata, spans, alignment, start, tensors)


def is_alignment(value: object) -> bool:
    return isinstance(value, int) and value.bit_count() == 1 and 0 < value <= _MAX_ALIGNMENT


def is_some_model(path: Path) -> bool:
    """Whether the path is a GGUF file, or a model of another kind, which `read_header` refuses with advice."""
    if path.is_dir():
        return (path / "config.json").exists()
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(64)
    return start.startswith((b"GGUF", _LFS_POINTER)) or _other_kind_of_model(start) is not None


def _other_kind_of_model(start: bytes) -> str | None:
    if start[4:9] == b"\0\0\0\0{":  # the upper half of a 64-bit length, and JSON
        return "a safetensors file"
    if start.startswith((b"PK\3\4", b"\x80\2")):  # a zip archive, or a pickle
        return "an archive, such as a PyTorch checkpoint"
    return None


def _check_start(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise Error(f"{path} is a Git LFS pointer, not the model; fetch the model with `git lfs pull`")
    if not start.startswith(b"GGUF"):
        if kind := _other_kind_of_model(start):
            raise Error(f"{path} is not a GGUF file: it is {kind}; {_HOW_TO_CONVERT}")
        raise Error(f"{path} is not a GGUF file: it is {'of some other kind' if start else 'empty'}")
    version = int.from_bytes(start[4:8], "little")
    if version and not version & 0xFFFF:
        raise Error(f"{path} is big-endian; convert it with gguf-convert-endian")
    if len(start) >= 8 and version not in (2, 3):
        raise Error(f"{path} has GGUF version {version}; qgen reads versions 2 and 3")


class _Cursor:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data, self.at, self.items = path, data, 8, 0

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        try:
            values = struct.unpack_from(layout := f"<{count}{code}", self.data, self.at)
        except struct.error:
            raise Error(f"{self.path} is cut off: it ends inside its header") from None
        self.at += struct.calcsize(layout)
        return values

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self, least_bytes: int, what: str, most: int) -> int:
        """A count of things that each take at least so many bytes, and so must fit in the file."""
        count: int = self.number("Q")
        if count * least_bytes > len(self.data) - self.at:
            raise Error(f"{self.path} is cut off or damaged: it has {len(self.data)} bytes, but claims {count} {what}")
        if count > most or self.at + count * least_bytes > MAX_BYTES:
            limits = f"{MAX_TENSORS} tensors, {MAX_KEYS} keys, {MAX_ITEMS} items of arrays and {MAX_BYTES} bytes"
            raise Error(f"{self.path} claims {count} {what}; a header has at most {limits}")
        return count

    def string(self) -> str:
        raw: bytes = self.numbers("s", self.count(1, "bytes in one string", MAX_BYTES))[0]
        return raw.decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        """A vocabulary has hundreds of thousands, so this loop calls `string` only to refuse one."""
        data, at, texts, limit = self.data, self.at, list[str](), min(len(self.data), MAX_BYTES)
        for _ in range(count):
            start = at + 8
            if (end := start + int.from_bytes(data[at:start], "little")) > limit:
                self.at = at
                self.string()
            texts.append(data[start:end].decode(errors="replace"))
            at = end
        self.at = at
        return texts

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in NUMBER_CODES:
            return self.number(NUMBER_CODES[kind])
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY or depth == _MAX_NESTING:
            raise Error(f"{self.path} is damaged: a metadata value has an unknown type or is nested too deeply")
        item_kind, count = self.number("I"), self.count(1, "items in one array", MAX_ITEMS - self.items)
        self.items += count
        if item_kind in NUMBER_CODES:
            return list(self.numbers(NUMBER_CODES[item_kind], count))
        if item_kind == GGUFValueType.STRING:
            return self.strings(count)
        return [self.value(item_kind, depth + 1) for _ in range(count)]

    def tensor(self) -> TensorEntry:
        name, dimensions = self.string(), self.number("I")
        if dimensions > MAX_DIMENSIONS:
            raise Error(f"{self.path} is damaged: tensor {name} claims {dimensions} dimensions")
        return TensorEntry(name, self.numbers("Q", dimensions)[::-1] or (1,), self.number("I"), self.number("Q"))
