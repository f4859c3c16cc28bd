"""llama.cpp's importance matrices: for each tensor, the mean square of each column's input."""

import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np
from gguf import GGMLQuantizationType, Keys

from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.gguf.file import GgufFile, read_gguf
from qgen.gguf.header import starts_as_gguf
from qgen.gguf.writer import Entry, encoded, write_gguf

Imatrix = Mapping[str, Array]  # by tensor name: one value for each column of each expert
_SUMS, _COUNTS = ".in_sum2", ".counts"


class Named(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


def read_imatrix(path: Path) -> Imatrix:
    """Either kind of file, whatever its name."""
    imatrix = _from_gguf(path) if starts_as_gguf(path) else _from_legacy(path)
    if not imatrix:
        raise Error(f"{path} is not an importance matrix: it has no entries")
    for name, values in imatrix.items():
        if not (np.isfinite(values) & (values >= 0)).all():
            raise Error(f"{path} is damaged: the importance of {name} is negative or not finite")
    return imatrix


def importance_of(tensor: Named, imatrix: Imatrix) -> Array | None:
    """[matrices, columns]"""
    if (values := imatrix.get(tensor.name)) is None:
        return None
    matrices, columns = int(np.prod(tensor.shape[:-2])), tensor.shape[-1]
    if values.size != matrices * columns:
        cause = f"it has {values.size} values for {tensor.name}, which needs {matrices * columns}"
        raise Error(f"the importance matrix is another model's: {cause}")
    return values.reshape(matrices, columns)


def estimated_for_output(model: GgufFile) -> Imatrix:
    """The importance for the output layer, or a tied embedding, as far as the norm before it tells.

    That norm's gains and biases scale the layer's inputs, and in some models a few of them dwarf the rest.
    """
    output = model.get("output.weight") or model.get("token_embd.weight")
    gains, biases = model.get("output_norm.weight"), model.get("output_norm.bias")
    parts = [part for part in (gains, biases) if part]
    if not output or not gains or len(output.shape) != 2 or any(part.shape != output.shape[1:] for part in parts):
        return {}
    squares = np.square([part.dequantize() for part in parts], dtype=np.float64).sum(axis=0)
    if not np.isfinite(squares).all() or not squares.any():
        return {}
    # The median keeps every column in play, since a tied embedding is the model's input too.
    return {output.name: ((squares + np.median(squares)) / squares.max()).astype(np.float32)}


def write_imatrix(path: Path, sums: Mapping[str, tuple[Array, Array]], dataset: str, chunks: int, length: int) -> None:
    """`sums` holds each tensor's summed squares [matrices, columns] and the tokens that it saw [matrices]."""
    metadata: dict[str, str | int | list[str]] = {
        Keys.General.TYPE: "imatrix",
        Keys.IMatrix.DATASETS: [dataset],
        Keys.IMatrix.CHUNK_COUNT: chunks,
        Keys.IMatrix.CHUNK_SIZE: length,
    }
    arrays = {name + _SUMS: squares for name, (squares, _) in sums.items()}
    arrays |= {name + _COUNTS: counts[:, None] for name, (_, counts) in sums.items()}
    entries = [Entry(name, a.shape, GGMLQuantizationType.F32, 4 * a.shape[1]) for name, a in arrays.items()]
    pairs = {key: encoded(key, value) for key, value in metadata.items()}
    write_gguf(path, pairs, entries, (np.ascontiguousarray(array, np.float32) for array in arrays.values()))


def means(squares: Array, counts: Array) -> Array:
    """An expert that saw no token gets ones."""
    return np.divide(squares, counts[:, None], out=np.ones_like(squares), where=counts[:, None] != 0)


def _from_gguf(path: Path) -> Imatrix:
    file, imatrix = read_gguf(path), {}
    for name in (name.removesuffix(_SUMS) for name in file if name.endswith(_SUMS)):
        squares, counts = file[name + _SUMS].dequantize(), file[name + _COUNTS].dequantize().ravel()
        if not counts.size or squares.size % counts.size:
            raise Error(f"{path} is damaged: {name} has {squares.size} sums for {counts.size} counts")
        imatrix[name] = means(squares.reshape(counts.size, -1), counts)
    return imatrix


def _from_legacy(path: Path) -> Imatrix:
    data, at, imatrix = path.read_bytes(), 4, {}
    try:
        for _ in range(struct.unpack_from("<I", data)[0]):
            (length,) = struct.unpack_from("<I", data, at)
            name, calls, count = struct.unpack_from(f"<{length}sII", data, at + 4)
            imatrix[name.decode()] = np.frombuffer(data, "<f4", count, at + length + 12) / max(calls, 1)
            at += length + 12 + 4 * count
    except (struct.error, ValueError):
        raise Error(f"{path} is not an importance matrix, or it is cut off") from None
    return imatrix
