"""The keys and values of a batch of sequences. It grows with the longest."""

from collections.abc import Callable

from qgen.codegen.step_arguments import TILE_PLACES
from qgen.codegen.targets.cuda.step_kernels import head_tile, padded_size
from qgen.runtime.cuda.backend import CudaBackend
from qgen.runtime.cuda.step.transformer import Transformer
from qgen.runtime.device import Buffer
from qgen.runtime.problem import round_up

_PLACES_AT_ONCE = 256


class Cache:
    """Float16 in `shape`. Places that hold nothing are zeros, since attention multiplies them by a weight of zero."""

    def __init__(
        self, device: CudaBackend, model: Transformer, sequences: int, allocate: Callable[[int], Buffer]
    ) -> None:
        self._device, self._allocate, self._size = device, allocate, model.head_size
        self._heads = sequences, len(model.layers), model.key_heads
        self.places, self.buffer = 0, Buffer(0, 0)

    @property
    def shape(self) -> tuple[int, ...]:
        """[sequence, layer, key head, tile, keys or values, unit, place in the tile, value in the unit]"""
        return *self._heads, self.places // TILE_PLACES, 2, padded_size(self._size) // 8, TILE_PLACES, 8

    @property
    def head_bytes(self) -> int:
        return self._head_bytes(self.places)

    def start_of(self, sequence: int) -> int:
        return self.buffer.pointer + sequence * self._heads[1] * self._heads[2] * self.head_bytes

    def reserve(self, places: int, stream: int) -> bool:
        """Makes room for so many in each sequence. Returns whether the cache has moved."""
        if places <= self.places:
            return False
        places = round_up(max(places, self.places * 5 // 4), _PLACES_AT_ONCE)
        heads, head_bytes = self._heads[0] * self._heads[1] * self._heads[2], self._head_bytes(places)
        buffer = self._allocate(heads * head_bytes)
        self._device.fill(buffer.pointer, 0, buffer.size, stream)
        if self.places:
            self._device.copy_rows(buffer.pointer, head_bytes, self.buffer.pointer, self.head_bytes, heads, stream)
        self.places, self.buffer = places, buffer
        return True

    def clear(self) -> None:
        self.places, self.buffer = 0, Buffer(0, 0)

    def _head_bytes(self, places: int) -> int:
        return places // TILE_PLACES * 2 * head_tile(self._size).bytes
