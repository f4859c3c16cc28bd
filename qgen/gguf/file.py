"""GGUF models: their tensors, memory-mapped, and their metadata."""

import copy
import math
import os
import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as TypeId
from gguf import Keys

from qgen.codegen.codec.values import plain_dtype
from qgen.codegen.errors import Error
from qgen.codegen.format import Format, format_with_id
from qgen.codegen.language.expressions import Array
from qgen.codegen.scaled import with_row_factor
from qgen.gguf.formats import formats_in
from qgen.gguf.header import Header, TensorEntry, read_header

PLAIN_TYPES: dict[int, np.dtype[Any]] = {
    TypeId.F16: np.dtype(np.float16),
    TypeId.BF16: np.dtype(ml_dtypes.bfloat16),
    TypeId.F32: np.dtype(np.float32),
    TypeId.F64: np.dtype(np.float64),
    TypeId.I8: np.dtype(np.int8),
    TypeId.I16: np.dtype(np.int16),
    TypeId.I32: np.dtype(np.int32),
    TypeId.I64: np.dtype(np.int64),
}
PART_NAME = re.compile(r"(.*)-[0-9]{5}-of-[0-9]{5}(\.gguf)", re.IGNORECASE)


class Tensor:
    """One tensor. `shape` has the rows first, as in NumPy. Its bytes are read only when they are used.

    A file may hold a side scale, `X.scale`, that multiplies `X.weight`. All that a tensor gives has it applied.
    `sides` names the tensors that are thereby accounted for, and `unscaled` is the tensor as the file stores it.
    """

    def __init__(self, header: Header, entry: TensorEntry, own_formats: Mapping[int, Format]) -> None:
        self.name, self.shape, self.type_id = entry.name, entry.shape, entry.type_id
        self._dtype = PLAIN_TYPES.get(entry.type_id)
        self._format = own_formats.get(entry.type_id) or format_with_id(entry.type_id) if self._dtype is None else None
        self._type_name = self._format and self._format.name
        is_ragged = self._format and entry.type_id not in own_formats and self.shape[-1] % self._format.block
        if self._format and is_ragged and (dtype := plain_dtype(self._format)) is not None:
            self._format, self._dtype = None, dtype  # other programs give such a type a block of one weight
        self._header, self._offset = header, entry.offset
        self._row_bytes = self._stored_row_bytes() if self.is_known else 0
        self._size = math.prod(self.shape[:-1]) * self._row_bytes
        self._factors: Array | None = None  # the side scale of each matrix
        self.sides: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<Tensor {self.name} {self.type_name} {' x '.join(map(str, self.shape))}>"

    @property
    def path(self) -> Path:
        return self._header.path

    @property
    def is_known(self) -> bool:
        """False for a type id that qgen has no format for. Such a tensor is refused when it is used."""
        return self._format is not None or self._dtype is not None

    @property
    def holds_floats(self) -> bool:
        return self._format is not None or (self._dtype is not None and self._dtype.kind != "i")

    @property
    def type_name(self) -> str:
        if self._type_name:
            return self._type_name
        return TypeId(self.type_id).name if self.is_known else f"unknown id {self.type_id}"

    @property
    def unscaled(self) -> "Tensor":
        if self._factors is None:
            return self
        stored = copy.copy(self)
        stored._factors, stored.sides = None, ()
        return stored

    @property
    def format(self) -> Format | None:
        """None for a tensor of plain numbers, such as a norm. With a side scale, one whose rows carry the scale."""
        if not self.is_known:
            raise self._refusal()
        return with_row_factor(self._format) if self._format and self._factors is not None else self._format

    @property
    def packed(self) -> Array:
        """uint8 [..., rows, row_bytes], read-only. It is a copy only if the rows must carry a side scale."""
        packed = self._packed_rows(slice(None))
        packed.flags.writeable = False
        return packed.reshape(*self.shape[:-1], packed.shape[-1])

    def dequantize(self) -> Array:
        """The values as float32."""
        values = self.rows()
        return values.astype(np.float32, copy=not values.flags.writeable).reshape(self.shape)

    def rows(self, which: slice | Array = slice(None)) -> Array:
        """Some rows of all its matrices: plain numbers without a side scale as they are stored, others as float32."""
        packed = self._packed_rows(which)
        if self.format:
            return self.format.dequantize(packed)
        values = packed.view(np.dtype(self._dtype))
        if self._type_name:  # few libraries know floats of 8 bits
            values = values.astype(np.float32)
        return values if self._factors is None else values.astype(np.float32) * self._row_factors(which)

    def _packed_rows(self, which: slice | Array) -> Array:
        if not self.is_known:
            raise self._refusal()
        data = np.frombuffer(self._header.data, np.uint8, self._size, self._offset)
        stored = data.reshape(math.prod(self.shape[:-1]), self._row_bytes)[which]
        if self._format is None or self._factors is None:
            return stored
        return np.concatenate([self._row_factors(which).view(np.uint8), stored], axis=-1)

    def _row_factors(self, which: slice | Array) -> Array:
        """float32 [rows, 1]"""
        assert self._factors is not None
        return np.ascontiguousarray(np.repeat(self._factors, self.shape[-2])[which][..., None])

    def _take_sides(self, tensors: Mapping[str, "Tensor"]) -> None:
        """As in llama.cpp, a side scale has a value for each matrix. An `X.scale` of another size is something else.

        `X.input_scale` tells how the model's makers rounded the activations. It changes no weight, and no exact result.
        """
        if not self.name.endswith(".weight") or len(self.shape) not in (2, 3):
            return
        stem, matrices = self.name.removesuffix("weight"), math.prod(self.shape[:-2])
        scale, input_scale = tensors.get(f"{stem}scale"), tensors.get(f"{stem}input_scale")
        if scale and math.prod(scale.shape) in (1, matrices):
            self.sides += (scale.name,)
            self._factors = np.broadcast_to(scale.dequantize().ravel(), matrices)
        if input_scale and math.prod(input_scale.shape) in (1, matrices):
            self.sides += (input_scale.name,)

    def _refusal(self) -> Error:
        return Error(f"tensor {self.name} has the type id {self.type_id}, which qgen has no format for")

    def _stored_row_bytes(self) -> int:
        columns = self.shape[-1]
        try:
            return self._format.row_bytes(columns) if self._format else columns * np.dtype(self._dtype).itemsize
        except Error as error:
            raise Error(f"{self._header.path} is damaged: tensor {self.name}: {error}") from None


