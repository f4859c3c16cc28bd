"""Weights in groups that share a scale and an offset, and the best scales for them if any number could be stored."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from qgen.codegen.codec.modules import module_of
from qgen.codegen.language.expressions import Array
from qgen.codegen.quantizer.arrays import divide, run_maxima, run_sums, spread, where
from qgen.codegen.quantizer.loops import trials as loops
from qgen.codegen.quantizer.loops.book import Book, Choice
from qgen.codegen.quantizer.loops.compiler import PADDING
from qgen.codegen.quantizer.rounding import Rounder, blank_choice

# A slack is how many steps past the last level the largest weight is put. An anchor is the point of a group's range,
# from 0 at its lowest weight to 1 at its highest, that the slack leaves in place.
_SLACKS = np.linspace(-0.9, 1.8, 10).tolist()
_SLACKS_AND_ANCHORS = list(product((-0.6, 0, 0.4, 0.8, 1.3), (0, 0.5, 1)))
_GRID_GAINS = {1: (0.85, 1, 1.18), 2: (0.9, 1.1)}  # by the number of signs to try; of the scale that matches the spread
_RICH_GRID_GAINS = (1, 1.12, 1.25, 1.4)  # in their place, for a grid that can spare entries for rare large weights
_DENSE_GRID_GAINS = (1, 0.92, 0.8)  # of the scale that covers every weight
_MANY_WEIGHTS = 256  # under one scale; more do best with their rarest values clipped, by these gains
_CLIPPING_GAINS = (0.85, 0.72, 0.6, 0.5, 0.4, 0.3, 0.2)


class Fit(NamedTuple):
    """For each group: a scale and an offset, their squared error, and sums over its weights, each times its importance.

    A miss is a value minus what it is rounded to. Without an offset, `levels` and `misses` may be left at 0.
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
        self.xp, self.rounder, self.has_offset = (xp := module_of(values)), rounder, has_offset
        self.count, self.per_span = values.size // size, values.shape[1] // size
        shape = size + -size % loops.WEIGHTS_A_PASS, self.count + PADDING
        padded = xp.empty((3, *shape), np.float32)
        self.values, self.importance = padded[:2, :size, : self.count]
        for given, turned in ((values, padded[0]), (importance, padded[1])):
            loops.lay_out.over(self.count)(xp.ascontiguousarray(given.reshape(-1, size), np.float32), turned)
        lowest, highest = self.values.min(axis=0), self.values.max(axis=0)
        self.units = spread(units_of(run_maxima(xp.maximum(highest, -lowest), self.per_span)), self.per_span)
        self.values /= self.units
        self.lowest, self.highest = lowest / self.units, highest / self.units
        self.importance_sums: Array = self.importance.sum(axis=0)
        self.zeros: Array = xp.zeros_like(self.units)
        self.no_offset = Line(self.zeros[:1], self.zeros[:1], 1)
        choice = blank_choice(xp, shape)
        spare = blank_choice(xp, shape) if rounder.variant_count > 1 else choice
        fit = xp.zeros((loops.ROWS, shape[1]), np.float32)
        padded[:, size:], choice.levels[size:] = 0, 0
        values, importance, targets = padded
        self._sheet = loops.Sheet(
            size, values, importance, self.importance_sums, has_offset, targets, choice, spare, fit
        )
        self._choice = Choice(*(array[:size, : self.count] if array.ndim > 1 else array for array in choice))

    def measure(self, scale: Array, offset: Array) -> Fit:
        """Rounds each value to its nearest level. Each group chooses its variant, even if it shares it with others."""
        return self.best_of(scale[None], offset[None])[0]

    def best_of(self, scales: Array, offsets: Array, run: int = 1) -> tuple[Fit, Array]:
        """Measures several scales and offsets, [trials, groups]. Each run's best fit, and which trial that was."""
        best = self._tried(self.rounder.rough, self._trials(scales, offsets)._replace(run=run))
        return _fit_in(best), best[loops.TRIAL].astype(np.intp)

    def errors(self, scale: Array, offset: Array, keeps_choice: bool = False) -> Array:
        """Each group's error once its codes are chosen with all care, and with the variants that groups can share."""
        rounder, trials = self.rounder, self._trials(scale[None], offset[None])._replace(keeps_choice=keeps_choice)
        if rounder.groups_share_variants:
            trials, unit, errors = trials._replace(holds_variants=True, keeps_choice=True), rounder.variant_unit, []
            for variant in range(rounder.variant_count):
                self._choice.variants[...] = variant
                self._tried(rounder.fine, trials)
                misses = self.values - offset - scale * self._choice.levels
                errors.append((self.importance * misses * misses).T.reshape(-1, unit).sum(axis=1))
            self._choice.variants[...] = self.xp.stack(errors).argmin(axis=0).repeat(unit).reshape(self.count, -1).T
        errors_of_groups: Array = self._tried(rounder.fine, trials)[loops.ERROR]
        return errors_of_groups

    def codes(self, scale: Array, offset: Array) -> tuple[dict[str, Array], Array]:
        """The raw fields of `level` and the signs for these scales, as [spans, values], and each group's error."""
        errors = self.errors(scale, offset, keeps_choice=True)
        return self.rounder.raws(self._choice), errors

    def free_fit(self, signs: Sequence[int]) -> Fit:
        """The scale, of one of these signs, and the offset that each group would like."""
        if not self.has_offset:
            return self.line_fit(signs, self.no_offset)
        scales, offsets = (self.xp.stack(part) for part in zip(*self._free_trials(signs), strict=True))
        return self._refitted(self._trials(scales, offsets)._replace(refit=loops.SCALE_AND_OFFSET))

    def line_fit(self, signs: Sequence[int], line: Line) -> Fit:
        """The best scales on a line. Each group's `error` is that of its whole run."""
        scales = self.xp.concatenate(list(self._line_trials(signs, line)))
        trials = self._trials(scales, line.base + line.ratio * scales if self.has_offset else self.zeros[None])
        return self._refitted(trials._replace(refit=loops.SCALE_ON_LINE, ratios=self.zeros + line.ratio, run=line.run))

    def covering_scales(self, sign: int, line: Line, slacks: Sequence[float] = (0,)) -> Array:
        """For each slack, the smallest scales on a line whose levels reach the weights, on each side that has any."""
        xp, rounder = self.xp, self.rounder
        sizes = [self.highest - line.base, line.base - self.lowest][::sign]
        ends, spare = (rounder.highest + line.ratio, -rounder.lowest - line.ratio), self._column(slacks) * rounder.step
        reaches = [(end + xp.maximum(-end / 3, spare)) * (end > 0) for end in ends]
        above, below = (
            size.clip(0, None) * divide(np.float32(1), reach) for size, reach in zip(sizes, reaches, strict=True)
        )
        needed = spread(run_maxima(xp.maximum(above, below).ravel(), line.run), line.run)
        return sign * needed.reshape(len(slacks), -1)

    def clipping_errors(self, scale: Array) -> Array:
        """Without an offset: the part of each group's error that comes from values beyond all levels."""
        beyond = abs(self.values)
        beyond -= abs(scale) * np.float32(max(self.rounder.highest, -self.rounder.lowest))
        beyond.clip(0, None, out=beyond)
        errors: Array = (self.importance * beyond * beyond).sum(axis=0)
        return errors

    def curvatures(self, fit: Fit, line: Line) -> Array:
        """How fast each group's error grows with the square of a step of its scale along a line."""
        if not self.has_offset:
            return fit.level_squares
        squares: Array = fit.level_squares + line.ratio * (2 * fit.levels + line.ratio * self.importance_sums)
        return squares.clip(0, None)

    def _column(self, numbers: Sequence[float]) -> Array:
        column: Array = self.xp.asarray(numbers, np.float32)[:, None]
        return column

    def _trials(self, scales: Array, offsets: Array) -> loops.Trials:
        scales, offsets = (self.xp.ascontiguousarray(part, np.float32) for part in (scales, offsets))
        return loops.Trials(scales, offsets, ratios=self.zeros)

    def _tried(self, book: Book, trials: loops.Trials) -> Array:
        best: Array = self.xp.empty_like(self._sheet.fit)
        loops.try_scales.over(self.count, trials.run)(book, self._sheet, trials, best)
        return best[:, : self.count]

    def _refitted(self, trials: loops.Trials) -> Fit:
        return _fit_in(self._tried(self.rounder.rough, trials._replace(repeats=1 if self.rounder.is_grid else 2)))

    def _grid_gains(self, signs: Sequence[int]) -> Sequence[float]:
        return _RICH_GRID_GAINS if self.rounder.is_rich else _GRID_GAINS[len(signs)]

    def _free_trials(self, signs: Sequence[int]) -> Iterator[tuple[Array, Array]]:
        rounder, ranges = self.rounder, self.highest - self.lowest
        low, high = rounder.lowest, rounder.highest
        mean = (self.importance * self.values).sum(axis=0) / self.importance_sums
        for sign in signs:
            if rounder.is_grid:
                deviations = self.xp.sqrt(((self.values - mean) ** 2).mean(axis=0))
                for gain in self._grid_gains(signs):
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
        """Scales to try, several at a time."""
        xp, rounder, run = self.xp, self.rounder, line.run
        if rounder.is_grid:
            squares = run_sums(((self.values - line.base) ** 2).mean(axis=0), run)
            level_squares = run_sums(self.zeros + rounder.variance + (rounder.mean + line.ratio) ** 2, run)
            scale = spread(xp.sqrt(squares / level_squares.clip(0.25, None)), run)
            yield from (sign * scale * self._column(self._grid_gains(signs)) for sign in signs)
            if rounder.is_dense:
                yield from (self.covering_scales(sign, line) * self._column(_DENSE_GRID_GAINS) for sign in signs)
            return
        for sign in signs:
            yield self.covering_scales(sign, line, _SLACKS)
            if rounder.lower_peaks:
                yield self.covering_scales(sign, line) * self._column(rounder.lower_peaks)
            if run * len(self.values) > _MANY_WEIGHTS:
                yield self.covering_scales(sign, line) * self._column(_CLIPPING_GAINS)


def units_of(peaks: Array) -> Array:
    return where(peaks > 1e-37, peaks, np.float32(1))


def _fit_in(rows: Array) -> Fit:
    return Fit(*rows[: len(Fit._fields)])
