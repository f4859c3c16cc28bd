"""Chooses signs, variants and entries for targets, which are weights in units of their scale: [weights, lanes]."""

import numpy as np

from qgen.codegen.language.expressions import Array
from qgen.codegen.quantizer.loops import nearest, parity
from qgen.codegen.quantizer.loops.book import Book, Choice
from qgen.codegen.quantizer.loops.compiler import (
    Lanes,
    bits_of,
    blended,
    each,
    inlined,
    negated_if,
    part,
    take_wins,
)


@part
def choose(
    lanes: Lanes,
    book: Book,
    first: int,
    end: int,
    targets: Array,
    importance: Array,
    best: Choice,
    spare: Choice,
    holds_variants: bool,
) -> None:
    """Fills in `best` for the weights from `first` to `end`. With one variant, `best.variants` must be 0."""
    sizes = best.sizes if book.has_signs else targets
    # Where levels upset the parity, a first search tells which weights get levels with a sign of their own.
    for search in range(1 + book.levels_upset_parity):
        if book.has_signs:
            _take_signs_off(lanes, book, first, end, targets, importance, best, search > 0)
        count = 1 if holds_variants else len(book.levels)
        for variant in range(count):
            trial = spare if variant else best
            if count > 1:
                for weight in range(first, end):
                    for lane in each(lanes):
                        trial.variants[weight, lane] = variant
            nearest.find(lanes, book, first, end, sizes, importance, trial)
            _mend_words(lanes, book, first, end, sizes, importance, trial)
            if variant:
                for start in range(first, end, book.variant_unit):
                    _keep_nearer(lanes, start, start + book.variant_unit, sizes, importance, best, trial)
        if count > 1 and book.variant_unit < end - first:  # a word may now have codes of several trials
            _mend_words(lanes, book, first, end, sizes, importance, best)
    if book.has_signs:
        _put_signs_on(lanes, book, first, end, targets, importance, best)


@inlined
def _mend_words(
    lanes: Lanes, book: Book, first: int, end: int, sizes: Array, importance: Array, choice: Choice
) -> None:
    if len(book.words):
        for start in range(first, end, book.words.size):
            parity.mend_words(lanes, book, start, sizes, importance, choice)


@part
def _take_signs_off(
    lanes: Lanes, book: Book, first: int, end: int, targets: Array, importance: Array, choice: Choice, has_entries: bool
) -> None:
    sizes, knows_bits = choice.sizes, book.parity_unit > 0 and has_entries == book.levels_upset_parity
    for weight in range(first, end):
        for lane in each(lanes):
            sizes[weight, lane] = negated_if(knows_bits & (targets[weight, lane] < 0), abs(targets[weight, lane]))
        if has_entries:
            for lane in each(lanes):
                sizes[weight, lane] = negated_if(parity.has_own_sign(book, choice, weight, lane), sizes[weight, lane])
    if knows_bits:
        for start in range(first, end, book.parity_unit):
            parity.spoil_sizes(lanes, book.parity_unit, start, importance, choice)


@part
def _put_signs_on(
    lanes: Lanes, book: Book, first: int, end: int, targets: Array, importance: Array, choice: Choice
) -> None:
    for weight in range(first, end):
        for lane in each(lanes):
            is_negated = (targets[weight, lane] < 0) != (bits_of(choice.sizes[weight, lane]) < 0)
            choice.levels[weight, lane] = negated_if(is_negated, choice.levels[weight, lane])
    if book.levels_upset_parity:
        for start in range(first, end, book.parity_unit):
            parity.mend_signs(lanes, book, start, importance, choice)


@part
def _keep_nearer(
    lanes: Lanes, first: int, end: int, targets: Array, importance: Array, best: Choice, trial: Choice
) -> None:
    """The trial replaces these weights of `best` where it leaves less error."""
    gains = best.gains
    for lane in each(lanes):
        gains[lane] = 0
    for weight in range(first, end):
        for lane in each(lanes):
            old, new = best.levels[weight, lane], trial.levels[weight, lane]
            gains[lane] += importance[weight, lane] * (old - new) * (old + new - np.float32(2) * targets[weight, lane])
    masks = best.tally
    for lane in each(lanes):
        masks[lane] = -np.int32(gains[lane] > 0)
    for weight in range(first, end):
        take_wins(lanes, masks, trial.levels[weight], best.levels[weight])
        _take_integers(lanes, masks, trial.entries[weight], best.entries[weight])
        _take_integers(lanes, masks, trial.variants[weight], best.variants[weight])


@inlined
def _take_integers(lanes: Lanes, masks: Array, new: Array, kept: Array) -> None:
    for lane in each(lanes):
        kept[lane] = blended(masks[lane], new[lane], kept[lane])
