"""The kinds of array that `matmul` takes: where their data lies, and how to make a result of the same kind."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from qgen.codegen.errors import Error
from qgen.runtime.device import Device


class View(NamedTuple):
    """An array on the device. `owner` keeps its memory alive."""

    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes
    dtype: str
    owner: Any


class Kind(ABC):
    name: str

    @abstractmethod
    def view(self, array: Any, device: Device) -> View: ...

    @abstractmethod
    def empty(self, like: Any, shape: tuple[int, ...], device: Device) -> tuple[Any, int]:
        """A contiguous result and its pointer."""

    def finish(self, result: Any, device: Device) -> Any:
        return result

    def stream(self, device: Device, given: Any) -> int:
        if given is not None:
            raise Error(f"`stream` is for PyCUDA arrays; {self.name} arrays use their library's current stream")
        return self.current_stream(device)

    def current_stream(self, device: Device) -> int:
        return 0

    def scratch(self, device: Device, size: int, stream: int) -> AbstractContextManager[int]:
        return device.scratch(size, stream)

    def _ordinal(self, device: Device) -> int:
        if (ordinal := getattr(device, "ordinal", None)) is None:
            raise Error(f"the emulator takes NumPy arrays, not {self.name} ones")
        return int(ordinal)

    def _expect(self, place: str, device: Device) -> None:
        if place != device.name:
            raise Error(f"the {self.name} array is on {place}, but the weights are on {device.name}")


class NumPy(Kind):
    """Copied to the device and back."""

    name = "NumPy"

    def view(self, array: Any, device: Device) -> View:
        if array.dtype.hasobject:
            raise Error("an array of Python objects cannot go to a GPU")
        array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        buffer = device.to_device(array)
        return View(buffer.pointer, array.shape, array.strides, array.dtype.name, buffer)

    def empty(self, like: Any, shape: tuple[int, ...], device: Device) -> tuple[Any, int]:
        array = np.empty(shape, like.dtype.newbyteorder("="))
        buffer = device.allocate(array.nbytes)
        return (array, buffer), buffer.pointer

    def finish(self, result: Any, device: Device) -> Any:
        array, buffer = result
        device.download(buffer.pointer, array)
        return array


class Torch(Kind):
    name = "torch"

    def __init__(self) -> None:
        self.torch: Any = sys.modules["torch"]

    def view(self, array: Any, device: Device) -> View:
        if array.get_device() != self._ordinal(device) or not array.is_cuda:
            self._expect(str(array.device), device)
        if array.requires_grad and self.torch.is_grad_enabled():
            raise Error("matmul does not record gradients; call it under torch.no_grad(), or detach x")
        size = array.element_size()
        strides = tuple([size * stride for stride in array.stride()])
        return View(array.data_ptr(), tuple(array.shape), strides, str(array.dtype)[len("torch.") :], array)

    def empty(self, like: Any, shape: tuple[int, ...], device: Device) -> tuple[Any, int]:
        result = like.new_empty(shape)
        return result, result.data_ptr()

    def current_stream(self, device: Device) -> int:
        return int(self.torch._C._cuda_getCurrentRawStream(self._ordinal(device)))  # the public call takes 5 us

    @contextmanager
    def scratch(self, device: Device, size: int, stream: int) -> Iterator[int]:
        memory = self.torch.empty(size, dtype=self.torch.uint8, device=self._ordinal(device))
        yield memory.data_ptr()


class CuPy(Kind):
    name = "CuPy"

    def __init__(self) -> None:
        self.cupy: Any = sys.modules["cupy"]

    def view(self, array: Any, device: Device) -> View:
        self._expect(f"cuda:{array.data.device_id}", device)
        return View(array.data.ptr, array.shape, array.strides, array.dtype.name, array)

    def empty(self, like: Any, shape: tuple[int, ...], device: Device) -> tuple[Any, int]:
        result = self.cupy.empty(shape, like.dtype)
        return result, result.data.ptr

    def current_stream(self, device: Device) -> int:
        return int(self.cupy.cuda.get_current_stream(self._ordinal(device)).ptr)


class PyCuda(Kind):
    """PyCUDA has no current stream, so the caller names one."""

    name = "PyCUDA"

    def view(self, array: Any, device: Device) -> View:
        from qgen.runtime.driver import check, cuda

        pointer = int(array.gpudata or 0)
        if pointer:
            context = check(cuda.cuPointerGetAttribute(cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT, pointer))
            if int(context) != int(check(cuda.cuCtxGetCurrent())):
                raise Error("the PyCUDA array and the weights are in different CUDA contexts; make the context first")
        return View(pointer, array.shape, array.strides, array.dtype.name, array)

    def empty(self, like: Any, shape: tuple[int, ...], device: Device) -> tuple[Any, int]:
        from qgen.runtime.driver import allowed_in_capture

        with allowed_in_capture():
            result = type(like)(shape, like.dtype, allocator=like.allocator)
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


@cache
def kind_of(array_type: type) -> Kind:
    for base in array_type.__mro__:
        if kind := _KINDS.get(f"{base.__module__.partition('.')[0]}.{base.__name__}"):
            return kind()
    raise Error(f"qgen takes NumPy, torch, CuPy and PyCUDA arrays, not {array_type.__name__}")
