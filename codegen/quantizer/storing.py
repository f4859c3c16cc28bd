"""Turns the scales and offsets that groups wish for into values of a format's fields, and back."""

from typing import NamedTuple

import numpy as np

from qgen.codegen.language.expressions import Array, Expr
from qgen.codegen.quantizer.arrays import divide, merged, run_sums, spread, where
from qgen.codegen.quantizer.groups import Fit, Groups, Line
from qgen.codegen.quantizer.planning.formulas import State
from qgen.codegen.quantizer.planning.plan import Plan
from qgen.codegen.quantizer.planning.solvers import ALL_GAINS, Gains, Steps

_LARGEST = 1e12  # of a scale or offset, in the groups' units; its square must stay finite


class Wish(NamedTuple):
    """A scale and an offset for each group, in the groups' units.

    If the scale must be rounded, the offset moves so that the level `pivot` keeps its value. `curvatures` says how much
    each group suffers from an error in its scale. With `rounds_up`, a step that is too small gives way to the next.
    """

    scale: Array
    offset: Array
    pivot: Array
    curvatures: Array
    gains: Gains = ALL_GAINS
    rounds_up: bool = False


class Store:
    def __init__(self, plan: Plan, groups: Groups) -> None:
        self.plan, self.groups = plan, groups

    def rounded(self, wish: Wish) -> State:
        """The fields that come near a wish."""
        plan, groups = self.plan, self.groups
        state = {field.name: groups.zeros for field in plan.fields}
        scale, offset = wish.scale * groups.units, wish.offset * groups.units
        if plan.offset and plan.offset_first:
            plan.offset.solve(state, offset, groups.importance_sums, wish.gains)
        stored_scale = plan.scale.solve(state, scale, wish.curvatures, wish.gains)
        if wish.rounds_up and isinstance(plan.scale.last_leaf, Steps):
            run = plan.scale.last_leaf.run
            falls_short = run_sums(abs(stored_scale) < 0.999 * abs(scale), run) > 0
            state = merged(spread(falls_short, run), self._with_larger_scale(state), state)
            stored_scale = plan.formulas.value(plan.spec.scale, state)
        if plan.offset and not plan.offset_first:
            plan.offset.solve(state, offset + (scale - stored_scale) * wish.pivot, groups.importance_sums, wish.gains)
        self._solve_twins(state, wish)
        return state

    def scale_and_offset(self, state: State) -> tuple[Array, Array]:
        """What the fields mean, in the groups' units. A value that is not finite becomes NaN, which never wins."""
        scale, offset = (self._value(expr, state) for expr in (self.plan.spec.scale, self.plan.spec.offset))
        return scale, offset

    def measure(self, state: State) -> Fit:
        return self.groups.measure(*self.scale_and_offset(state))

    def errors(self, state: State) -> Array:
        """Each span's error, as it will be once the codes are chosen."""
        return self._of_spans(self.groups.errors(*self.scale_and_offset(state)))

    def slopes(self, state: State, name: str) -> tuple[Array, Array]:
        """How fast the scale and the offset change with one field, in float64."""
        start = state[name].astype(np.float64)
        step = 1e-5 * abs(start) + 1e-8 * self.groups.units

        def slope(expr: Expr | None) -> Array:
            if not expr or name not in expr.names():
                return self.groups.zeros
            before, after = (self.plan.formulas.value(expr, {**state, name: at}) for at in (start, start + step))
            slopes: Array = (after - before) / step / self.groups.units
            return slopes

        return slope(self.plan.spec.scale), slope(self.plan.spec.offset)

    def line(self, state: State) -> Line:
        """How the offset changes with the scale's finest field. A zero point keeps it in proportion, for example."""
        scale, offset = self.scale_and_offset(state)
        ratio = self.groups.zeros
        if self.plan.shared:
            moved_scale, moved_offset = self.scale_and_offset(self._with_larger_scale(state, or_smaller=True))
            ratio = divide(moved_offset - offset, moved_scale - scale)
        return Line(offset - ratio * scale, ratio, self.plan.scale_run)

    def raws(self, state: State) -> tuple[dict[str, Array], Array]:
        """All raw fields as [spans, values], with the codes chosen for these scales, and each span's error."""
        formulas, (raws, errors) = self.plan.formulas, self.groups.codes(*self.scale_and_offset(state))
        for field in self.plan.fields:
            values = state[field.name].reshape(-1, self.groups.per_span)[:, :: formulas.run(field)]
            raws[field.name] = formulas.raw(field, values.ravel()).reshape(values.shape)
        return raws, self._of_spans(errors)

    def _of_spans(self, errors: Array) -> Array:
        errors = run_sums(errors, self.groups.per_span)
        return where(self.groups.xp.isnan(errors), np.float32(np.inf), errors)

    def _value(self, expr: Expr | None, state: State) -> Array:
        if not expr:
            return self.groups.zeros
        value = self.plan.formulas.value(expr, state)
        in_units: Array = (value / self.groups.units).clip(-_LARGEST, _LARGEST) + 0 * value
        return in_units

    def _with_larger_scale(self, state: State, or_smaller: bool = False) -> State:
        """Moves the scale's finest field by a step. Where none makes it larger, it stays, unless `or_smaller`."""
        leaf, up, down = self.plan.scale.last_leaf, dict(state), dict(state)
        if isinstance(leaf, Steps):
            leaf.move_to(up, leaf.places(state) + 1)
            leaf.move_to(down, leaf.places(state) - 1)
        elif leaf:
            leaf.put(up, state[leaf.expr.name][:: leaf.run] * np.float32(1.25))
        run = leaf.run if leaf else 1
        size, size_up, size_down = (
            spread(run_sums(abs(self.scale_and_offset(one)[0]), run), run) for one in (state, up, down)
        )
        moved = merged((size_up > size) | ((size_down == size) & or_smaller), up, down)
        return moved if or_smaller else merged((size_up > size) | (size_down > size), moved, state)

    def _solve_twins(self, state: State, wish: Wish) -> None:
        """Sets two fields that both expressions read, by solving the two linear equations for scale and offset."""
        if not self.plan.twins:
            return
        first, second = self.plan.twins
        scale, offset = self.scale_and_offset(state)
        scale_miss, offset_miss = wish.scale - scale, wish.offset - offset
        scale_by_first, offset_by_first = self.slopes(state, first.expr.name)
        scale_by_second, offset_by_second = self.slopes(state, second.expr.name)
        determinant = scale_by_first * offset_by_second - scale_by_second * offset_by_first
        determinant = determinant * (abs(determinant) > 1e-3 * abs(scale_by_first * offset_by_second))
        first_step = divide(scale_miss * offset_by_second - offset_miss * scale_by_second, determinant)
        second_step = divide(offset_miss * scale_by_first - scale_miss * offset_by_first, determinant)
        for leaf, step in ((first, first_step), (second, second_step)):
            leaf.put(state, (state[leaf.expr.name] + step).astype(np.float32))
