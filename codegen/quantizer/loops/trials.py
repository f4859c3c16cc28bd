"""Tries scales and offsets on groups of weights, and keeps each group's best. A lane is a group."""

from typing import NamedTuple

import numpy as np

from qgen.codegen.language.expressions import Array
from qgen.codegen.quantizer.loops.book import Book, Choice
from qgen.codegen.quantizer.loops.choosing import choose
from qgen.codegen.quantizer.loops.compiler import CACHED_LANES, Lanes, Loop, each, inlined, part, quotient, take_wins
from qgen.codegen.quantizer.loops.nearest import even_steps, on_even_steps

# The rows of a fit, which is float32 [ROWS, groups]. The first seven are those of `groups.Fit`.
SCALE, OFFSET, ERROR, LEVEL_SQUARES, LEVEL_MISSES, LEVELS, MISSES, TRIAL, SCORE, PULL, CURVATURE = range(ROWS := 11)
# What least squares may change once a trial has its levels.
NOTHING, SCALE_ON_LINE, SCALE_AND_OFFSET = range(3)
_FLOAT32_ROUNDING = np.float32(2e-7)
WEIGHTS_A_PASS = 4  # whose sums stay in registers
_LANES_A_COPY = 64
_HUGE = np.float32(1e15)


class Sheet(NamedTuple):
    """Groups' weights as float32 [weights of a group, groups], and room to work in.

    After the `size` weights of a group come zeros, up to a multiple of WEIGHTS_A_PASS.
    """

    size: int
    values: Array
    importance: Array
    importance_sums: Array
    has_offset: bool
    targets: Array
    choice: Choice
    spare: Choice
    fit: Array


class Trials(NamedTuple):
    scales: Array  # float32 [trials, groups]
    offsets: Array  # the same, or one row for all trials
    ratios: Array  # on a line, how far each group's offset moves with its scale
    refit: int = NOTHING
    run: int = 1  # the groups that are judged together, and on a line share their scale
    repeats: int = 0  # further trials, each of the best so far
    holds_variants: bool = False  # whether to use those in the sheet's choice
    keeps_choice: bool = False  # whether to leave the last trial's choice in the sheet


@Loop
def lay_out(lanes: Lanes, groups: Array, turned: Array) -> None:
    """Copies [groups, weights of a group] into the sheet's order, several times as fast as NumPy does."""
    for first in range(lanes[0], lanes[1], _LANES_A_COPY):
        for weight in range(groups.shape[1]):
            for lane in each((first, min(first + _LANES_A_COPY, lanes[1]))):
                turned[weight, lane] = groups[lane, weight]


