"""The kinds of array that qgen takes: where their data lies, and how to make a result of the same kind."""

import math
import sys
from abc import ABC, abstractmethod
from functools import cache, lru_cache
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np

from qgen.codegen.arguments import FLOAT_TYPES
from qgen.codegen.errors import Error
from qgen.runtime.device import Device


def type_name(dtype: Any) -> str:
    """One of FLOAT_TYPES, for its name or a NumPy or torch dtype."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in FLOAT_TYPES:
        raise Error(f"weights can be decoded to {', '.join(FLOAT_TYPES)}, not to {name}")
    return name


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes
    dtype: str
    item_bytes: int
    phase: int = 0  # the address, modulo 16

    @staticmethod
    @lru_cache(maxsize=4096)
    def contiguous(shape: tuple[int, ...], dtype: str) -> "Layout":
        item_bytes = np.dtype(dtype).itemsize
        return Layout(
            shape, tuple(item_bytes * math.prod(shape[n + 1 :]) for n in range(len(shape))), dtype, item_bytes
        )

    def extent(self, pointer: int) -> tuple[int, int]:
        """The first byte of an array that is not empty, and the one after its last."""
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        return pointer + sum(min(n, 0) for n in reaches), pointer + sum(max(n, 0) for n in reaches) + self.item_bytes

    @property
    def overlaps_itself(self) -> bool:
        """For evenly spaced tokens: whether two items share bytes."""
        begin, end = self.extent(0)
        return end - begin < math.prod(self.shape) * self.item_bytes


View = tuple[int, Layout, object]  # the pointer on the device, the layout, and what keeps the memory alive


class Kind(ABC):
    name: str

    @abstractmethod
    def view(self, array: Any, device: Device) -> View: ...

    @abstractmethod
    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, device: Device) -> tuple[Any, int]:
        """A contiguous result and its pointer. `like` is x, which has this dtype, or an array of ids."""

    def finish(self, result: Any, device: Device) -> Any:
        return result

    def is_writable(self, array: Any) -> bool:
        return True

    def written(self, array: Any, pointer: int, device: Device) -> Any:
        """The user's array, after kernels have written to its view."""
        return array

    def stream(self, device: Device, given: Any) -> int:
        if given is not None:
            raise Error(f"`stream` is for PyCUDA arrays; {self.name} arrays use their library's current stream")
        return self.current_stream(device)

    def current_stream(self, device: Device) -> int:
        return 0

    def take_scratch(self, device: Device, size: int, stream: int) -> int:
        return device.take_scratch(size, stream)

    def release_scratch(self, device: Device, pointer: int, stream: int) -> None:
        device.release_scratch(pointer, stream)

    def _ordinal(self, device: Device) -> int:
        if device.ordinal is None:
            raise Error(f"{device.name} takes NumPy arrays, not {self.name} ones")
        return device.ordinal

    def _misplaced(self, place: object, device: Device) -> Error:
        return Error(f"the {self.name} array is on {place}, but the weights are on {device.name}")


@lru_cache(maxsize=4096)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any], phase: int) -> Layout:
    if not dtype.isnative:
        raise Error("an array on a GPU must be little-endian")
    return Layout(shape, strides, dtype.name, dtype.itemsize, phase)


class NumPy(Kind):
    """Copied to the device and back."""

    name = "NumPy"

    def view(self, array: Any, device: Device) -> View:
        if array.dtype.hasobject:
            raise Error("an array of Python objects cannot go to a GPU")
        array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        buffer = device.to_device(array)
        return buffer.pointer, _layout(array.shape, array.strides, array.dtype, 0), buffer

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, device: Device) -> tuple[Any, int]:
        array = np.empty(shape, dtype)
        buffer = device.allocate(array.nbytes)
        return (array, buffer), buffer.pointer

    def finish(self, result: Any, device: Device) -> Any:
        array, buffer = result
        device.download(buffer.pointer, array)
        return array

    def is_writable(self, array: Any) -> bool:
        return bool(array.flags.writeable)

    def written(self, array: Any, pointer: int, device: Device) -> Any:
        device.download(pointer, values := np.empty(array.shape, array.dtype.newbyteorder("=")))
        array[...] = values
        return array


@lru_cache(maxsize=4096)
def _torch_layout(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, phase: int) -> Layout:
    name, size = str(dtype).removeprefix("torch."), dtype.itemsize
    return Layout(tuple(shape), tuple(size * stride for stride in strides), name, size, phase)


