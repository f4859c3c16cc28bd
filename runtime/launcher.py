"""Launches a plan on given arrays. All that is the same from call to call is worked out once."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from qgen.codegen.arguments import ACTIVATION, DIVISOR, GATHER, MAX_DIMENSIONS, OPERANDS, PRODUCT, TYPE, Axes, divisor
from qgen.codegen.errors import Error
from qgen.runtime.arrays import Kind, Layout
from qgen.runtime.device import Device
from qgen.runtime.problem import Plan, Problem, round_up

_DIVISORS = {member.name for member in PRODUCT.members if member.type is DIVISOR}
_PLAIN = {"x", "ids", "norm", "y"}  # the operands that do not concern the epilogue


class _Call(NamedTuple):
    """A copy of a launcher's structs, and what launches with them."""

    stream: int
    structs: list[tuple[Any, list[tuple[int, str, int]]]]  # each segment's, with its shifts
    launch: Callable[[], None]


class Launcher:
    """`layouts` are those of the operands that are present, y among them, by their names.

    An operand that the kernels cannot read where it lies, or that is named in `copied`, is first copied to scratch
    memory. `members` are further ones of the struct Product.
    """

    def __init__(
        self, device: Device, plan: Plan, layouts: Mapping[str, Layout], copied: Collection[str] = (), **members: float
    ) -> None:
        self.plan, self.scratch_bytes, self._device, self._bound = plan, plan.scratch_bytes, device, device.bind(plan)
        self._copies: list[tuple[int, Layout, int]] = []
        used = dict(layouts)
        for index, (name, layout) in enumerate(layouts.items()):
            if name in copied or not is_readable(name, layout):
                at = round_up(self.scratch_bytes, 256)
                self._copies.append((index, layout, at))
                self.scratch_bytes = at + math.prod(layout.shape) * layout.item_bytes
                used[name] = Layout.contiguous(layout.shape, layout.dtype)
        problem = with_layouts(plan.problem, layouts)
        assert problem == plan.problem or not plan.problem.dtypes, "the plan's kernels may be compiled for other arrays"
        firsts = list(accumulate((segment.rows for segment in plan.problem.segments[:-1]), initial=0))
        parts = [_product(problem, index, {**own, **members}, used) for index, own in enumerate(plan.members)]
        self._arguments = (PRODUCT.ctype * len(parts))(*parts)
        # For each segment: each pointer's place among the pointers, its name, and what the segment adds to it.
        self._shifts = [
            [(at, name, first * layout.item_bytes * _has_rows(name)) for at, (name, layout) in enumerate(used.items())]
            + [(len(used), "scratch", own.get("scratch", 0))]
            for first, own in zip(firsts, plan.members, strict=True)
        ]
        self._idle: list[_Call] = []  # a thread takes one out while it fills and launches it

    def __call__(self, matrices: Sequence[Any], gate: Any, pointers: list[int], stream: int, kind: Kind) -> None:
        """Takes scratch memory from the arrays' library."""
        if not self.scratch_bytes:
            return self.run(matrices, gate, pointers, 0, stream)
        scratch = kind.take_scratch(self._device, self.scratch_bytes, stream)
        try:
            self.run(matrices, gate, pointers, scratch, stream)
        finally:
            kind.release_scratch(self._device, scratch, stream)

    def run(self, matrices: Sequence[Any], gate: Any, pointers: list[int], scratch: int, stream: int) -> None:
        """`matrices` and `gate` are Matrix structs, and the pointers are in the order of their layouts."""
        pointers = [*pointers, scratch]
        for index, layout, at in self._copies:
            copy_contiguous(self._device, pointers[index], layout, scratch + at, stream)
            pointers[index] = scratch + at
        try:
            call = self._idle.pop()
        except IndexError:
            call = self._new_call(stream)
        if call.stream != stream:
            call = self._new_call(stream)
        for segment, (struct, shifts) in enumerate(call.structs):
            struct.weights, struct.gate = matrices[segment], gate
            for index, name, shift in shifts:
                setattr(struct, name, pointers[index] + shift)
        call.launch()
        self._idle.append(call)

    @property
    def takes_pointers_as_they_are(self) -> bool:
        return not self._copies and len(self._shifts) == 1 and not any(shift for *_, shift in self._shifts[0])

    def for_matrix(self, matrix: Any, stream: int) -> tuple[Any, Callable[[], None]]:
        """If it takes pointers as they are: a struct into which the caller writes them, and what launches it."""
        _, ((struct, _),), launch = self._new_call(stream)
        struct.weights = struct.gate = matrix
        return struct, launch

    def _new_call(self, stream: int) -> _Call:
        arguments = type(self._arguments).from_buffer_copy(self._arguments)  # its items keep it alive
        structs = list(zip(arguments, self._shifts, strict=True))
        return _Call(stream, structs, self._device.launching(self._bound, arguments, stream))