def _check_places(header: Header, tensors: list[Tensor]) -> None:
    """Each tensor must fill the room up to the next one, as in llama.cpp, and lie within the file.

    A file does not record its types' sizes, so only this shows that a fork of llama.cpp means another type by an id.
    """
    ordered, length = sorted(tensors, key=lambda tensor: (tensor._offset, tensor._size)), len(header.data)
    if ordered and ordered[0]._offset != header.data_start:
        raise Error(f"{header.path} is damaged: its first tensor, {ordered[0].name}, does not follow its header")
    rooms = {tensor: after._offset - tensor._offset for tensor, after in pairwise(ordered)}
    if ordered and (last := ordered[-1])._format and all(tensor.type_id != last.type_id for tensor in rooms):
        # Anything may follow the last tensor, but only where others have shown that its type has the size expected.
        rooms[last] = max(length - last._offset, last._size)
    for tensor, room in rooms.items():
        if tensor.is_known and not 0 <= room - tensor._size < header.alignment:
            sizes = f"takes {tensor._size} bytes as {tensor.type_name}, but the file's offsets give it {room}"
            cause = f"a program that means something else by the type id {tensor.type_id}"
            raise Error(f"{header.path} is damaged, or comes from {cause}: tensor {tensor.name} {sizes}")
    for tensor in (tensor for tensor in ordered if tensor.is_known):
        if (end := tensor._offset + tensor._size) > length or math.prod(max(1, n) for n in tensor.shape) >> 60:
            cause = f"tensor {tensor.name} ends at byte {end}, but the file has {length}"
            raise Error(f"{header.path} is cut off or damaged: {cause}")


class GgufFile(Mapping[str, Tensor]):
    """A model's tensors by name, in the file's order."""

    def __init__(self, parts: list[Header]) -> None:
        self.paths = [part.path for part in parts]
        self.metadata, self.alignment, self._first = parts[0].metadata, parts[0].alignment, parts[0]
        own_formats = formats_in(self.paths[0], self.metadata)
        self._tensors: dict[str, Tensor] = {}
        for part in parts:
            for entry in part.tensors:
                if entry.name in self._tensors:
                    raise Error(f"{part.path} is damaged: it has a second tensor called {entry.name}")
                self._tensors[entry.name] = Tensor(part, entry, own_formats)
            _check_places(part, [self._tensors[entry.name] for entry in part.tensors])
        for tensor in self._tensors.values():
            tensor._take_sides(self._tensors)

    def encoded_metadata(self) -> dict[str, bytes]:
        """Each key with its value, as the file has them."""
        return {key: self._first.data[span] for key, span in self._first.spans.items()}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise MissingTensor(f"{self.paths[0]} has no tensor called {name!r}")
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class MissingTensor(Error, KeyError):
    __str__ = Exception.__str__


def read_gguf(path: str | os.PathLike[str]) -> GgufFile:
    """Opens a model. For a split model, give any one of its parts."""
    given = read_header(Path(path))
    count = given.metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT)
    if not isinstance(count, int) or count <= 1:
        return GgufFile([given])
    if not (name := PART_NAME.fullmatch(given.path.name)):
        raise Error(f"{path} is one of {count} parts, but its name does not end like -00001-of-{count:05}.gguf")
    parts = []
    for number in range(1, count + 1):
        part = given.path.with_name(f"{name[1]}-{number:05}-of-{count:05}{name[2]}")
        if not part.exists():
            raise Error(f"part {number} of {count} is missing: {part}")
        parts.append(given if part == given.path else read_header(part))
    return GgufFile(parts)
