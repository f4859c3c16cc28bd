"""The search for the fields that come nearest to some rows of weights.

1. Each group gets the scale and offset that it would like, from a few trials and least squares.
2. Those are rounded to what the format can store, the widely shared factors first.
3. Each group tries the neighbouring steps of its scale and offset, with its codes chosen again; then the shared floats
   are refitted. This is done twice.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from qgen.codegen.errors import Error
from qgen.codegen.language.spec import Spec
from qgen.codegen.quantizer.ladder import Choice, Ladder, divide
from qgen.codegen.quantizer.rounding import Rounder
from qgen.codegen.reference.modules import module_of

_STIFF = 1e12  # the weight that holds an offset at zero

# Trials. A slack is how many steps past the last level the largest weight is put.
_SLACKS = np.linspace(-0.9, 1.8, 10).tolist()
_SLACKS_AND_ANCHORS = list(product((-0.6, 0, 0.4, 0.8, 1.3), (0, 0.5, 1)))  # an anchor is the point that stays exact
_GRID_GAINS = {1: (0.85, 1, 1.18), 2: (0.9, 1.1)}  # by the number of signs to try

# Steps of the scale and the offset. Each costs a grid a whole search, so grids try only the first of each list.
_MOVES = [(-1, 0), (1, 0)], [(-2, 0), (2, 0)]
_MOVES_WITH_OFFSET = [(-1, 0), (1, 0), (0, -1), (0, 1)], [(1, 1), (-1, -1), (1, -1), (-1, 1)]


class _Parts(NamedTuple):
    rounder: Rounder
    scale: Ladder
    offset: Ladder | None
    pinned: dict[str, int]


@lru_cache(maxsize=16)
def _parts(xp: Any, spec: Spec) -> _Parts:
    """A field that `level` shares with the scale or the offset stays at one value."""
    shared = [field for field in spec.fields_of(spec.scale, spec.offset) if field.name in spec.level.names()]
    pinned = {field.name: field.choices - 1 for field in shared}
    taken = frozenset(spec.scale.names() - set(pinned))
    offset = Ladder(xp, spec, spec.offset, pinned, taken) if spec.offset else None
    scale = Ladder(xp, spec, spec.scale, pinned, frozenset())
    return _Parts(Rounder(xp, spec, pinned), scale, offset, offset.pinned if offset else pinned)


class _Fit(NamedTuple):
    """For each group: a scale and an offset, their error, and weighted sums over the levels l and the misses r."""

    scale: Any
    offset: Any
    error: Any
    ll: Any
    rl: Any
    l: Any  # noqa: E741
    r: Any


class Search:
    """Holds the values as [weights of a group, groups], each group divided by its peak."""

    def __init__(self, spec: Spec, values: Any, weights: Any) -> None:
        self.xp = xp = module_of(values)
        self.spec, self.parts, (self.rows, self.columns) = spec, _parts(xp, spec), values.shape
        self.group = spec.group_size(self.columns)
        x, self.w = (array.reshape(-1, self.group).T.copy() for array in (values, weights))
        self.peaks = abs(x).max(axis=0)
        self.units = xp.where(self.peaks > 1e-37, self.peaks, np.float32(1))
        self.x, self.w_sums = x / self.units, self.w.sum(axis=0)
        self.sparse_signs = self._sparse_signs(values)
        self.stiffness = self.w_sums * (self.sparse_signs != 0) * np.float32(_STIFF)

    def raws(self) -> dict[str, Any]:
        scale, offset = self._rounded(self._ideal())
        for _ in range(2 if self.parts.scale.has_steps or self.parts.offset else 0):
            scale, offset, fit = self._neighbours(scale, offset)
            scale, offset = self._refitted(scale, offset, fit)
        s, m = self._values(scale, offset)
        raws = self.parts.rounder.raws(self._targets(s, m), self.w, self._relative(s * self.units) ** 2, self.columns)
        for name, raw in self.parts.pinned.items():
            raws[name] = self.xp.full((self.rows, self.columns // (self.spec.fields[name].per or self.columns)), raw)
        raws |= self.parts.scale.raws(scale, self.columns)
        return raws | (self.parts.offset.raws(offset, self.columns) if self.parts.offset else {})

    def _sparse_signs(self, values: Any) -> Any:
        """For a block of zeros and a few values of one sign, that sign. It gets no offset, so zeros stay exact."""
        if not self.parts.offset or 0 not in self.parts.rounder.values or self.group > self.spec.block:
            return self.xp.zeros(len(self.peaks), np.float32)
        blocks = values.reshape(-1, self.spec.block)
        above, below = (blocks > 0).sum(axis=1), (blocks < 0).sum(axis=1)
        few, negatable = (
            above + below <= self.spec.block // 16,
            self.parts.scale.can_negate_within(self.spec.block, self.columns),
        )
        signs = (few & (below == 0)).astype(np.float32) - (few & (above == 0) & (below > 0) & negatable)
        return signs.repeat(self.spec.block // self.group)

    def _relative(self, values: Any) -> Any:
        """Over the largest in each row, so that squares stay finite."""
        rows = abs(values).reshape(self.rows, -1)
        return divide(self.xp, rows, rows.max(axis=1, keepdims=True)).ravel()

    def _targets(self, scale: Any, offset: Any) -> Any:
        inverse = divide(self.xp, np.float32(1), scale).clip(-1e15, 1e15)
        return ((self.x - offset) if self.parts.offset else self.x) * inverse

    def _try(self, scale: Any, offset: Any) -> _Fit:
        levels = self.parts.rounder.levels(self._targets(scale, offset), self.w)
        misses, weighted = self.x - scale * levels, self.w * levels
        if not self.parts.offset:
            sums = [(a * b).sum(axis=0) for a, b in ((self.w * misses, misses), (weighted, levels), (weighted, misses))]
            return _Fit(scale, offset, sums[0], sums[1], sums[2], offset, offset)
        misses -= offset
        pull = self.w * misses
        error = (pull * misses).sum(axis=0) + self.stiffness * offset * offset
        ll, rl = (weighted * levels).sum(axis=0), (weighted * misses).sum(axis=0)
        return _Fit(scale, offset, error, ll, rl, weighted.sum(axis=0), pull.sum(axis=0))

    def _better(self, fit: _Fit, other: _Fit) -> _Fit:
        wins = other.error < fit.error
        return _Fit(*(self.xp.where(wins, new, old) for new, old in zip(other, fit, strict=True)))

    # ---- 1. The scales that the groups would like

    def _ideal(self) -> _Fit:
        best = None
        for trial in self._trials():
            fit = self._least_squares(self._try(*trial))
            best = self._better(best, fit) if best else fit
        assert best
        for _ in range(1 if self.parts.rounder.is_grid else 2):
            best = self._better(best, self._least_squares(self._try(best.scale, best.offset)))
        return best

    def _trials(self) -> Iterator[tuple[Any, Any]]:
        xp, x, rounder = self.xp, self.x, self.parts.rounder
        values, zeros = rounder.values, xp.zeros(len(self.peaks), np.float32)
        signs = self.parts.scale.signs[: 1 if rounder.is_symmetric else None]
        lowest, highest, low, high = x.min(axis=0), x.max(axis=0), float(values[0]), float(values[-1])
        step = max(high - low, 1) / max(len(values) - 1, 1)
        for sign in signs:
            if rounder.is_grid:
                mean = (self.w * x).sum(axis=0) / self.w_sums * (self.sparse_signs == 0) if self.parts.offset else zeros
                rms = xp.sqrt(((x - mean) ** 2).mean(axis=0)) * np.float32(sign / max(rounder.rms, 1))
                yield from ((rms * np.float32(gain), mean) for gain in _GRID_GAINS[len(signs)])
            elif self.parts.offset:
                for slack, anchor in _SLACKS_AND_ANCHORS:
                    scale = (highest - lowest) * np.float32(sign / max(high - low + slack * step, 0.5))
                    level = low + anchor * (high - low) if sign > 0 else high - anchor * (high - low)
                    yield scale, lowest + np.float32(anchor) * (highest - lowest) - scale * np.float32(level)
            else:
                above, below = (highest, lowest) if sign > 0 else (-lowest, -highest)
                for slack in _SLACKS:
                    up, down = (
                        np.float32(1 / (abs(end) + max(slack * step, -abs(end) / 3))) * (end > 0)
                        for end in (high or -1, -low or -1)
                    )
                    yield sign * xp.maximum(above * up, -below * down).clip(0, None), zeros
        if self.parts.offset and not rounder.is_grid:
            end = max(high, low, key=abs) or 1
            yield xp.where(self.sparse_signs < 0, lowest, highest) * np.float32(1 / end), zeros

    def _least_squares(self, fit: _Fit) -> _Fit:
        """The best scale and offset for the fit's levels, unless the scale would change its sign."""
        xp, stiff = self.xp, self.w_sums + self.stiffness
        if self.parts.offset:
            pull, spread = fit.r - self.stiffness * fit.offset, fit.ll - fit.l * fit.l / stiff
            scale_step = divide(xp, fit.rl - fit.l * pull / stiff, spread * (spread > 1e-5 * fit.ll))
            offset_step = (pull - fit.l * scale_step) / stiff
            gain = scale_step * fit.rl + offset_step * pull
        else:
            scale_step, offset_step = divide(xp, fit.rl, fit.ll), fit.offset
            gain = scale_step * fit.rl
        moves = ((fit.scale + scale_step) * fit.scale > 0) & (self.stiffness * fit.offset == 0) | (fit.scale == 0)
        error = xp.where(moves, (fit.error - gain).clip(0, None), fit.error)
        return fit._replace(scale=fit.scale + moves * scale_step, offset=fit.offset + moves * offset_step, error=error)

    # ---- 2. The scales that the format can store

    def _given(self, ladder: Ladder, scale: Choice) -> Any:
        raws = self.parts.scale.raws(scale, self.columns) if ladder.is_tied else {}
        return ladder.given(raws, self.columns, self.group, len(self.peaks))

    def _values(self, scale: Choice, offset: Choice) -> tuple[Any, Any]:
        ladder, other = self.parts.scale, self.parts.offset
        s = ladder.value(scale, self._given(ladder, scale)) / self.units
        m = other.value(offset, self._given(other, scale)) / self.units if other else self.xp.zeros_like(s)
        return s.clip(-1e12, 1e12), m.clip(-1e12, 1e12)

    def _rounded(self, ideal: _Fit) -> tuple[Choice, Choice]:
        ladder, other, sizes = self.parts.scale, self.parts.offset, (self.columns, self.group)
        for one, targets in ((ladder, ideal.scale), (other, ideal.offset)):
            if one and not one.check_range(targets * self.units):
                raise Error(f"a weight of {float(self.peaks.max()):.3g} is too large for {self.spec.name}")
        # An offset takes up part of the scale's rounding error.
        curvatures = ideal.ll - ideal.l * ideal.l / (self.w_sums + self.stiffness)
        curvatures = self.xp.maximum(curvatures, 1e-4 * (ideal.ll + self.w_sums))
        scale = ladder.fit(ideal.scale * self.units, curvatures, self._given(ladder, []), *sizes)
        if not other:
            return scale, []
        miss = ladder.value(scale, self._given(ladder, scale)) / self.units - ideal.scale
        targets = (ideal.offset - miss * ideal.l / self.w_sums) * (self.stiffness == 0) * self.units
        return scale, other.fit(targets, self.w_sums, self._given(other, scale), *sizes)

    # ---- 3. Small moves

    def _neighbours(self, scale: Choice, offset: Choice) -> tuple[Choice, Choice, _Fit]:
        ladder, other = self.parts.scale, self.parts.offset
        moves_scale, moves_offset = self._steps_alone(ladder), other and self._steps_alone(other)
        start, best = (scale, offset), self._try(*self._values(scale, offset))
        near, far = _MOVES_WITH_OFFSET if other else _MOVES
        for scale_steps, offset_steps in near if self.parts.rounder.is_grid else near + far:
            if (scale_steps and not moves_scale) or (offset_steps and not moves_offset):
                continue
            moved_scale = ladder.stepped(start[0], scale_steps) if scale_steps else start[0]
            moved_offset = other.stepped(start[1], offset_steps) if other and offset_steps else start[1]
            fit = self._try(*self._values(moved_scale, moved_offset))
            wins, best = fit.error < best.error, self._better(best, fit)
            if moves_scale:
                scale = [*scale[:-1], self.xp.where(wins, moved_scale[-1], scale[-1])]
            if moves_offset:
                offset = [*offset[:-1], self.xp.where(wins, moved_offset[-1], offset[-1])]
        return scale, offset, best

    def _steps_alone(self, ladder: Ladder) -> bool:
        return ladder.has_steps and ladder.factors[-1].weights(self.columns) == self.group

    def _refitted(self, scale: Choice, offset: Choice, fit: _Fit) -> tuple[Choice, Choice]:
        """Each float in turn, with the levels held."""
        ladder, other = self.parts.scale, self.parts.offset
        if not (other and other.is_tied):
            targets = (fit.scale + divide(self.xp, fit.rl, fit.ll)) * self.units
            scale = self._floats_refitted(ladder, scale, targets, fit.ll, self._given(ladder, scale))
        if other:
            pull = fit.r - fit.l * (self._values(scale, offset)[0] - fit.scale)
            targets = (fit.offset + pull / self.w_sums) * (self.stiffness == 0) * self.units
            offset = self._floats_refitted(other, offset, targets, self.w_sums, self._given(other, scale))
        return scale, offset

    @staticmethod
    def _floats_refitted(ladder: Ladder, choice: Choice, targets: Any, curvatures: Any, given: Any) -> Choice:
        floats = [rank for rank, factor in enumerate(ladder.factors) if factor.is_float]
        return ladder.refit(choice, floats[-1], targets, curvatures, given) if floats else choice
