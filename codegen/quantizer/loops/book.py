"""What the loops know of a codebook, and what they choose from it."""

from typing import NamedTuple

import numpy as np

from qgen.codegen.language.expressions import Array

CELLS = 512  # for levels that are whole numbers from -128 to 127: the nearest is the same in a cell half a unit wide
DROPPED_BITS = 18  # of a float32; the others say among which few edges it lies
PLACE_BITS = 12  # of a place in a grid's list


class Edges(NamedTuple):
    """The cells of float levels. A number's cell is the count of the edges below it. For integers, both are empty."""

    values: Array  # float32, rising, and then infinities
    firsts: Array  # int32: the lowest cell of the numbers with the same upper bits
    first_stride: int  # of a bisection from there


class Book(NamedTuple):
    """A codebook, arranged for the search. An entry is one of a variant's distinct codes."""

    levels: Array  # float32 [variants, entries, width]; with signs, their sizes
    variant_unit: int  # the weights of a group that choose their variant together
    has_signs: bool
    parity_unit: int  # the weights whose sign bits must have even parity, or 0
    is_negative: Array  # bool [variants, entries, width]: which levels come with a sign of their own
    levels_upset_parity: bool  # whether some do and some do not
    # Scalar codes
    step: np.float32  # between the levels of the only variant, or 0 if they are not evenly spaced
    edges: Edges
    cells: Array  # int32 [variants, 1 or 3, cells]: the nearest entry; with words, the nearest even and odd one too
    words: Array  # int32 [words, codes]: the places in a group of the codes that share each Gray-coded word
    is_odd: Array  # bool [variants, entries]
    # Grids, where only a list of the entries near the target is searched
    base: int  # if not 0, `cells` has a digit for each weight, and the digits number the list
    exact: Array  # int32 [variants, lists]: the entry that has the digits' own levels, and so needs no search, or -1
    centres: Array  # float32 [variants, 1, width, lists]: without digits, the nearest of these decides the list
    points: Array  # int8 [variants, lists, width, places]
    float_points: Array  # float32, in place of those if the levels are floats; one of the two has no places
    members: Array  # int32 [variants, lists, places]: the entries that those points are


class Choice(NamedTuple):
    """What is chosen for each weight, as [weights, lanes]. A code's entry stands at its first weight."""

    levels: Array  # float32; with signs, a negated 0 is -0.0
    entries: Array  # int32
    variants: Array  # uint16
    # Room to work in
    sizes: Array  # float32: the targets without their signs, but negative for a weight that must take the wrong sign
    tally: Array  # int32 [lanes]
    gains: Array  # float32 [lanes]
