"""Weights in groups that share a scale and an offset, and the best scales for them if any number could be stored."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from qgen.codegen.codec.modules import module_of
from qgen.codegen.language.expressions import Array
from qgen.codegen.quantizer.arrays import divide, run_maxima, run_sums, spread, where
from qgen.codegen.quantizer.rounding import Rounder

# A slack is how many steps past the last level the largest weight is put. An anchor is the point of a group's range,
# from 0 at its lowest weight to 1 at its highest, that the slack leaves in place.
_SLACKS = np.linspace(-0.9, 1.8, 10).tolist()
_SLACKS_AND_ANCHORS = list(product((-0.6, 0, 0.4, 0.8, 1.3), (0, 0.5, 1)))
_GRID_GAINS = {1: (0.85, 1, 1.18), 2: (0.9, 1.1)}  # by the number of signs to try; of the scale that matches the spread
_DENSE_GRID_GAINS = (1, 0.92, 0.8)  # of the scale that covers every weight
_MANY_WEIGHTS = 256  # under one scale; more do best with their rarest values clipped, by these gains
_CLIPPING_GAINS = (0.85, 0.72, 0.6, 0.5, 0.4, 0.3, 0.2)
_FLOAT32_ROUNDING = np.float32(2e-7)


class Fit(NamedTuple):
    """For each group: a scale and an offset, their squared error, and sums over its weights, each times its importance.

    A miss is a value minus what it is rounded to. Without an offset, `levels` and `misses` are left at 0.
    """

    scale: Array
    offset: Array
    error: Array
    level_squares: Array
    level_misses: Array
    levels: Array
    misses: Array

    def improved(self, wins: Array, other: "Fit") -> "Fit":
        return Fit(*(old if new is old else where(wins, new, old) for new, old in zip(other, self, strict=True)))


class Line(NamedTuple):
    """Ties each group's offset to its scale, as `base + ratio * scale`. Each `run` of groups has one scale."""

    base: Array
    ratio: Array
    run: int


