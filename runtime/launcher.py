"""Launches a plan's kernels on given arrays. All that is the same from call to call is worked out once."""

import math
import struct
from collections.abc import Sequence

from qgen.codegen.cuda import kernels
from qgen.codegen.errors import Error
from qgen.codegen.language.spec import Spec
from qgen.runtime.arguments import ACTIVATIONS, MAX_DIMENSIONS, TYPES, Gather, Product, divisor
from qgen.runtime.arrays import Kind, Layout
from qgen.runtime.device import Device
from qgen.runtime.plans import Launch, Plan, divide_up, round_up
from qgen.runtime.weights import Weights

_POINTERS = struct.Struct("10Q")  # the start of a Product


class Launcher:
    """The inputs are x, ids, bias and gate_bias, in this order. An absent one has no layout, and the pointer 0."""

    def __init__(
        self,
        device: Device,
        spec: Spec,
        plan: Plan,
        dtype: str,
        layouts: Sequence[Layout | None],
        activation: str | None = None,
    ) -> None:
        (x, ids, *_), shape = layouts, plan.shape
        self._device, self._steps = device, device.bind(spec, plan.launches)
        self._arguments = Product(
            **{name: getattr(plan, name) for name in ("token_scales_at", "partials_at", "routes_at")},
            **{name: getattr(plan, name) for name in ("tile_tokens", "stages", "early")},
            **{name: divisor(getattr(plan, name)) for name in ("splits", "shares", "teams")},
            **{name: getattr(shape, name) for name in ("rows", "columns", "tokens", "experts")},
            token_tiles=shape.token_tiles(plan.tile_tokens),
            type=TYPES[dtype],
            activation=ACTIVATIONS[activation] if activation else 0,
            id_bytes=ids.item_bytes if ids else 0,
        )
        # An input that the kernels cannot read where it lies is copied to scratch memory first.
        self._copies: list[tuple[int, Layout, int]] = []
        self._scratch_bytes = plan.scratch_bytes
        for index, layout in enumerate(layouts):
            if layout and not (_token_stride(layout) is not None if index == 0 else _is_contiguous(layout)):
                at = round_up(self._scratch_bytes, 256)
                self._copies.append((index, layout, at))
                self._scratch_bytes = at + math.prod(layout.shape) * layout.item_bytes
        if x:
            stride = _token_stride(x)
            self._arguments.x_stride = shape.columns * x.item_bytes if stride is None else stride
            self._arguments.sharing = divisor(shape.tokens // math.prod(x.shape[:-1]))

    def __call__(self, weights: Weights, gate: Weights, inputs: Sequence[int], y: int, stream: int, kind: Kind) -> None:
        """Without an activation, `gate` is not read."""
        device, arguments = self._device, Product.from_buffer_copy(self._arguments)
        scratch, _owner = kind.take_scratch(device, self._scratch_bytes, stream) if self._scratch_bytes else (0, None)
        try:
            for index, layout, at in self._copies:
                _gather(device, inputs[index], layout, scratch + at, stream)
                inputs = [*inputs[:index], scratch + at, *inputs[index + 1 :]]
            _POINTERS.pack_into(arguments, 0, *weights.pointers, *gate.pointers, *inputs, y, scratch)
            device.launch(self._steps, arguments, stream)
        finally:
            if scratch:
                kind.release_scratch(device, scratch, stream)


def _even_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The bytes from one item to the next, if that is the same throughout. 0 for a single item."""
    stride, count = 0, 1
    for length, step in zip(shape[::-1], strides[::-1], strict=True):
        if length > 1:
            if count > 1 and step != stride * count:
                return None
            stride, count = stride if count > 1 else step, count * length
    return stride


def _is_contiguous(layout: Layout) -> bool:
    wanted = layout.item_bytes if math.prod(layout.shape) > 1 else 0
    return _even_stride(layout.shape, layout.strides) == wanted and layout.phase % layout.item_bytes == 0


def _token_stride(x: Layout) -> int | None:
    """The bytes from one token to the next, if each is contiguous and aligned to 16 and they are evenly spaced."""
    stride = _even_stride(x.shape[:-1], x.strides[:-1])
    return None if stride is None or stride % 16 or x.phase or x.strides[-1] != x.item_bytes else stride


def _gather(device: Device, source: int, layout: Layout, target: int, stream: int) -> None:
    axes = [(length, step) for length, step in zip(layout.shape, layout.strides, strict=True) if length > 1] or [(1, 0)]
    if len(axes) > MAX_DIMENSIONS:
        raise Error(f"an array that is not contiguous can have {MAX_DIMENSIONS} dimensions, not {len(axes)}")
    count = math.prod(layout.shape)
    arguments = Gather(source, target, count, *zip(*axes, strict=True), len(axes), layout.item_bytes)
    device.run(None, (Launch(kernels.GATHER, divide_up(count, 256)),), arguments, stream)
