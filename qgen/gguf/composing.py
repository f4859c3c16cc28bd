"""Writes a GGUF file from a caller's own arrays and metadata."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, Keys

from qgen.codegen.codec.rows import columns_of
from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.codegen.language.expressions import Array
from qgen.gguf import formats, header, writer
from qgen.gguf.file import PLAIN_TYPES, Tensor
from qgen.outputs import check_safe

_PLAIN_IDS = {dtype: type_id for type_id, dtype in PLAIN_TYPES.items()}


class _Stored(NamedTuple):
    kind: Format | int  # the type id of plain numbers
    shape: tuple[int, ...]
    data: Array


def write_gguf(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Array | tuple[Format, Array] | Tensor],
    metadata: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Each tensor is an array of plain numbers, a format with its packed rows, or a tensor of another file.

    The file appears whole or not at all, and holds the specs of any formats that are not built in.
    """
    if not isinstance(tensors, Mapping) or not isinstance(metadata, Mapping | None):
        raise Error("the tensors and the metadata are each a dict, by name")
    sources = {tensor.path for tensor in tensors.values() if isinstance(tensor, Tensor)}
    check_safe([Path(path)], sources, overwrite, "overwrite=True")
    stored = {name: _stored(name, tensor) for name, tensor in tensors.items()}
    ids = formats.type_ids(own.kind for own in stored.values() if isinstance(own.kind, Format))
    entries = [
        writer.Entry(name, shape, ids[kind] if isinstance(kind, Format) else kind, data.shape[-1] * data.itemsize)
        for name, (kind, shape, data) in stored.items()
    ]
    given = {key: writer.encoded(key, value) for key, value in (metadata or {}).items()}
    pairs = formats.with_formats(given, ids)
    alignment = (metadata or {}).get(Keys.General.ALIGNMENT, GGUF_DEFAULT_ALIGNMENT)
    if not header.is_alignment(alignment):
        raise Error(f"{Keys.General.ALIGNMENT} is an int that is a power of two up to 2^20, not {alignment!r:.40}")
    if len(entries) > header.MAX_TENSORS or len(pairs) > header.MAX_KEYS:
        raise Error(f"a file holds at most {header.MAX_TENSORS} tensors and {header.MAX_KEYS} metadata keys")
    pieces = (np.ascontiguousarray(own.data).view(np.uint8) for own in stored.values() if own.data.size)
    writer.write_gguf(Path(path), pairs, entries, pieces, alignment, overwrite)


def _stored(name: object, tensor: object) -> _Stored:
    if not isinstance(name, str):
        raise Error(f"a tensor's name is a string, not {name!r:.40}")
    try:
        stored = _described(tensor)
    except Error as error:
        raise Error(f"tensor {name}: {error}") from None
    if len(stored.shape) > header.MAX_DIMENSIONS:
        raise Error(f"tensor {name} has {len(stored.shape)} dimensions; the limit is {header.MAX_DIMENSIONS}")
    return stored


def _described(tensor: Any) -> _Stored:
    match tensor:
        case Tensor(unscaled=own):
            return _Stored(own.format or own.type_id, own.shape, own.packed)
        case (Format() as fmt, packed):
            columns = columns_of(fmt, packed)
            return _Stored(fmt, (*packed.shape[:-1], columns), packed)
        case np.ndarray(dtype=dtype) if dtype in _PLAIN_IDS:
            data = np.atleast_1d(tensor)
            return _Stored(_PLAIN_IDS[dtype], data.shape, data)
    found = f"an array of {tensor.dtype}" if isinstance(tensor, np.ndarray) else type(tensor).__name__
    plain = ", ".join(map(str, _PLAIN_IDS))
    raise Error(f"give packed rows as (format, packed), and plain numbers as a NumPy array of {plain}; not {found}")
