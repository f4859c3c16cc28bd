"""Launches a plan on given arrays. All that is the same from call to call is worked out once."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from qgen.codegen.arguments import ACTIVATION, DIVISOR, GATHER, MAX_DIMENSIONS, PRODUCT, TYPE, divisor
from qgen.codegen.errors import Error
from qgen.runtime.arrays import Kind, Layout
from qgen.runtime.device import Device
from qgen.runtime.problem import Plan, round_up

_DIVISORS = {member.name for member in PRODUCT.members if member.type is DIVISOR}


class Launcher:
    """`layouts` are those of the operands that are present, by their names. `dtype` is the result's."""

    def __init__(self, device: Device, plan: Plan, dtype: str, layouts: Mapping[str, Layout]) -> None:
        self._device, self._bound, self._names = device, device.bind(plan), tuple(layouts)
        self._arguments = _arguments(plan, dtype, layouts)
        # An operand that the kernels cannot read where it lies is copied to scratch memory first.
        self._copies: list[tuple[str, Layout, int]] = []
        self._scratch_bytes = plan.scratch_bytes
        for name, layout in layouts.items():
            if not (_token_stride(layout) is not None if name == "x" else _is_contiguous(layout)):
                at = round_up(self._scratch_bytes, 256)
                self._copies.append((name, layout, at))
                self._scratch_bytes = at + math.prod(layout.shape) * layout.item_bytes

    def __call__(self, weights: Any, gate: Any, operands: Sequence[int], y: int, stream: int, kind: Kind) -> None:
        """`weights` and `gate` are Matrix structs, and `operands` the pointers, in the order of their layouts."""
        device, arguments = self._device, PRODUCT.ctype.from_buffer_copy(self._arguments)
        arguments.weights, arguments.gate, arguments.y = weights, gate, y
        for name, pointer in zip(self._names, operands, strict=False):
            setattr(arguments, name, pointer)
        if not self._scratch_bytes:
            return device.launch(self._bound, arguments, stream)
        scratch, _owner = kind.take_scratch(device, self._scratch_bytes, stream)
        try:
            for name, layout, at in self._copies:
                _gather(device, getattr(arguments, name), layout, scratch + at, stream)
                setattr(arguments, name, scratch + at)
            arguments.scratch = scratch
            device.launch(self._bound, arguments, stream)
        finally:
            kind.release_scratch(device, scratch, stream)


def _arguments(plan: Plan, dtype: str, layouts: Mapping[str, Layout]) -> Any:
    """A Product with all but its pointers."""
    problem, x, ids = plan.problem, layouts.get("x"), layouts.get("ids")
    numbers = {name: getattr(problem, name) for name in ("rows", "columns", "tokens", "experts")} | dict(plan.members)
    numbers["type"], numbers["activation"] = (
        TYPE.values.index(dtype),
        ACTIVATION.values.index(problem.activation or "ungated"),
    )
    numbers["is_plain"] = set(layouts) == {"x"} and not problem.gated and problem.rows % 4 == 0
    if ids:
        numbers["id_bytes"] = ids.item_bytes
    if x:
        stride = _token_stride(x)
        numbers["x_stride"] = problem.columns * x.item_bytes if stride is None else stride
        numbers["sharing"] = problem.tokens // math.prod(x.shape[:-1])
    return PRODUCT(**{name: divisor(number) if name in _DIVISORS else number for name, number in numbers.items()})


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
    shape, strides = zip(*axes, strict=True)
    sizes = {"count": math.prod(shape), "dimensions": len(axes), "item_bytes": layout.item_bytes}
    device.gather(GATHER(source=source, target=target, shape=shape, strides=strides, **sizes), stream)
