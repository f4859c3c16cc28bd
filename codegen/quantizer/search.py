"""The search for the scales and offsets of one plan. Choosing the codes for them is a separate, last step.

1. Each group gets the scale and offset that it would like. Those are rounded to what the format stores, and polished.
2. Plain rounding is tried beside that.
3. Spans that are still far from what their groups would like try other starts.

Each span keeps the best of these.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qgen.codegen.language.expressions import Array
from qgen.codegen.quantizer.arrays import merged, run_maxima, run_minima, run_sums, spread, where
from qgen.codegen.quantizer.groups import Fit, Groups
from qgen.codegen.quantizer.planning.formulas import State
from qgen.codegen.quantizer.planning.plan import Plan
from qgen.codegen.quantizer.planning.solvers import PLAIN_GAINS
from qgen.codegen.quantizer.polish import polished
from qgen.codegen.quantizer.storing import Store, Wish

_OUT_OF_REACH = 1.25  # times the largest scale or offset that can be stored
_HEADROOMS = (1.15, 1.5, 2.2)  # for a factor that the scale and the offset share, and so must serve both


class Scales(NamedTuple):
    """Values of the fields of the scale and the offset, and the error that they leave in each span."""

    state: State
    errors: Array


class Search:
    """Takes values and importance as [spans, weights of a span]."""

    def __init__(self, plan: Plan, values: Array, importance: Array) -> None:
        self.plan = plan
        self.groups = Groups(plan.rounder, values, importance, plan.formulas.group, plan.offset is not None)
        self.store = Store(plan, self.groups)

    def free_fit(self) -> Fit:
        """What the groups would like, among the signs that each can have whatever its neighbours choose."""
        plan = self.plan
        is_mirrored = plan.rounder.is_symmetric or (plan.offset and plan.rounder.is_symmetric_about_its_middle)
        has_choice = plan.signs_are_free and plan.scale_run == 1 and not is_mirrored
        return self.groups.free_fit(plan.signs if has_choice else plan.signs[:1])

    def out_of_reach(self, free: Fit) -> Array:
        """For each span, whether it wants a larger scale or offset than the fields can hold."""
        scale, offset = (abs(part) * self.groups.units / _OUT_OF_REACH for part in (free.scale, free.offset))
        limits = (np.float32(min(limit, 3e38)) for limit in (self.plan.largest_scale, self.plan.largest_offset))
        return run_sums((scale > next(limits)) | (offset > next(limits)), self.groups.per_span) > 0

    def from_free_fit(self, free: Fit) -> State:
        return polished(self.store, self.store.rounded(self._wish(free)))

    def plain(self) -> Scales:
        return self.scored(self.from_plain_rounding())

    def from_plain_rounding(self) -> State:
        """The levels just cover the weights, and each field is rounded without any search."""
        return self.store.rounded(self._covering(self.plan.signs[0], anchor=0))

    def from_other_starts(self) -> State:
        """The best of plain rounding and, for each sign of the scale, the best of several starts, polished."""
        found = [self.plain()]
        for sign in self.plan.signs[: 1 if self.plan.rounder.is_symmetric else None]:
            starts = [self.scored(self.store.rounded(wish)) for wish in self._wishes(sign)]
            if self.plan.offset:
                starts += [self.scored(self._rescaled(start.state, sign)) for start in starts]
            found.append(self.scored(polished(self.store, self.best(starts).state)))
        return self.best(found).state

    def best(self, candidates: Sequence[Scales]) -> Scales:
        """Each span's best. The earlier candidate wins a tie."""
        state, errors = candidates[0]
        for other in candidates[1:]:
            wins = other.errors < errors
            state = merged(spread(wins, self.groups.per_span), other.state, state)
            errors = where(wins, other.errors, errors)
        return Scales(state, errors)

    def scored(self, state: State) -> Scales:
        return Scales(state, self.store.errors(state))

    def _wish(self, fit: Fit) -> Wish:
        importance_sums = self.groups.importance_sums
        mean_level = fit.levels / importance_sums if self.plan.offset else self.groups.zeros
        curvatures = fit.level_squares - fit.levels * mean_level  # an offset takes up the rest of the scale's error
        least = 1e-4 * (fit.level_squares + importance_sums)
        return Wish(fit.scale, fit.offset, mean_level, where(curvatures > least, curvatures, least))

    def _covering(self, sign: int, anchor: float, with_zero: bool = False) -> Wish:
        """The smallest scales whose levels cover the weights. Levels to spare go above them if `anchor` is 0."""
        plan, groups = self.plan, self.groups
        low, high = plan.rounder.lowest, plan.rounder.highest
        lowest, highest = groups.lowest, groups.highest
        if with_zero:
            lowest, highest = lowest.clip(None, 0), highest.clip(0, None)
        if not plan.offset:
            peaks, end = where(highest > -lowest, highest, lowest), np.float32(max(high, low, key=abs) or 1)
            scale = peaks / end if plan.signs_are_free else groups.covering_scales(sign, groups.no_offset)[0]
            return Wish(scale, groups.zeros, groups.zeros, groups.importance_sums, PLAIN_GAINS)
        run = plan.offset_run
        lowest, highest = spread(run_minima(lowest, run), run), spread(run_maxima(highest, run), run)
        scale = spread(run_maxima(highest - lowest, plan.scale_run), plan.scale_run)
        scale = scale * np.float32(sign / max(high - low, 1))
        pivot = np.float32(low + (anchor if sign > 0 else 1 - anchor) * (high - low))
        offset = lowest + np.float32(anchor) * (highest - lowest) - scale * pivot
        return Wish(scale, offset, groups.zeros + pivot, groups.importance_sums, PLAIN_GAINS)

    def _wishes(self, sign: int) -> Iterator[Wish]:
        plan, free = self.plan, self._wish(self.groups.free_fit([sign]))
        covering = self._covering(sign, anchor=0.5)._replace(rounds_up=True)
        yield from (free, covering)
        if not plan.offset:
            yield from (free._replace(gains=(gain,)) for gain in (0.8, 1, 1.25))
            return
        yield self._covering(sign, anchor=0, with_zero=True)
        if plan.scale_run > 1 or plan.offset_run > 1:
            yield free._replace(scale=(free.scale + covering.scale) / 2, offset=(free.offset + covering.offset) / 2)
        if plan.needs_headroom:
            yield from (free._replace(gains=(gain,)) for gain in _HEADROOMS)

    def _rescaled(self, state: State, sign: int) -> State:
        """Searches the scale again, for the offset's own fields as they were stored."""
        plan, groups = self.plan, self.groups
        line = self.store.line(state)
        fit = groups.line_fit(plan.signs if plan.signs_are_free and not plan.shared else [sign], line)
        curvatures = groups.curvatures(fit, line) + 1e-4 * groups.importance_sums
        return self.store.rounded(Wish(fit.scale, fit.offset, -line.ratio, curvatures))