@Loop
def try_scales(lanes: Lanes, book: Book, sheet: Sheet, trials: Trials, best: Array) -> None:
    """Fills `best` with the fits of least error. The earlier trial wins a tie."""
    fit, step = sheet.fit, trials.run * max(1, CACHED_LANES // trials.run)
    for first in range(lanes[0], lanes[1], step):
        some = first, min(first + step, lanes[1])
        for trial in range(len(trials.scales) + trials.repeats):
            is_new = trial < len(trials.scales)
            _copy(some, trials.scales[trial] if is_new else best[SCALE], fit[SCALE])
            _copy(some, trials.offsets[trial % len(trials.offsets)] if is_new else best[OFFSET], fit[OFFSET])
            _measure(some, book, sheet, trials)
            if trials.refit == SCALE_ON_LINE:
                _refit_on_line(some, sheet, trials)
            elif trials.refit == SCALE_AND_OFFSET:
                _refit_freely(some, sheet)
            _keep_better(some, trial, trials.run, sheet, best)


@part
def _copy(lanes: Lanes, source: Array, destination: Array) -> None:
    for lane in each(lanes):
        destination[lane] = source[lane]


@part
def _pool(lanes: Lanes, run: int, numbers: Array) -> None:
    """Replaces each number by the sum of its run."""
    if run > 1:
        for first in range(lanes[0], lanes[1], run):
            total = np.float32(0)
            for lane in each((first, first + run)):
                total += numbers[lane]
            for lane in each((first, first + run)):
                numbers[lane] = total


@inlined
def _finite(number: np.float32) -> np.float32:
    """0 for a number that is huge or NaN. A trial that has one still gets levels, and a large error."""
    return number if abs(number) < _HUGE else np.float32(0)


@part
def _measure(lanes: Lanes, book: Book, sheet: Sheet, trials: Trials) -> None:
    """Rounds each value to its nearest level under the fit's scale and offset, and fills in the fit's sums."""
    values, fit = sheet.values, sheet.fit
    inverses, offsets = fit[PULL], fit[CURVATURE]  # these rows are free until the refit
    for lane in each(lanes):
        inverses[lane], offsets[lane] = _finite(np.float32(1) / fit[SCALE, lane]), _finite(fit[OFFSET, lane])
    for lane in each(lanes):
        # Without this, a huge offset that a huge scale cancels would seem to leave no error at all.
        rounding = _FLOAT32_ROUNDING * fit[OFFSET, lane]
        fit[ERROR, lane] = sheet.importance_sums[lane] * rounding * rounding
    for row in range(LEVEL_SQUARES, MISSES + 1):
        for lane in each(lanes):
            fit[row, lane] = 0
    if book.step and not (trials.keeps_choice or book.has_signs or len(book.words)):
        if sheet.has_offset:
            _add_sums(lanes, book, sheet, True, True)
        else:
            _add_sums(lanes, book, sheet, True, False)
        return
    for weight in range(sheet.size):
        for lane in each(lanes):
            sheet.targets[weight, lane] = (values[weight, lane] - offsets[lane]) * inverses[lane]
    size, holds_variants = sheet.size, trials.holds_variants
    choose(lanes, book, 0, size, sheet.targets, sheet.importance, sheet.choice, sheet.spare, holds_variants)
    _add_sums(lanes, book, sheet, False, True)


@inlined
def _add_sums(lanes: Lanes, book: Book, sheet: Sheet, rounds: bool, has_offset: bool) -> None:
    """Takes the levels from the sheet's choice, or `rounds` to even steps on the way, which saves two passes.

    Its callers give constants for the last two arguments, so each gets a loop without the work that it does not need.
    """
    fit, steps = sheet.fit, even_steps(book)
    for first in range(0, len(sheet.values), WEIGHTS_A_PASS):
        for lane in each(lanes):
            scale, inverse = fit[SCALE, lane], fit[PULL, lane]
            offset = fit[CURVATURE, lane] if has_offset else np.float32(0)
            error, squares, level_misses = fit[ERROR, lane], fit[LEVEL_SQUARES, lane], fit[LEVEL_MISSES, lane]
            levels, misses = fit[LEVELS, lane], fit[MISSES, lane]
            for index in range(WEIGHTS_A_PASS):
                weight = np.uint64(first + index)
                value, importance = sheet.values[weight, lane] - offset, sheet.importance[weight, lane]
                level = on_even_steps(steps, value * inverse)[1] if rounds else sheet.choice.levels[weight, lane]
                miss = value - scale * level
                error += importance * miss * miss
                level_misses += importance * miss * level
                squares += importance * level * level
                levels += importance * level
                misses += importance * miss
            fit[ERROR, lane], fit[LEVEL_SQUARES, lane], fit[LEVEL_MISSES, lane] = error, squares, level_misses
            if has_offset:
                fit[LEVELS, lane], fit[MISSES, lane] = levels, misses


@inlined
def _step(fit: Array, lane: int, scale_step: np.float32, offset_step: np.float32, gain: np.float32) -> None:
    """Takes a step that lowers the error by `gain`, unless the scale would leave its sign or zero."""
    scale = fit[SCALE, lane]
    moves = np.float32(1) if ((scale + scale_step) * scale > 0) | (scale_step == 0) else np.float32(0)
    error = fit[ERROR, lane] - moves * gain
    fit[SCALE, lane] = scale + moves * scale_step
    fit[OFFSET, lane] += moves * offset_step
    fit[ERROR, lane] = np.float32(0) if error < 0 else error


@part
def _refit_freely(lanes: Lanes, sheet: Sheet) -> None:
    fit = sheet.fit
    for lane in each(lanes):
        squares, level_misses, misses = fit[LEVEL_SQUARES, lane], fit[LEVEL_MISSES, lane], fit[MISSES, lane]
        mean_level = fit[LEVELS, lane] / sheet.importance_sums[lane]
        variation = squares - fit[LEVELS, lane] * mean_level
        variation = variation if variation > np.float32(1e-5) * squares else np.float32(0)
        scale_step = quotient(level_misses - mean_level * misses, variation)
        offset_step = misses / sheet.importance_sums[lane] - mean_level * scale_step
        _step(fit, lane, scale_step, offset_step, scale_step * level_misses + offset_step * misses)


@part
def _refit_on_line(lanes: Lanes, sheet: Sheet, trials: Trials) -> None:
    """Afterwards each group has the error of its whole run."""
    fit, ratios = sheet.fit, trials.ratios
    for lane in each(lanes):
        ratio = ratios[lane]
        fit[PULL, lane] = fit[LEVEL_MISSES, lane] + ratio * fit[MISSES, lane]
        curvature = fit[LEVEL_SQUARES, lane] + ratio * (
            np.float32(2) * fit[LEVELS, lane] + ratio * sheet.importance_sums[lane]
        )
        fit[CURVATURE, lane] = np.float32(0) if curvature < 0 else curvature
    for row in (PULL, CURVATURE, ERROR):
        _pool(lanes, trials.run, fit[row])
    for lane in each(lanes):
        step = quotient(fit[PULL, lane], fit[CURVATURE, lane])
        _step(fit, lane, step, ratios[lane] * step, step * fit[PULL, lane])


@part
def _keep_better(lanes: Lanes, trial: int, run: int, sheet: Sheet, best: Array) -> None:
    fit, masks = sheet.fit, sheet.choice.tally
    for lane in each(lanes):
        fit[SCORE, lane], fit[TRIAL, lane] = fit[ERROR, lane], trial
    _pool(lanes, run, fit[SCORE])
    for lane in each(lanes):
        masks[lane] = -np.int32((fit[SCORE, lane] < best[SCORE, lane]) | (trial == 0))
    for row in range(SCORE + 1):
        take_wins(lanes, masks, fit[row], best[row])