def is_readable(name: str, layout: Layout) -> bool:
    """Whether the kernels can use an operand where it lies."""
    axes = OPERANDS[name].axes
    if axes in (Axes.X, Axes.COLUMNS):
        stride = _token_stride(layout)
        return stride is not None and stride % 16 == 0 == layout.phase
    if axes is Axes.Y:
        stride = _token_stride(layout)
        return stride is not None and stride % layout.item_bytes == 0 and abs(stride) < 1 << 30
    return _is_contiguous(layout)


def _has_rows(name: str) -> bool:
    return OPERANDS[name].axes in (Axes.ROWS, Axes.Y)


def with_layouts(problem: Problem, layouts: Mapping[str, Layout]) -> Problem:
    """The problem with what its operands' layouts tell, which a back end may compile into its kernels."""
    starts = [segment.rows for segment in problem.segments]
    for name, layout in layouts.items():
        if OPERANDS[name].axes is Axes.Y:
            starts += [(_token_stride(layout) or 0) // layout.item_bytes, layout.phase // layout.item_bytes]
    return problem._replace(
        dtypes=tuple(sorted((name, layout.dtype) for name, layout in layouts.items())),
        is_ragged=any(start % 4 for start in starts),
        shares_inputs="x" in layouts and math.prod(layouts["x"].shape[:-1]) != problem.tokens,
    )


def members_given(problem: Problem, segment: int) -> dict[str, int]:
    """The members of a segment's struct that follow from a problem whose dtypes are known."""
    dtypes = dict(problem.dtypes)
    numbers = {name: getattr(problem, name) for name in ("columns", "tokens", "experts", "top_k", "is_ragged")}
    numbers["rows"], numbers["sharing"] = problem.segments[segment].rows, problem.sharing
    numbers["type"] = own_type = TYPE.values.index(dtypes.get("x", dtypes["y"]))
    numbers["activation"] = ACTIVATION.values.index(problem.activation or "ungated")
    numbers["id_bytes"] = {"int32": 4, "int64": 8, None: 0}[dtypes.get("ids")]
    typed = [name for name in dtypes if OPERANDS[name].has_own_type]
    return numbers | {f"{name}_type": TYPE.values.index(dtypes[name]) ^ own_type for name in typed}


def _product(problem: Problem, segment: int, members: Mapping[str, float], layouts: Mapping[str, Layout]) -> Any:
    """One segment's struct, with all but its pointers."""
    numbers: dict[str, Any] = {**members_given(problem, segment), **members}
    numbers["is_plain"] = set(layouts) <= _PLAIN and not problem.activation and not problem.is_ragged
    for name, layout in layouts.items():
        if OPERANDS[name].axes is Axes.Y:
            numbers[f"{name}_gap"] = (_token_stride(layout) or 0) // layout.item_bytes - numbers["rows"]
    if x := layouts.get("x"):
        numbers["x_stride"] = _token_stride(x)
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


def _token_stride(layout: Layout) -> int | None:
    """The bytes from one token to the next, if each is contiguous and they are evenly spaced."""
    is_contiguous = _is_contiguous(layout._replace(shape=layout.shape[-1:], strides=layout.strides[-1:]))
    return _even_stride(layout.shape[:-1], layout.strides[:-1]) if is_contiguous else None


def copy_contiguous(device: Device, source: int, layout: Layout, target: int, stream: int) -> None:
    axes = [(length, step) for length, step in zip(layout.shape, layout.strides, strict=True) if length > 1] or [(1, 0)]
    if len(axes) > MAX_DIMENSIONS:
        raise Error(f"an array that is not contiguous can have {MAX_DIMENSIONS} dimensions, not {len(axes)}")
    shape, strides = zip(*axes, strict=True)
    sizes = {"count": math.prod(shape), "dimensions": len(axes), "item_bytes": layout.item_bytes}
    device.gather(GATHER(source=source, target=target, shape=shape, strides=strides, **sizes), stream)
