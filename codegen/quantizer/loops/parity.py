"""Where bits that must have even parity do not, changes the one weight for which that costs least.

A lane's tally is about up to 16 weights. Its sign is their parity. Below that stands the least size of their costs, and
in the last four bits the place of that weight.
"""

import numpy as np

from qgen.codegen.language.expressions import Array
from qgen.codegen.quantizer.loops.book import Book, Choice
from qgen.codegen.quantizer.loops.compiler import Lanes, bits_of, each, inlined, negated_if, part, pick
from qgen.codegen.quantizer.loops.nearest import cell_of

_EMPTY = np.int32(0x7FFFFFFF)


@inlined
def _entered(tally: np.int32, place: int, cost: np.float32, bit: bool | np.bool) -> np.int32:
    least, key = np.int32(tally & _EMPTY) if place else _EMPTY, np.int32(bits_of(cost) & _EMPTY - 15 | place)
    is_odd = ((tally < 0) & (place > 0)) != bit
    return np.int32(pick(key < least, key, least) | pick(is_odd, ~_EMPTY, 0))


@inlined
def _is_to_change(tally: np.int32, place: int) -> bool:
    return bool(np.int32(tally & ~_EMPTY + 15) == np.int32(~_EMPTY + place))


@inlined
def has_own_sign(book: Book, choice: Choice, weight: int, lane: int) -> bool:
    within = weight % book.levels.shape[2]
    return bool(book.is_negative[choice.variants[weight, lane], choice.entries[weight - within, lane], within])


@part
def spoil_sizes(lanes: Lanes, unit: int, start: int, importance: Array, choice: Choice) -> None:
    """Before the search: the sizes come with their sign bits, and only one that must take the wrong sign keeps any."""
    tally, sizes = choice.tally, choice.sizes
    for place in range(unit):
        weight = np.uint64(start + place)
        for lane in each(lanes):
            size = sizes[weight, lane]
            tally[lane] = _entered(tally[lane], place, importance[weight, lane] * size, bits_of(size) < 0)
    for place in range(unit):
        weight = np.uint64(start + place)
        for lane in each(lanes):
            sizes[weight, lane] = negated_if(_is_to_change(tally[lane], place), abs(sizes[weight, lane]))


@part
def mend_signs(lanes: Lanes, book: Book, start: int, importance: Array, choice: Choice) -> None:
    """After the search, for a codebook in which a sign bit depends on the entry too."""
    tally, levels = choice.tally, choice.levels
    for place in range(book.parity_unit):
        weight = start + place
        for lane in each(lanes):
            cost = importance[weight, lane] * choice.sizes[weight, lane] * levels[weight, lane]
            bit = has_own_sign(book, choice, weight, lane) != (bits_of(levels[weight, lane]) < 0)
            tally[lane] = _entered(tally[lane], place, cost, bit)
    for place in range(book.parity_unit):
        for lane in each(lanes):
            levels[start + place, lane] = negated_if(_is_to_change(tally[lane], place), levels[start + place, lane])


@part
def mend_words(lanes: Lanes, book: Book, start: int, targets: Array, importance: Array, choice: Choice) -> None:
    """After the search: in a Gray-coded word of odd parity, one weight takes its nearest code of the other parity."""
    tally = choice.tally
    for word in range(len(book.words)):
        for place in range(book.words.shape[1]):
            weight = np.uint64(start + book.words[word, place])
            for lane in each(lanes):
                is_odd, _, new = _other(book, weight, lane, targets, choice)
                old = choice.levels[weight, lane]
                cost = importance[weight, lane] * (new - old) * (new + old - np.float32(2) * targets[weight, lane])
                tally[lane] = _entered(tally[lane], place, cost, is_odd)
        for lane in each(lanes):
            if tally[lane] < 0:
                weight = np.uint64(start + book.words[word, tally[lane] & 15])
                _, choice.entries[weight, lane], choice.levels[weight, lane] = _other(
                    book, weight, lane, targets, choice
                )


@inlined
def _other(book: Book, weight: np.uint64, lane: int, targets: Array, choice: Choice) -> tuple[bool, int, np.float32]:
    """Whether a weight's code is odd, and the nearest entry and level of the other parity."""
    variant = choice.variants[weight, lane]
    is_odd = book.is_odd[variant, np.uint32(choice.entries[weight, lane])]
    entry = book.cells[variant, np.uint32(2 - is_odd), np.uint32(cell_of(book.edges, targets[weight, lane]))]
    return is_odd, entry, book.levels[variant, np.uint32(entry), 0]
