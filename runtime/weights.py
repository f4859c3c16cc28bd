"""Packed weights on a device, as tiles."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from qgen.codegen.cuda import kernels
from qgen.codegen.cuda.decoder import decoder_for
from qgen.codegen.cuda.repack import ByteMap, repack_for
from qgen.codegen.cuda.tile import TILE_ROWS
from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.codegen.language.expressions import Array
from qgen.codegen.reference.codec import columns_of
from qgen.codegen.reference.records import gather
from qgen.runtime.arguments import TYPES, Product, Repack, type_name
from qgen.runtime.device import Buffer
from qgen.runtime.devices import open_device
from qgen.runtime.plans import Launch, Shape, divide_up
from qgen.runtime.variants import look_up_plan

_SLAB_BYTES = 8 << 20  # packed rows pass through the device so many at a time
_ROW_SCALE_BYTES = 8
MAX_LENGTH = 1 << 27  # of rows, columns or tokens: the kernels count them in 32 bits


def packed_shape(format: Format, packed: Array) -> tuple[int, ...]:
    """Checks a packed tensor, and gives the shape of its weights."""
    if not isinstance(format, Format):
        raise Error(f"packed weights need a format, as qgen.load_format returns it, not {format!r}")
    columns = columns_of(format, packed)
    if packed.ndim < 2 or not packed.size:
        raise Error(f"weights are [..., rows, row_bytes] with at least one row, not {list(packed.shape)}")
    if max(packed.size // packed.shape[-1], columns) > MAX_LENGTH:
        raise Error(f"weights have at most {MAX_LENGTH} rows and columns")
    return *packed.shape[:-1], columns


class _Layout(NamedTuple):
    """A buffer holds all tiles, then the rows' scales, then their headers as they were stored."""

    matrices: int
    strips: int  # of one matrix
    strip_bytes: int
    header_bytes: int  # of a row

    @classmethod
    def of(cls, format: Format, shape: tuple[int, ...]) -> Self:
        matrix = Shape(shape[-2], shape[-1], 0)
        return cls(
            math.prod(shape[:-2]), matrix.strips, matrix.blocks * decoder_for(format).tile.size, format.header.size
        )

    @property
    def row_scales_at(self) -> int:
        return self.matrices * self.strips * self.strip_bytes

    @property
    def headers_at(self) -> int:
        return self.row_scales_at + self.matrices * self.strips * TILE_ROWS * _ROW_SCALE_BYTES

    @property
    def size(self) -> int:
        return self.headers_at + self.matrices * self.strips * TILE_ROWS * self.header_bytes


