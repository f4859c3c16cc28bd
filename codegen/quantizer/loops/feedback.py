"""Rounds columns one after the other, and passes each error on to the later ones. A lane is a row of weights."""

from typing import NamedTuple

import numpy as np

from qgen.codegen.language.expressions import Array
from qgen.codegen.quantizer.loops.book import Book, Choice
from qgen.codegen.quantizer.loops.choosing import choose
from qgen.codegen.quantizer.loops.compiler import CACHED_LANES, Lanes, Loop, clamped, each, part, quotient


class Columns(NamedTuple):
    """Arrays are float32 [columns, rows], with the columns in the order in which they are rounded."""

    values: Array  # without their offsets
    scales: Array
    importance: Array  # of a miss that is counted in levels
    errors: Array  # each value minus what it is rounded to, or 0 before that
    targets: Array
    choice: Choice
    spare: Choice
    unit: int  # the columns that are rounded together
    holds_variants: bool
    farthest: np.float32  # of a target, in levels


@Loop
def round_block(lanes: Lanes, book: Book, columns: Columns, first: int, gains: Array, shifts: Array) -> None:
    """Rounds a block of columns from `first` on. Each aims at its value plus its shift, [block, rows].

    A change of one column's error, times its `gains`, [block, block], is added to the shifts of those after it.
    """
    for lane in range(lanes[0], lanes[1], CACHED_LANES):
        some = lane, min(lane + CACHED_LANES, lanes[1])
        for done in range(0, len(gains), columns.unit):
            start, end = first + done, first + done + columns.unit
            for column in range(start, end):
                _aim(some, columns, column, shifts[column - first])
            choose(
                some,
                book,
                start,
                end,
                columns.targets,
                columns.importance,
                columns.choice,
                columns.spare,
                columns.holds_variants,
            )
            for column in range(start, end):
                _pass_on(some, columns, column, gains[column - first], end - first, shifts)


@part
def _aim(lanes: Lanes, columns: Columns, column: int, shifts: Array) -> None:
    for lane in each(lanes):
        target = quotient(columns.values[column, lane] + shifts[lane], columns.scales[column, lane])
        columns.targets[column, lane] = clamped(target, -columns.farthest, columns.farthest)


@part
def _pass_on(lanes: Lanes, columns: Columns, column: int, gains: Array, first_later: int, shifts: Array) -> None:
    changes = columns.choice.gains
    for lane in each(lanes):
        error = columns.values[column, lane] - columns.scales[column, lane] * columns.choice.levels[column, lane]
        changes[lane], columns.errors[column, lane] = error - columns.errors[column, lane], error
    for later in range(first_later, len(gains)):
        gain = gains[later]
        for lane in each(lanes):
            shifts[later, lane] += gain * changes[lane]