class Groups:
    """Takes [spans, weights of a span], and holds [weights of a group, groups].

    Values, scales and offsets are in `units` of their span's largest value, so that squares stay finite.
    """

    def __init__(self, rounder: Rounder, values: Array, importance: Array, size: int, has_offset: bool) -> None:
        self.xp, self.rounder, self.has_offset = module_of(values), rounder, has_offset
        self.span, self.per_span = values.shape[1], values.shape[1] // size
        values, self.importance = (array.reshape(-1, size).T.copy() for array in (values, importance))
        lowest, highest = values.min(axis=0), values.max(axis=0)
        self.units = spread(units_of(run_maxima(self.xp.maximum(highest, -lowest), self.per_span)), self.per_span)
        self.values, self.lowest, self.highest = values / self.units, lowest / self.units, highest / self.units
        self.importance_sums: Array = self.importance.sum(axis=0)
        self.zeros: Array = self.xp.zeros_like(self.units)
        self.no_offset = Line(self.zeros[:1], self.zeros[:1], 1)

    def measure(self, scale: Array, offset: Array, share_variants: bool = False) -> Fit:
        """Rounds each value to its nearest level. Groups choose their variants alone, unless `share_variants`."""
        values = self._without(offset)
        stakes = scale * scale if share_variants else None
        levels = self.rounder.levels(self._targets(values, scale), self.importance, stakes, self.span)
        misses = scale * levels
        self.xp.subtract(values, misses, out=misses)
        weighted = self.importance * misses
        error, level_misses = self._dots(weighted, misses), self._dots(weighted, levels)
        miss_sums = weighted.sum(axis=0) if self.has_offset else self.zeros
        self.xp.multiply(self.importance, levels, out=weighted)
        level_sums = weighted.sum(axis=0) if self.has_offset else self.zeros
        error = self._with_offset_rounding(error, offset)
        return Fit(scale, offset, error, self._dots(weighted, levels), level_misses, level_sums, miss_sums)

    def codes(self, scale: Array, offset: Array) -> tuple[dict[str, Array], Array]:
        """The raw fields of `level` and the signs for these scales, as [spans, values], and each group's error."""
        values = self._without(offset)
        raws, levels = self.rounder.raws(self._targets(values, scale), self.importance, scale * scale, self.span)
        misses = values - scale * levels
        return raws, self._with_offset_rounding(self._dots(self.importance * misses, misses), offset)

    def free_fit(self, signs: Sequence[int]) -> Fit:
        """The scale, of one of these signs, and the offset that each group would like."""
        if not self.has_offset:
            return self.line_fit(signs, self.no_offset)
        return self._best(self._free_trials(signs), self._free_least_squares)

    def line_fit(self, signs: Sequence[int], line: Line) -> Fit:
        """The best scales on a line. Each group's `error` is that of its whole run."""
        trials = ((scale, self._offset_on(line, scale)) for scale in self._line_trials(signs, line))
        return self._best(trials, lambda fit: self._line_least_squares(fit, line))

    def covering_scales(self, sign: int, line: Line, slack: float = 0) -> Array:
        """The smallest scales on a line whose levels reach the weights, on each side of 0 that has levels."""
        xp, rounder = self.xp, self.rounder
        sizes = [self.highest - line.base, line.base - self.lowest][::sign]
        ends = rounder.highest + line.ratio, -rounder.lowest - line.ratio
        reaches = [(end + xp.maximum(-end / 3, slack * rounder.step)) * (end > 0) for end in ends]
        needed = xp.maximum(divide(sizes[0], reaches[0]), divide(sizes[1], reaches[1])).clip(0, None)
        return sign * spread(run_maxima(needed, line.run), line.run)

    def clipping_errors(self, scale: Array, offset: Array) -> Array:
        """The part of each group's error that comes from values beyond all levels."""
        reach = abs(scale) * np.float32(max(self.rounder.highest, -self.rounder.lowest))
        beyond = (abs(self._without(offset)) - reach).clip(0, None)
        return self._dots(self.importance * beyond, beyond)

    def curvatures(self, fit: Fit, line: Line) -> Array:
        """How fast each group's error grows with the square of a step of its scale along a line."""
        if not self.has_offset:
            return fit.level_squares
        squares: Array = fit.level_squares + line.ratio * (2 * fit.levels + line.ratio * self.importance_sums)
        return squares.clip(0, None)

    def _dots(self, left: Array, right: Array) -> Array:
        dots: Array = np.einsum("ij,ij->j", left, right) if self.xp is np else (left * right).sum(axis=0)
        return dots

    def _with_offset_rounding(self, error: Array, offset: Array) -> Array:
        """Without this term, a huge offset that a huge scale cancels would seem to leave no error at all."""
        errors: Array = error + self.importance_sums * (_FLOAT32_ROUNDING * offset) ** 2 if self.has_offset else error
        return errors

    def _without(self, offset: Array) -> Array:
        return self.values - _finite(offset) if self.has_offset else self.values

    def _targets(self, values: Array, scale: Array) -> Array:
        """The levels that would give these values exactly."""
        targets: Array = values * _finite(np.float32(1) / scale)
        return targets

    def _offset_on(self, line: Line, scale: Array) -> Array:
        return line.base + line.ratio * scale if self.has_offset else self.zeros

    def _best(self, trials: Iterable[tuple[Array, Array]], least_squares: Callable[[Fit], Fit]) -> Fit:
        fits = (least_squares(self.measure(*trial)) for trial in trials)
        best = next(fits)
        for fit in fits:
            best = best.improved(fit.error < best.error, fit)
        for _ in range(1 if self.rounder.is_grid else 2):
            fit = least_squares(self.measure(best.scale, best.offset))
            best = best.improved(fit.error < best.error, fit)
        return best

    def _free_trials(self, signs: Sequence[int]) -> Iterator[tuple[Array, Array]]:
        rounder, ranges = self.rounder, self.highest - self.lowest
        low, high = rounder.lowest, rounder.highest
        mean = self._dots(self.importance, self.values) / self.importance_sums
        for sign in signs:
            if rounder.is_grid:
                deviations = self.xp.sqrt(((self.values - mean) ** 2).mean(axis=0))
                for gain in _GRID_GAINS[len(signs)]:
                    scale = deviations * np.float32(sign * gain / max(rounder.variance**0.5, 0.5))
                    yield scale, mean - scale * np.float32(rounder.mean)
                for gain in _DENSE_GRID_GAINS if rounder.is_dense else ():
                    scale = ranges * np.float32(sign * gain / max(high - low, 0.5))
                    yield scale, (self.lowest + self.highest - scale * np.float32(low + high)) / 2
                continue
            for slack, anchor in _SLACKS_AND_ANCHORS:
                scale = ranges * np.float32(sign / max(high - low + slack * rounder.step, 0.5))
                level = low + anchor * (high - low) if sign > 0 else high - anchor * (high - low)
                yield scale, self.lowest + np.float32(anchor) * ranges - scale * np.float32(level)
            for gain in _CLIPPING_GAINS if len(self.values) > _MANY_WEIGHTS else ():
                scale = ranges * np.float32(sign * gain / max(high - low, 0.5))
                yield scale, mean - scale * np.float32(rounder.mean)

    def _line_trials(self, signs: Sequence[int], line: Line) -> Iterator[Array]:
        xp, rounder, run = self.xp, self.rounder, line.run
        if rounder.is_grid:
            squares = run_sums(((self.values - line.base) ** 2).mean(axis=0), run)
            level_squares = run_sums(self.zeros + rounder.variance + (rounder.mean + line.ratio) ** 2, run)
            scale = spread(xp.sqrt(squares / level_squares.clip(0.25, None)), run)
            yield from (scale * np.float32(sign * gain) for sign in signs for gain in _GRID_GAINS[len(signs)])
            for sign, gain in product(signs, _DENSE_GRID_GAINS if rounder.is_dense else ()):
                yield self.covering_scales(sign, line) * np.float32(gain)
            return
        for sign in signs:
            yield from (self.covering_scales(sign, line, slack) for slack in _SLACKS)
            if run * len(self.values) > _MANY_WEIGHTS:
                yield from (self.covering_scales(sign, line) * np.float32(gain) for gain in _CLIPPING_GAINS)

    def _free_least_squares(self, fit: Fit) -> Fit:
        """The best scale and offset for the fit's levels."""
        mean_level = fit.levels / self.importance_sums
        variation = fit.level_squares - fit.levels * mean_level
        is_determined = variation > 1e-5 * fit.level_squares
        scale_step = divide(fit.level_misses - mean_level * fit.misses, variation * is_determined)
        offset_step = fit.misses / self.importance_sums - mean_level * scale_step
        return _stepped(fit, scale_step, offset_step, scale_step * fit.level_misses + offset_step * fit.misses)

    def _line_least_squares(self, fit: Fit, line: Line) -> Fit:
        """The best scale on the line for the fit's levels."""
        pull, curvature = fit.level_misses + line.ratio * fit.misses, self.curvatures(fit, line)
        pull, curvature, error = (spread(run_sums(sums, line.run), line.run) for sums in (pull, curvature, fit.error))
        step = divide(pull, curvature)
        return _stepped(fit._replace(error=error), step, line.ratio * step, step * pull)


def units_of(peaks: Array) -> Array:
    return where(peaks > 1e-37, peaks, np.float32(1))


def _finite(array: Array) -> Array:
    """The array with 0 for numbers that are huge or NaN. A trial that has one still gets levels, and a large error."""
    return where(abs(array) < 1e15, array, np.float32(0))


def _stepped(fit: Fit, scale_step: Array, offset_step: Array, gain: Array) -> Fit:
    """The fit after a step that takes `gain` off its error, unless the scale would leave its sign or zero."""
    moves = (fit.scale + scale_step) * fit.scale > 0
    moves |= scale_step == 0
    error = (fit.error - moves * gain).clip(0, None)
    return fit._replace(scale=fit.scale + moves * scale_step, offset=fit.offset + moves * offset_step, error=error)
