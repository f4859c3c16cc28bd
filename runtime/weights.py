"""Packed weights on a device, as tiles."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from qgen.codegen.arguments import MATRIX, PRODUCT, REPACK
from qgen.codegen.codec.records import gather
from qgen.codegen.codec.rows import columns_of
from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.codegen.language.expressions import Array
from qgen.codegen.lowering.decoder import Decoder
from qgen.codegen.lowering.repack import ByteMap, repack_for
from qgen.codegen.lowering.tile import TILE_COLUMNS, TILE_ROWS
from qgen.runtime.arrays import Layout, type_name
from qgen.runtime.device import Buffer, Device
from qgen.runtime.devices import open_device
from qgen.runtime.launcher import Launcher
from qgen.runtime.problem import Problem, divide_up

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


def from_strip(matrix: Any, strip: int, decoder: Decoder, columns: int) -> Any:
    """The struct Matrix for what follows the first so many strips of another."""
    tiles = (matrix.tiles or 0) + strip * divide_up(columns, TILE_COLUMNS) * decoder.tile.size
    return MATRIX(tiles=tiles, row_scales=(matrix.row_scales or 0) + strip * TILE_ROWS * _ROW_SCALE_BYTES)


class _Layout(NamedTuple):
    """A buffer holds all tiles, then the rows' scales, then their headers as they were stored."""

    matrices: int
    strips: int  # of one matrix
    strip_bytes: int
    header_bytes: int  # of a row

    @classmethod
    def of(cls, decoder: Decoder, shape: tuple[int, ...]) -> Self:
        *experts, rows, columns = shape
        strip_bytes = divide_up(columns, TILE_COLUMNS) * decoder.tile.size
        return cls(math.prod(experts), divide_up(rows, TILE_ROWS), strip_bytes, decoder.spec.header.size)

    @property
    def row_scales_at(self) -> int:
        return self.matrices * self.strips * self.strip_bytes

    @property
    def headers_at(self) -> int:
        return self.row_scales_at + self.matrices * self.strips * TILE_ROWS * _ROW_SCALE_BYTES

    @property
    def size(self) -> int:
        return self.headers_at + self.matrices * self.strips * TILE_ROWS * self.header_bytes


class _Staging:
    """The device memory that repacking needs: a slab for packed rows, and the maps of their bytes."""

    def __init__(self) -> None:
        self._slabs: dict[Device, Buffer] = {}
        self._maps: dict[tuple[Device, ByteMap], tuple[Buffer, Buffer]] = {}

    def slab(self, device: Device, size: int) -> Buffer:
        if device not in self._slabs or self._slabs[device].size < size:
            self._slabs[device] = device.allocate(size)
        return self._slabs[device]

    def outputs_and_terms(self, device: Device, byte_map: ByteMap) -> tuple[Buffer, Buffer]:
        if (device, byte_map) not in self._maps:
            self._maps[device, byte_map] = device.to_device(byte_map.outputs), device.to_device(byte_map.terms)
        return self._maps[device, byte_map]


_staging: ContextVar[_Staging | None] = ContextVar("staging", default=None)


@contextmanager
def shared_staging() -> Iterator[None]:
    """Within it, this thread's weights are repacked through the same memory, which is freed at its end."""
    token = _staging.set(_Staging())
    try:
        yield
    finally:
        _staging.reset(token)


@lru_cache(maxsize=4096)
def _decoding(device: Device, format: Format, rows: int, columns: int, dtype: str) -> Launcher:
    plan = device.plan_look_up(Problem(format, rows, columns, tokens=rows))
    return Launcher(device, plan, {"y": Layout.contiguous((rows, columns), dtype)})


