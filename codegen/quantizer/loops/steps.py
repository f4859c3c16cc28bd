"""Rounds scales and offsets to the steps that a field can store."""

from typing import NamedTuple

import numpy as np

from qgen.codegen.language.expressions import Array
from qgen.codegen.quantizer.loops.compiler import Lanes, Loop, each, inlined, pick, quotient
from qgen.codegen.quantizer.loops.nearest import EvenSteps, on_even_steps


class Ladder(NamedTuple):
    values: Array  # float32, rising
    even: EvenSteps  # whose step is 0 if the values are not evenly spaced


@inlined
def _bisected(values: Array, target: np.float32) -> tuple[np.int32, np.float32]:
    place, left = np.uint64(0), np.uint64(len(values))
    while left > 1:
        half = left >> np.uint64(1)
        middle = values[place + half - np.uint64(1)] / np.float32(2) + values[place + half] / np.float32(2)
        place, left = pick(target > middle, place + half, place), left - half
    return np.int32(place), values[place]


@inlined
def _nearest(ladder: Ladder, is_even: bool | np.bool, target: np.float32) -> tuple[np.int32, np.float32]:
    return on_even_steps(ladder.even, target) if is_even else _bisected(ladder.values, target)


@Loop
def nearest_places(lanes: Lanes, ladder: Ladder, targets: Array, places: Array) -> None:
    for lane in each(lanes):
        places[lane] = _nearest(ladder, ladder.even[1] > 0, targets[lane])[0]


@Loop
def product_errors(lanes: Lanes, ladder: Ladder, targets: Array, factors: Array, heads: Array, errors: Array) -> None:
    """Adds the squares of what each head times its nearest steps misses the targets by, each times a factor.

    A lane is a run of groups. Targets and factors are [groups of a run, lanes], and heads and errors [heads, lanes].
    """
    for trial in range(len(heads)):
        for group in range(len(targets)):
            if ladder.even[1] > 0:
                _add_errors(lanes, ladder, True, targets[group], factors[group], heads[trial], errors[trial])
            else:
                _add_errors(lanes, ladder, False, targets[group], factors[group], heads[trial], errors[trial])


@inlined
def _add_errors(
    lanes: Lanes, ladder: Ladder, is_even: bool, targets: Array, factors: Array, heads: Array, errors: Array
) -> None:
    for lane in each(lanes):
        step = _nearest(ladder, is_even, quotient(targets[lane], heads[lane]))[1]
        miss = (heads[lane] * step - targets[lane]) * factors[lane]
        errors[lane] += miss * miss
