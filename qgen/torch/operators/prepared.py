"""A linear layer's product, and the decoding for its backward pass, on a GPU and with as little Python as can be.

The first call with some weights and a layout of the inputs is checked and planned as any other. It leaves a launch
ready, and later calls only write their pointers into that.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgen.codegen.errors import Error
from qgen.runtime import operations
from qgen.runtime.arrays import Torch, type_name
from qgen.runtime.device import Buffer, Device
from qgen.runtime.launcher import Launcher
from qgen.runtime.weights import Weights
from qgen.torch.operators.keys import FORMATS

_MOST_READY = 8192
_TENSORS = Torch()


class _Ready(NamedTuple):
    device: Device
    stream: int
    struct: Any  # a Product that holds the weights
    launch: Callable[[], None]
    scratch_bytes: int
    result_shape: tuple[int, ...]


_ready: dict[tuple[object, ...], _Ready] = {}  # a thread takes one out while it fills and launches it


def weights_in(data: Tensor, format: str, shape: tuple[int, ...]) -> Weights:
    return _weights(data.data_ptr(), data.shape, data.get_device(), format, shape)


@lru_cache(maxsize=8192)
def _weights(pointer: int, size: tuple[int, ...], ordinal: int, key: str, shape: tuple[int, ...]) -> Weights:
    """It owns no memory, so it is harmless once its tensor is gone."""
    if len(size) != 1:
        raise Error("the weights are on a GPU, but were not moved there by their layer's .to()")
    return Weights.in_buffer(FORMATS[key], shape, f"cuda:{ordinal}", Buffer(pointer, size[0]))


def linear(x: Tensor, data: Tensor, format: str, shape: tuple[int, ...], bias: Tensor | None) -> Tensor:
    """x @ W.T + bias, for tensors that torch does not negate lazily."""
    x_pointer = x.data_ptr()
    of_bias = None if bias is None else (bias.shape, bias.stride(), bias.dtype, bias.get_device(), bias.data_ptr() & 15)
    of_x = x.shape, x.stride(), x.dtype, x.get_device(), x_pointer & 15
    key = data.data_ptr(), data.numel(), format, shape, of_x, of_bias
    ready = _ready.pop(key, None)
    if ready is None or not _fits_this_thread(ready):
        weights = weights_in(data, format, shape)
        launcher, y_shape = operations.plain_launcher(x, weights, bias)
        if not (launcher and launcher.takes_pointers_as_they_are and weights.device.is_current()):
            return operations.matmul(x, weights, bias=bias)
        ready = _made_ready(launcher, weights, weights.matrix, y_shape)
    device, stream, struct, launch, scratch_bytes, y_shape = ready
    y = x.new_empty(*y_shape)
    struct.x, struct.y = x_pointer, y.data_ptr()
    if bias is not None:
        struct.bias = bias.data_ptr()
    if scratch_bytes:
        struct.scratch = scratch = _TENSORS.take_scratch(device, scratch_bytes, stream)
        try:
            launch()
        finally:
            _TENSORS.release_scratch(device, scratch, stream)
    else:
        launch()
    _ready[key] = ready
    return y


def decoded(data: Tensor, format: str, shape: tuple[int, ...], expert: int, rows: range, dtype: torch.dtype) -> Tensor:
    """A run of one matrix's rows, which begins with a strip."""
    key = data.data_ptr(), data.numel(), format, shape, expert, rows, dtype
    ready = _ready.pop(key, None)
    if ready is None or not _fits_this_thread(ready):
        weights = weights_in(data, format, shape)
        if not weights.device.is_current():
            if torch.cuda.current_device() == weights.device.ordinal:
                weights.device.adopt_thread()  # autograd's thread starts without a context, and cuBLAS would warn
            with weights.device:
                return decoded(data, format, shape, expert, rows, dtype)
        launcher, matrix = weights.decoding(expert, rows, type_name(dtype))
        ready = _made_ready(launcher, weights, matrix, (len(rows), weights.columns))
    values = data.new_empty(*ready.result_shape, dtype=dtype)
    ready.struct.y = values.data_ptr()
    ready.launch()
    _ready[key] = ready
    return values


def _fits_this_thread(ready: _Ready) -> bool:
    return ready.device.is_current() and ready.stream == _TENSORS.current_stream(ready.device)


def _made_ready(launcher: Launcher, weights: Weights, matrix: Any, result_shape: tuple[int, ...]) -> _Ready:
    if len(_ready) >= _MOST_READY:
        _ready.clear()
    stream = _TENSORS.current_stream(weights.device)
    return _Ready(weights.device, stream, *launcher.for_matrix(matrix, stream), launcher.scratch_bytes, result_shape)
