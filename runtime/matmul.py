"""y = x @ W.T"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from qgen.codegen.cuda import kernels
from qgen.codegen.errors import Error
from qgen.runtime.arguments import MAX_DIMENSIONS, TYPES, Gather, Product
from qgen.runtime.arrays import View, kind_of
from qgen.runtime.device import Device
from qgen.runtime.plans import Launch, Plan, Shape, divide_up, round_up
from qgen.runtime.rules import plan_for
from qgen.runtime.weights import MAX_LENGTH, Weights

ArrayT = TypeVar("ArrayT")
ScratchSource = Callable[[Device, int, int], AbstractContextManager[int]]


def matmul(x: ArrayT, weights: Weights, *, stream: Any = None) -> ArrayT:
    """x @ W.T, from [..., columns] to [..., rows], in x's dtype and kind of array.

    torch and CuPy arrays are multiplied on their library's current stream, and PyCUDA arrays on `stream`.
    """
    if not isinstance(weights, Weights):
        raise Error(f"matmul's second argument is a qgen.Weights, not {type(weights).__name__}")
    if len(weights.shape) != 2:
        raise Error(f"matmul takes one matrix, not weights of shape {list(weights.shape)}")
    kind, device = kind_of(type(x)), weights.device
    with device:
        handle = kind.stream(device, stream)
        view = kind.view(x, device)
        tokens = _count_tokens(view, weights.columns)
        result, y = kind.empty(x, (*view.shape[:-1], weights.rows), device)
        if tokens:
            plan = plan_for(device.gpu, weights.decoder, Shape(weights.rows, weights.columns, tokens))
            run_plan(plan, weights, view, y, handle, kind.scratch)
        finished: ArrayT = kind.finish(result, device)
    return finished


def run_plan(plan: Plan, weights: Weights, x: View, y: int, stream: int, scratch: ScratchSource) -> None:
    """Launches a product. x is copied first if the kernels cannot read it where it lies."""
    device, tokens, item = weights.device, math.prod(x.shape[:-1]), 4 if x.dtype == "float32" else 2
    stride = _token_stride(x, item)
    arguments = Product(
        *(weights.tiles, weights.row_scales, x.pointer, y, 0, 0, 0, stride or 0),
        *(weights.rows, weights.columns, tokens, TYPES[x.dtype], plan.splits, plan.tile_tokens, plan.stages, plan.prefetch),
    )
    copy_bytes = round_up(tokens * weights.columns * item, 256) if stride is None else 0
    if not copy_bytes + plan.scratch_bytes:
        device.run(weights.format, plan.launches, arguments, stream)
        return
    with scratch(device, copy_bytes + plan.scratch_bytes, stream) as memory:
        if copy_bytes:
            _gather(device, x, item, memory, stream)
            arguments.x, arguments.x_stride = memory, weights.columns * item
        arguments.prepared = start = memory + copy_bytes
        arguments.token_scales, arguments.partials = start + plan.token_scales_at, start + plan.partials_at
        device.run(weights.format, plan.launches, arguments, stream)


def _count_tokens(x: View, columns: int) -> int:
    if x.dtype not in TYPES:
        raise Error(f"x must be float32, float16 or bfloat16, not {x.dtype}")
    if x.shape[-1:] != (columns,):
        raise Error(f"the weights have {columns} columns, but x has the shape {list(x.shape)}")
    tokens = math.prod(x.shape[:-1])
    if tokens > MAX_LENGTH:
        raise Error(f"x has {tokens} tokens; the limit is {MAX_LENGTH}")
    return tokens


def _token_stride(x: View, item: int) -> int | None:
    """The bytes from one token to the next, if each is contiguous and aligned to 16 and they are evenly spaced."""
    if x.strides[-1] != item or x.pointer % 16:
        return None
    stride, tokens = 0, 1
    for length, step in zip(x.shape[-2::-1], x.strides[-2::-1], strict=True):
        if length > 1:
            if tokens > 1 and step != stride * tokens:
                return None
            stride, tokens = stride if tokens > 1 else step, tokens * length
    return None if stride % 16 else stride


def _gather(device: Device, x: View, item: int, target: int, stream: int) -> None:
    axes = [(length, step) for length, step in zip(x.shape, x.strides, strict=True) if length > 1]
    if len(axes) > MAX_DIMENSIONS:
        raise Error(f"an array that is not contiguous can have {MAX_DIMENSIONS} dimensions, not {len(axes)}")
    count = math.prod(x.shape)
    arguments = Gather(x.pointer, target, count, *zip(*axes, strict=True), len(axes), item)
    device.run(None, (Launch(kernels.GATHER, divide_up(count, 256)),), arguments, stream)