class Torch(Kind):
    """The public forms of the `_C` calls take about 5 us each."""

    name = "torch"

    def __init__(self) -> None:
        self.torch: Any = sys.modules["torch"]

    def view(self, array: Any, device: Device) -> View:
        if array.get_device() != device.ordinal or not array.is_cuda:
            raise self._misplaced(array.device, device)
        if array.requires_grad and self.torch.is_grad_enabled():
            raise Error("this function does not record gradients; call it under torch.no_grad(), or detach its inputs")
        if array.is_neg():  # a flag stands for the negation, and the bytes have the other sign
            array = array.resolve_neg()
        pointer = array.data_ptr()
        return pointer, _torch_layout(array.shape, array.stride(), array.dtype, pointer & 15), array

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, device: Device) -> tuple[Any, int]:
        # Naming the dtype takes a microsecond, and so does passing the lengths as one tuple.
        if like.dtype is getattr(self.torch, dtype) and shape:
            result = like.new_empty(*shape)
        else:
            result = like.new_empty(shape, dtype=getattr(self.torch, dtype))
        return result, result.data_ptr()

    def is_writable(self, array: Any) -> bool:
        return not array.is_neg()

    def written(self, array: Any, pointer: int, device: Device) -> Any:
        self.torch.autograd.graph.increment_version(array)  # so that a gradient that needs its old values is refused
        return array

    def current_stream(self, device: Device) -> int:
        ordinal = self._ordinal(device)  # first, since a torch without CUDA lacks the function
        stream: int = self.torch._C._cuda_getCurrentRawStream(ordinal)
        return stream

    def take_scratch(self, device: Device, size: int, stream: int) -> int:
        """torch books raw memory to its current GPU, which need not be this one."""
        if self.torch._C._cuda_getDevice() == device.ordinal:
            return int(self.torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream))
        return int(self.torch.cuda.caching_allocator_alloc(size, device.ordinal, stream))

    def release_scratch(self, device: Device, pointer: int, stream: int) -> None:
        self.torch._C._cuda_cudaCachingAllocator_raw_delete(pointer)


class CuPy(Kind):
    name = "CuPy"

    def __init__(self) -> None:
        self.cupy: Any = sys.modules["cupy"]

    def view(self, array: Any, device: Device) -> View:
        memory = array.data
        if memory.device_id != device.ordinal:
            raise self._misplaced(f"cuda:{memory.device_id}", device)
        return memory.ptr, _layout(array.shape, array.strides, array.dtype, memory.ptr & 15), array

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, device: Device) -> tuple[Any, int]:
        result = self.cupy.ndarray(shape, dtype)
        return result, result.data.ptr

    def current_stream(self, device: Device) -> int:
        stream: int = self.cupy.cuda.get_current_stream(self._ordinal(device)).ptr
        return stream


class PyCuda(Kind):
    """PyCUDA has no current stream, so the caller names one."""

    name = "PyCUDA"

    def view(self, array: Any, device: Device) -> View:
        pointer = int(array.gpudata or 0)
        if pointer and not device.owns(pointer):
            raise Error("the PyCUDA array and the weights are in different CUDA contexts; make the context first")
        return pointer, _layout(array.shape, array.strides, array.dtype, pointer & 15), array

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, device: Device) -> tuple[Any, int]:
        with device.allocating():
            result = type(like)(shape, np.dtype(dtype), allocator=like.allocator)
        return result, int(result.gpudata or 0)

    def stream(self, device: Device, given: Any) -> int:
        self._ordinal(device)
        return int(getattr(given, "handle", given) or 0)


_KINDS: dict[str, type[Kind]] = {
    "numpy.ndarray": NumPy,
    "torch.Tensor": Torch,
    "cupy.ndarray": CuPy,
    "pycuda.GPUArray": PyCuda,
}


def kind_of(array: object) -> Kind:
    array_type: Any = type(array)
    return _kind_of_type(array_type)


@cache
def _kind_of_type(array_type: type) -> Kind:
    base: Any
    for base in array_type.__mro__:
        if kind := _KINDS.get(f"{base.__module__.partition('.')[0]}.{base.__name__}"):
            return kind() if base is array_type else _kind_of_type(base)
    raise Error(f"qgen takes NumPy, torch, CuPy and PyCUDA arrays, not {array_type.__name__}")