class Weights:
    """A packed tensor [..., rows, row_bytes], repacked for the kernels and kept on a device."""

    def __init__(self, format: Format, packed: Array, device: object = "cuda", *, buffer: Buffer | None = None) -> None:
        """`buffer` is for another allocator's memory, of `bytes_needed`."""
        self._describe(format, packed_shape(format, packed), device, buffer)
        layout, matrices = self._layout, packed.reshape(self._layout.matrices, self.rows, -1)
        headers = np.ascontiguousarray(matrices[..., : format.header.size])
        with self.device:
            self.device.upload(self.matrix.row_scales, self._row_scales(headers))
            if headers.size:
                self.device.upload(self.buffer.pointer + layout.headers_at, headers)
            for rows, slab, arguments in self._slabs(matrices, repack_for(self.decoder).to_tiles):
                self.device.upload(slab, np.ascontiguousarray(rows))
                self.device.repack(arguments, to_tiles=True)
            all_rows = TILE_ROWS * layout.matrices * layout.strips
            self.device.find_gains(format, PRODUCT(weights=self.matrix, rows=all_rows, columns=self.columns))
            self.device.synchronize()  # kernels read weights before they wait for the work ahead of them

    @classmethod
    def in_buffer(cls, format: Format, shape: tuple[int, ...], device: object, buffer: Buffer) -> Self:
        """The weights that a buffer already holds."""
        weights = object.__new__(cls)
        weights._describe(format, shape, device, buffer)
        return weights

    @staticmethod
    def bytes_needed(format: Format, shape: tuple[int, ...], device: object) -> int:
        return _Layout.of(open_device(device).target.lower(format), shape).size

    def _describe(self, format: Format, shape: tuple[int, ...], device: object, buffer: Buffer | None) -> None:
        self.format, self.device = format, open_device(device)
        self.decoder = self.device.target.lower(format)
        self.shape, (self.rows, self.columns), self._layout = shape, shape[-2:], _Layout.of(self.decoder, shape)
        if buffer and buffer.size != self._layout.size:
            raise Error(f"{self} take {self._layout.size} bytes, not {buffer.size}")
        with self.device:
            self.buffer = buffer or self.device.allocate(self._layout.size)
        self.matrix, self.description = self._matrix(0), (format, shape)

    def _matrix(self, index: int, first_row: int = 0) -> Any:
        """The struct Matrix, from one matrix of a stack on, and in it from a row on that begins a strip."""
        layout, start = self._layout, self.buffer.pointer
        whole = MATRIX(tiles=start, row_scales=start + layout.row_scales_at)
        return from_strip(whole, index * layout.strips + first_row // TILE_ROWS, self.decoder, self.columns)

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
            for rows, slab, arguments in self._slabs(packed, repack_for(self.decoder).to_rows):
                self.device.repack(arguments, to_tiles=False)
                self.device.download(slab, rows)
            headers = np.empty_like(packed[..., : self.format.header.size], order="C")
            if headers.size:
                self.device.download(self.buffer.pointer + self._layout.headers_at, headers)
        packed[..., : self.format.header.size] = headers
        return packed.reshape(*self.shape[:-1], -1)

    def dequantize(self, dtype: Any = "float32") -> Array:
        """The weights as a NumPy array, decoded on the device."""
        values = np.empty((self._layout.matrices, self.rows, self.columns), type_name(dtype))
        with self.device:
            out = self.device.allocate(values[0].nbytes)
            for index, matrix in enumerate(values):
                launcher, struct = self.decoding(index, range(self.rows), values.dtype.name)
                launcher.run([struct], struct, [out.pointer], scratch=0, stream=0)
                self.device.download(out.pointer, matrix)
        return values.reshape(self.shape)

    def decoding(self, index: int, rows: range, dtype: str) -> tuple[Launcher, Any]:
        """The launcher and the struct Matrix that decode a run of one matrix's rows, which begins with a strip."""
        return _decoding(self.device, self.format, len(rows), self.columns, dtype), self._matrix(index, rows.start)

    def _row_scales(self, headers: Array) -> Array:
        """Each row's factor, and room for its gain."""
        scales = np.ones((self._layout.matrices, TILE_ROWS * self._layout.strips, 2), np.float32)
        if self.decoder.row_factor:
            raws = gather(self.format.header, headers.reshape(-1, self.format.header.size))
            values = {name: self.format.fields[name].value(raw) for name, raw in raws.items()}
            scales[:, : self.rows, 0] = self.format.evaluate(self.decoder.row_factor, values).reshape(-1, self.rows)
        return scales

    def _slabs(self, matrices: Array, byte_map: ByteMap) -> Iterator[tuple[Array, int, Any]]:
        """Runs of whole strips: their packed rows, a place for those on the device, and the repack's arguments."""
        spec, period, row_bytes = self.format, repack_for(self.decoder).period, matrices.shape[-1]
        step = TILE_ROWS * max(1, _SLAB_BYTES // (TILE_ROWS * row_bytes))
        staging = _staging.get() or _Staging()
        slab = staging.slab(self.device, min(step, self.rows) * row_bytes)
        outputs, terms = staging.outputs_and_terms(self.device, byte_map)
        arguments = REPACK(
            packed=slab.pointer,
            outputs=outputs.pointer,
            terms=terms.pointer,
            strip_bytes=self._layout.strip_bytes,
            output_count=len(byte_map.outputs),
            periods=divide_up(self.columns, period),
            header_bytes=spec.header.size,
            body_bytes=row_bytes - spec.header.size,
            period_bytes=period // spec.block * spec.storage.size,
            period_tile_bytes=period // TILE_COLUMNS * self.decoder.tile.size,
        )
        for index, matrix in enumerate(matrices):
            for first in range(0, self.rows, step):
                rows = matrix[first : first + step]
                arguments.tiles = self._matrix(index, first).tiles
                arguments.rows = len(rows)
                yield rows, slab.pointer, arguments
        self.device.synchronize()
