"""How the fused step, which knows only addresses, reaches torch's memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from qgen.codegen.arguments import MATRIX
from qgen.runtime.arrays import Layout, type_name
from qgen.runtime.cuda.backend import CudaBackend
from qgen.runtime.cuda.step.transformer import NO_ADDRESS, Array, Tiles
from qgen.runtime.device import Buffer
from qgen.runtime.devices import open_cuda_backend
from qgen.torch.operators.backends import Stored
from qgen.torch.packed import Packed


class Unfit(Exception):
    """Why the fused step cannot run a model."""


class Nowhere:
    """Gives shapes without addresses, which is enough to know a model's kernels."""

    def array(self, tensor: Tensor) -> Array:
        return Array(NO_ADDRESS, Layout.contiguous(tuple(tensor.shape), type_name(tensor.dtype)))

    def tiles(self, packed: Packed) -> Tiles:
        return Tiles(packed.format, packed.shape, MATRIX())


class Place(Nowhere):
    """One GPU."""

    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        self.backend: CudaBackend = open_cuda_backend(device)

    def array(self, tensor: Tensor) -> Array:
        if tensor.device != self.torch_device or not tensor.is_contiguous() or tensor.data_ptr() % 16:
            raise Unfit("a parameter is on another device, or is not contiguous")
        return super().array(tensor)._replace(pointer=tensor.data_ptr())

    def tiles(self, packed: Packed) -> Tiles:
        if packed.data.device != self.torch_device:
            raise Unfit("its layers are on several devices")
        return Tiles(packed.format, packed.shape, Stored(*packed.operands()).weights().matrix)

    def allocate(self, size: int) -> Buffer:
        with torch.inference_mode(False):
            memory = torch.empty(size, dtype=torch.uint8, device=self.torch_device)
        return Buffer(memory.data_ptr(), size, memory)

    def tensor(self, buffer: Buffer, dtype: torch.dtype) -> Tensor:
        assert isinstance(buffer.owner, Tensor)
        return buffer.owner.view(dtype)

    @contextmanager
    def current(self) -> Iterator[int]:
        """Gives torch's stream."""
        with torch.cuda.device(self.torch_device), self.backend:
            yield torch.cuda.current_stream().cuda_stream

    @contextmanager
    def aside(self) -> Iterator[int]:
        """Gives a stream that starts after the work of torch's. When the block ends, torch's waits for it."""
        own = torch.cuda.current_stream(self.torch_device)
        side = torch.cuda.Stream(self.torch_device)  # type: ignore[no-untyped-call]
        side.wait_stream(own)
        try:
            yield side.cuda_stream
        finally:
            own.wait_stream(side)


def place_of(model: Any) -> Place | None:
    return Place(model.device) if model.device.type == "cuda" else None