class Weights:
    """A packed tensor [..., rows, row_bytes], repacked for the kernels and kept on a device."""

    def __init__(self, format: Format, packed: Array, device: object = "cuda", *, buffer: Buffer | None = None) -> None:
        """`buffer` is for another allocator's memory, of `bytes_needed`."""
        self._describe(format, packed_shape(format, packed), device, buffer)
        layout, matrices = self._layout, packed.reshape(self._layout.matrices, self.rows, -1)
        headers = np.ascontiguousarray(matrices[..., : format.header.size])
        with self.device:
            self.device.prepare([(format, kernels.TO_TILES), (format, kernels.ROW_GAINS)])
            self.device.upload(self.pointers[1], self._row_scales(headers))
            if headers.size:
                self.device.upload(self.buffer.pointer + layout.headers_at, headers)
            for rows, slab, arguments, blocks in self._slabs(matrices, repack_for(self.decoder).to_tiles):
                self.device.upload(slab, np.ascontiguousarray(rows))
                self.device.run(format, (Launch(kernels.TO_TILES, blocks),), arguments)
            strips = layout.matrices * layout.strips
            whole = Product(*self.pointers, rows=TILE_ROWS * strips, columns=self.columns)
            self.device.run(format, (Launch(kernels.ROW_GAINS, divide_up(strips, 2), 64),), whole)
            self.device.synchronize()  # kernels read weights before they wait for the work ahead of them

    @classmethod
    def in_buffer(cls, format: Format, shape: tuple[int, ...], device: object, buffer: Buffer) -> Self:
        """The weights that a buffer already holds."""
        weights = object.__new__(cls)
        weights._describe(format, shape, device, buffer)
        return weights

    @staticmethod
    def bytes_needed(format: Format, shape: tuple[int, ...]) -> int:
        return _Layout.of(format, shape).size

    def _describe(self, format: Format, shape: tuple[int, ...], device: object, buffer: Buffer | None) -> None:
        self.format, self.device, self.decoder = format, open_device(device), decoder_for(format)
        self.shape, (self.rows, self.columns), self._layout = shape, shape[-2:], _Layout.of(format, shape)
        if buffer and buffer.size != self._layout.size:
            raise Error(f"{self} take {self._layout.size} bytes, not {buffer.size}")
        with self.device:
            self.buffer = buffer or self.device.allocate(self._layout.size)
        self.pointers = self.buffer.pointer, self.buffer.pointer + self._layout.row_scales_at  # the struct Matrix

    def __repr__(self) -> str:
        return f"<Weights {self.format.name} {' x '.join(map(str, self.shape))} on {self.device.name}>"

    @property
    def nbytes(self) -> int:
        """The memory that it takes on the device."""
        return self.buffer.size

    def __copy__(self) -> Self:
        return self.in_buffer(self.format, self.shape, self.device, self.buffer)

    def __deepcopy__(self, memo: object) -> Self:
        with self.device:
            buffer = self.device.allocate(self.nbytes)
            self.device.copy(buffer.pointer, self.buffer.pointer, self.nbytes)
            self.device.synchronize()
        return self.in_buffer(self.format, self.shape, self.device, buffer)

    def __reduce__(self) -> tuple[type[Self], tuple[Format, Array, str]]:
        return type(self), (self.format, self.packed(), self.device.name)

    def packed(self) -> Array:
        """The bytes that it was made from, in their canonical form."""
        packed = np.empty((self._layout.matrices, self.rows, self.format.row_bytes(self.columns)), np.uint8)
        with self.device:
            for rows, slab, arguments, blocks in self._slabs(packed, repack_for(self.decoder).to_rows):
                self.device.run(self.format, (Launch(kernels.TO_ROWS, blocks),), arguments)
                self.device.download(slab, rows)
            headers = np.empty_like(packed[..., : self.format.header.size], order="C")
            if headers.size:
                self.device.download(self.buffer.pointer + self._layout.headers_at, headers)
        packed[..., : self.format.header.size] = headers
        return packed.reshape(*self.shape[:-1], -1)

    def dequantize(self, dtype: Any = "float32") -> Array:
        """The weights as a NumPy array, decoded on the device."""
        values = np.empty((self._layout.matrices, self.rows, self.columns), type_name(dtype))
        plan = look_up_plan(self.decoder, Shape(self.rows, self.columns, self.rows))
        arguments = Product(rows=self.rows, columns=self.columns, tokens=self.rows, type=TYPES[values.dtype.name])
        with self.device:
            out = self.device.allocate(values[0].nbytes)
            for index, matrix in enumerate(values):
                arguments.tiles = self.pointers[0] + index * self._layout.strips * self._layout.strip_bytes
                arguments.row_scales = self.pointers[1] + index * self._layout.strips * TILE_ROWS * _ROW_SCALE_BYTES
                arguments.y = out.pointer
                self.device.run(self.format, plan.launches, arguments)
                self.device.download(out.pointer, matrix)
        return values.reshape(self.shape)

    def _row_scales(self, headers: Array) -> Array:
        """Each row's factor, and room for its gain."""
        scales = np.ones((self._layout.matrices, TILE_ROWS * self._layout.strips, 2), np.float32)
        if self.decoder.row_factor:
            raws = gather(self.format.header, headers.reshape(-1, self.format.header.size))
            values = {name: self.format.fields[name].value(raw) for name, raw in raws.items()}
            scales[:, : self.rows, 0] = self.format.evaluate(self.decoder.row_factor, values).reshape(-1, self.rows)
        return scales

    def _slabs(self, matrices: Array, byte_map: ByteMap) -> Iterator[tuple[Array, int, Repack, int]]:
        """Runs of whole strips: their packed rows, a place for those on the device, and the repack's launch."""
        spec, period, row_bytes = self.format, repack_for(self.decoder).period, matrices.shape[-1]
        step = TILE_ROWS * max(1, _SLAB_BYTES // (TILE_ROWS * row_bytes))
        slab = self.device.allocate(min(step, self.rows) * row_bytes)
        outputs, terms = self.device.to_device(byte_map.outputs), self.device.to_device(byte_map.terms)
        arguments = Repack(
            slab.pointer, 0, outputs.pointer, terms.pointer, self._layout.strip_bytes, len(byte_map.outputs)
        )
        arguments.periods = divide_up(self.columns, period)
        arguments.header_bytes, arguments.body_bytes = spec.header.size, row_bytes - spec.header.size
        arguments.period_bytes = period // spec.block * spec.storage.size
        arguments.period_tile_bytes = Shape(0, period, 0).blocks * self.decoder.tile.size
        for index, matrix in enumerate(matrices):
            for first in range(0, self.rows, step):
                rows = matrix[first : first + step]
                arguments.tiles = (
                    self.buffer.pointer + (index * self._layout.strips + first // TILE_ROWS) * self._layout.strip_bytes
                )
                arguments.rows = len(rows)
                yield rows, slab.pointer, arguments, divide_up(len(rows), TILE_ROWS) * arguments.periods
        self.device.synchronize()
