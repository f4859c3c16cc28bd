"""Which thread holds which element of a cooperative matrix is the driver's choice, so it is found by trying."""

from typing import NamedTuple, Self

import numpy as np

from qgen.codegen.language.expressions import Array
from qgen.codegen.targets.vulkan.shaders import MatrixShape

SHAPE, SUBGROUP = MatrixShape(16, 16, 16), 32  # the only ones with which threads can match the lanes of a tile


class Fragments(NamedTuple):
    """An order in which thread (g, t) holds two pairs of neighbouring columns, in rows g and g + 8."""

    elements: tuple[int, ...]  # for each of a thread's: 4 * half + which of that row's four it is
    word_places: tuple[int, ...]  # as prepare_f16.slang takes them

    @classmethod
    def of(cls, places: Array) -> Self | None:
        """Takes 16 * row + column as [element, thread]. None if the threads hold the matrix in another way."""
        rows, columns = np.divmod(places.astype(int).reshape(-1, 8, 4), SHAPE.k)  # [element, g, t]
        halves = rows[:, 0, 0] // 8
        if sorted(places.ravel()) != list(range(SHAPE.m * SHAPE.k)) or (columns != columns[:, :1]).any():
            return None
        if (rows != 8 * halves[:, None, None] + np.arange(8)[:, None]).any():
            return None
        order = np.lexsort((columns[:, 0, 0], halves))
        upper, lower = columns[order, 0].reshape(2, 2, 2, 4)  # [pair, place in the pair, t]
        words = upper[:, 0] // 2
        if (upper != lower).any() or (upper != 2 * words[:, None] + np.arange(2)[:, None]).any():
            return None
        word_places = np.concatenate([words, words + SHAPE.k // 2]).T
        return cls(tuple(order.argsort().tolist()), tuple(word_places.ravel().tolist()))
