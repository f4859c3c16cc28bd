"""Checks that a product's arrays fit its weights and each other, and states it as a `Problem`."""

import math
from numbers import Real
from typing import NamedTuple

from qgen.codegen.arguments import FLOAT_TYPES, MAX_EXPERTS, OPERANDS, Axes
from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.runtime.arrays import Layout
from qgen.runtime.launcher import is_readable, with_layouts
from qgen.runtime.problem import Problem, Segment
from qgen.runtime.weights import MAX_LENGTH

MAX_SEGMENTS = 8
MAX_NORMED_COLUMNS = 1 << 20  # a thread block keeps a number for each panel


class Signature(NamedTuple):
    """All of a product but its data."""

    matrices: tuple[tuple[Format, tuple[int, ...]], ...]  # each one's format and shape
    operands: tuple[tuple[str, Layout], ...]  # by their names in OPERANDS; y may be absent
    activation: str | None = None
    invariant: bool = False

    def checked(self) -> tuple[Problem, dict[str, Layout]]:
        """The problem, and the operands' layouts with y's last."""
        layouts, (*experts, _, columns) = dict(self.operands), self.matrices[0][1]
        first, *beside = segments = [Segment(fmt, shape[-2]) for fmt, shape in self.matrices]
        x, ids, rows = layouts["x"], layouts.get("ids"), sum(segment.rows for segment in segments)
        check_tokens(x, columns)
        if ids and (not ids.shape or x.shape[:-1] not in (ids.shape, (*ids.shape[:-1], 1))):
            raise Error(f"x is [..., 1 or k, columns] and ids [..., k], not {list(x.shape)} and {list(ids.shape)}")
        if "mix" in layouts and ids and not ids.shape[-1]:
            raise Error("mix needs at least one expert for each token")
        if experts and experts[0] > MAX_EXPERTS:
            raise Error(f"there are {experts[0]} experts; the limit is {MAX_EXPERTS}")
        if "norm" in layouts and columns > MAX_NORMED_COLUMNS:
            raise Error(f"a norm takes at most {MAX_NORMED_COLUMNS} columns, not {columns}")

        pairs = ids.shape if ids else x.shape[:-1]
        y = (*(pairs[:-1] if "mix" in layouts else pairs), rows)
        shapes = {Axes.X: x.shape, Axes.IDS: pairs, Axes.ROWS: (*experts, rows), Axes.COLUMNS: (columns,), Axes.Y: y}
        for name, layout in self.operands:
            if OPERANDS[name].has_own_type and name != "gate_sums":  # which is no user's
                check_floats("out" if name == "y" else name, layout, shapes[OPERANDS[name].axes])
        out = layouts.setdefault("y", Layout.contiguous(y, x.dtype))
        if math.prod(y) and (not is_readable("y", out) or out.overlaps_itself):
            raise Error("each token of out must be contiguous, and its tokens evenly spaced without overlapping")

        problem = Problem(
            first.format,
            first.rows,
            columns,
            tokens=count_ids(ids) if ids else count("tokens", pairs),
            experts=sum(experts),
            activation=self.activation,
            invariant=self.invariant,
            beside=tuple(beside),
            operands=frozenset(layouts) - {"x", "y"},
            top_k=pairs[-1] if ids else 1,
        )
        return with_layouts(problem, layouts), layouts


def check_tokens(x: Layout, columns: int) -> None:
    if x.dtype not in FLOAT_TYPES:
        raise Error(f"x must be float32, float16 or bfloat16, not {x.dtype}")
    if x.shape[-1:] != (columns,):
        raise Error(f"the weights have {columns} columns, but x has the shape {list(x.shape)}")


def check_floats(name: str, layout: Layout, shape: tuple[int, ...]) -> None:
    if layout.dtype not in FLOAT_TYPES or layout.shape != shape:
        wanted = f"float32, float16 or bfloat16 {list(shape)}"
        raise Error(f"{name} must be {wanted}, not {layout.dtype} {list(layout.shape)}")


def check_eps(eps: object) -> None:
    if not isinstance(eps, Real) or not 0 <= float(eps) < math.inf:
        raise Error(f"eps must be a number from 0 on, not {eps!r}")


def count(what: str, shape: tuple[int, ...]) -> int:
    if (items := math.prod(shape)) > MAX_LENGTH:
        raise Error(f"there are {items} {what}; the limit is {MAX_LENGTH}")
    return items


def count_ids(ids: Layout) -> int:
    if ids.dtype not in ("int32", "int64"):
        raise Error(f"ids must be int32 or int64, not {ids.dtype}")
    return count("ids", ids.shape)
