"""Finds the entry nearest to a code's targets, with each squared distance times its importance."""

import numpy as np

from qgen.codegen.language.expressions import Array
from qgen.codegen.quantizer.loops.book import CELLS, DROPPED_BITS, PLACE_BITS, Book, Choice, Edges
from qgen.codegen.quantizer.loops.compiler import Lanes, Loop, bits_of, clamped, each, inlined, part, pick

Query = tuple[Array, Array, np.uint64, int]  # the targets, the importance, a code's first weight, and the lane


@part
def find(lanes: Lanes, book: Book, first: int, end: int, targets: Array, importance: Array, choice: Choice) -> None:
    """Sets the entries and levels of the weights from `first` to `end`, in the variants that `choice` has."""
    width = book.levels.shape[2]
    if book.step:
        steps = even_steps(book)
        for weight in range(first, end):
            for lane in each(lanes):
                choice.entries[weight, lane], choice.levels[weight, lane] = on_even_steps(steps, targets[weight, lane])
        return
    if width == 1 or book.base:
        for weight in range(first, end):
            _find_cells(lanes, book.edges, targets[weight], choice.entries[weight])
    for weight in range(first, end, width):
        if width == 1:
            _in_cells(lanes, book, weight, choice)
        else:
            _on_grid(lanes, book, weight, targets, importance, choice)


@Loop
def find_cells(lanes: Lanes, edges: Edges, targets: Array, cells: Array) -> None:
    _find_cells(lanes, edges, targets, cells)


@inlined
def _find_cells(lanes: Lanes, edges: Edges, targets: Array, cells: Array) -> None:
    if len(edges.values):
        for lane in each(lanes):
            cells[lane] = _float_cell(edges, targets[lane])
    else:
        for lane in each(lanes):
            cells[lane] = _whole_cell(targets[lane])


EvenSteps = tuple[np.float32, np.float32, np.float32, np.float32]  # the lowest, the step, its inverse, the last entry


@inlined
def even_steps(book: Book) -> EvenSteps:
    return book.levels[0, 0, 0], book.step, np.float32(1) / book.step, np.float32(book.levels.shape[1] - 1)


@inlined
def on_even_steps(steps: EvenSteps, target: np.float32) -> tuple[np.int32, np.float32]:
    """The nearest step's number and value."""
    lowest, step, density, last = steps
    number = np.int32(clamped(target * density + (np.float32(0.5) - lowest * density), np.float32(0), last))
    return number, lowest + step * np.float32(number)


@inlined
def cell_of(edges: Edges, target: np.float32) -> np.int32:
    return _float_cell(edges, target) if len(edges.values) else _whole_cell(target)


@inlined
def _float_cell(edges: Edges, target: np.float32) -> np.int32:
    cell = np.uint32(edges.firsts[np.uint32(bits_of(target)) >> np.uint32(DROPPED_BITS)])
    stride = np.uint32(edges.first_stride)
    while stride:
        is_above = target > edges.values[np.uint32(cell + stride - np.uint32(1))]
        cell, stride = np.uint32(cell + stride * np.uint32(is_above)), np.uint32(stride >> np.uint32(1))
    return np.int32(cell)


@inlined
def _whole_cell(target: np.float32) -> np.int32:
    return np.int32(clamped(target * np.float32(2) + np.float32(CELLS / 2), np.float32(0), np.float32(CELLS - 1)))


@inlined
def _in_cells(lanes: Lanes, book: Book, weight: int, choice: Choice) -> None:
    entries, levels, variants = choice.entries[weight], choice.levels[weight], choice.variants[weight]
    for lane in each(lanes):
        variant = variants[lane]
        entry = np.uint32(book.cells[variant, 0, np.uint32(entries[lane])])
        entries[lane], levels[lane] = entry, book.levels[variant, entry, 0]


@part
def _on_grid(lanes: Lanes, book: Book, first: int, targets: Array, importance: Array, choice: Choice) -> None:
    width, weight = book.levels.shape[2], np.uint64(first)
    if width == 8:
        _search_lists(lanes, book, weight, np.uint64(8), targets, importance, choice)
    elif width == 4:
        _search_lists(lanes, book, weight, np.uint64(4), targets, importance, choice)
    else:
        _search_lists(lanes, book, weight, np.uint64(2), targets, importance, choice)


@inlined
def _search_lists(
    lanes: Lanes, book: Book, first: np.uint64, width: np.uint64, targets: Array, importance: Array, choice: Choice
) -> None:
    """Begins with the targets' cells in `choice.entries`. Each step has its own pass, so that no load is waited for."""
    entries, variants, lists = choice.entries[first], choice.variants[first], choice.tally
    for lane in each(lanes):
        number = 0
        if book.base:
            for weight in range(width):
                cell = np.uint32(choice.entries[first + weight, lane])
                number = number * book.base + book.cells[variants[lane], 0, cell]
        elif book.centres.shape[3] > 1:
            number = _nearest_place(book.centres[variants[lane], 0], width, (targets, importance, first, lane))
        lists[lane] = number
    for lane in each(lanes):
        entries[lane] = book.exact[variants[lane], np.uint32(lists[lane])]
    if book.points.shape[3]:
        _search_points(lanes, book.points, first, width, targets, importance, choice)
    else:
        _search_points(lanes, book.float_points, first, width, targets, importance, choice)
    for lane in each(lanes):
        variant, found = variants[lane], entries[lane]
        member = book.members[variant, np.uint32(lists[lane]), np.uint32(max(~found, 0))]
        entries[lane] = pick(found < 0, member, found)
    for lane in each(lanes):
        levels = book.levels[variants[lane], np.uint32(entries[lane])]
        for weight in range(width):
            choice.levels[first + weight, lane] = levels[weight]


@inlined
def _search_points(
    lanes: Lanes, points: Array, first: np.uint64, width: np.uint64, targets: Array, importance: Array, choice: Choice
) -> None:
    """Gives each code that has no entry yet the complement of its nearest place in its list."""
    entries, variants, lists = choice.entries[first], choice.variants[first], choice.tally
    for lane in each(lanes):
        if entries[lane] < 0:
            listed = points[variants[lane], np.uint32(lists[lane])]
            entries[lane] = ~_nearest_place(listed, width, (targets, importance, first, lane))


@inlined
def _nearest_place(points: Array, width: np.uint64, query: Query) -> int:
    """Positive floats sort as their bits do. With the place in the lowest bits, one minimum finds the nearest."""
    least = np.int32(0x7FFFFFFF)
    for place in range(np.uint32(points.shape[1])):
        # LLVM would not unroll a loop over fewer than 8 weights in time, and then use no vector instructions.
        distance = _plus_two(np.float32(0), points, 0, place, query)
        if width > 2:
            distance = _plus_two(distance, points, 2, place, query)
        if width > 4:
            distance = _plus_two(_plus_two(distance, points, 4, place, query), points, 6, place, query)
        key = np.int32(bits_of(distance) & -(1 << PLACE_BITS) | np.int32(place))
        least = pick(key < least, key, least)
    return int(least & (1 << PLACE_BITS) - 1)


@inlined
def _plus_two(distance: np.float32, points: Array, start: int, place: int, query: Query) -> np.float32:
    """Adds what two of a code's weights miss a point by."""
    targets, importance, first, lane = query
    for weight in (np.uint64(start), np.uint64(start + 1)):
        miss = np.float32(points[weight, place]) - targets[first + weight, lane]
        distance += importance[first + weight, lane] * miss * miss
    return distance
