"""Finds the codebook entry that is nearest to some targets, with each squared distance times its importance.

Targets and importance are float32 [weights of a group, groups]. A matcher answers with a cell for each code that is to
be chosen. A cell is an index into the matcher's tables of codes and levels.
"""

import math

import numpy as np

from qgen.codegen.language.expressions import Array
from qgen.codegen.quantizer.arrays import Module

_SEARCHED_WHOLE = 1024  # entries
_OVERLAP = 12  # the buckets that an entry lies in, on average
_TILE = 32  # targets of one bucket that share a matrix product


def cheapest_of_odd(bits: Array, costs: Array, unit: int) -> Array:
    """In each run of `unit` that has an odd number of bits set, marks the one place where a change costs least."""
    shape = (-1, unit, bits.shape[1])
    least = costs.reshape(shape) == costs.reshape(shape).min(axis=1, keepdims=True)
    odd = bits.reshape(shape).sum(axis=1, dtype=np.uint8) % 2 == 1
    marks: Array = least.copy()
    for place in range(unit):
        marks[:, place] &= odd
        odd &= ~least[:, place]
    return marks.reshape(bits.shape)


class ScalarMatcher:
    """Levels are whole numbers, so the nearest is the same throughout a cell that is half a unit wide.

    `words` lists the places of the codes that share a Gray-coded word, and so must have an even number of bits set
    between them. The second half of the tables holds, for each cell, the nearest code of the other parity.
    """

    def __init__(self, xp: Module, codes: Array, levels: Array, words: Array | None) -> None:
        self._xp, self._words = xp, None if words is None else xp.asarray(words)
        distances = np.abs(np.arange(-255.5, 256)[:, None] / 2 - levels[:, 0])
        chosen, parities = distances.argmin(axis=1), np.bitwise_count(codes) % 2
        others = np.where(parities == parities[chosen, None], np.inf, distances).argmin(axis=1)
        chosen = np.concatenate([chosen, others])
        self.codes, self._parities = xp.asarray(codes[chosen]), xp.asarray(parities[chosen])
        self._levels: Array = xp.asarray(levels[chosen, 0], np.float32)

    def nearest(self, targets: Array, importance: Array) -> Array:
        halves = 2 * targets
        halves += 256
        cells: Array = halves.clip(0, 511, out=halves).astype(np.intp)
        if self._words is None:
            return cells
        first, second = self.levels(cells), self.levels(cells + 512)
        costs = importance * (second - first) * (second + first - 2 * targets)
        order = (self._xp.arange(0, len(cells), self._words.size)[:, None] + self._words.ravel()).ravel()
        cells[order] += 512 * cheapest_of_odd(self._parities.take(cells)[order], costs[order], self._words.shape[1])
        return cells

    def levels(self, cells: Array) -> Array:
        return self._levels.take(cells)


class GridMatcher:
    """Finds the distances to all entries in one matrix product.

    But for a constant, a distance is (importance * targets, importance) . (-2 * levels, levels^2).
    """

    def __init__(self, xp: Module, codes: Array, levels: Array) -> None:
        self._xp, self._width = xp, levels.shape[1]
        self._scores_at_once = 1 << 17 if xp is np else 1 << 27
        self.codes = xp.asarray(codes)
        self._levels: Array = xp.asarray(levels, np.float32)
        points = levels.astype(np.float32)
        if len(points) <= _SEARCHED_WHOLE:
            self._terms, self._members = xp.asarray(_terms(points).T.copy()), None
        else:
            centres, members = _buckets(points)
            self._terms, self._members = xp.asarray(_terms(centres).T.copy()), xp.asarray(members)
            self._member_terms = xp.asarray(_terms(points)[members].transpose(0, 2, 1).copy())

    def nearest(self, targets: Array, importance: Array) -> Array:
        xp, shape = self._xp, (-1, self._width, targets.shape[1])
        parts = [part.reshape(shape).transpose(0, 2, 1) for part in (importance * targets, importance)]
        queries = xp.concatenate(parts, axis=2).reshape(-1, 2 * self._width)
        step = max(1, self._scores_at_once // self._terms.shape[1])
        best = xp.concatenate(
            [(queries[at : at + step] @ self._terms).argmin(axis=1) for at in range(0, len(queries), step)]
        )
        return (best if self._members is None else self._within(best, queries, self._members)).reshape(-1, shape[2])

    def levels(self, cells: Array) -> Array:
        return self._levels.take(cells, axis=0).transpose(0, 2, 1).reshape(-1, cells.shape[1])

    def _within(self, buckets: Array, queries: Array, members: Array) -> Array:
        """Sorts the queries into tiles that each belong to one bucket, and searches that bucket."""
        xp = self._xp
        order, counts = buckets.astype(np.uint16).argsort(kind="stable"), xp.bincount(buckets, minlength=len(members))
        tiles = (counts + _TILE - 1) // _TILE
        shifts = _TILE * (tiles.cumsum() - tiles) - (counts.cumsum() - counts)
        places = xp.empty_like(order)
        places[order] = xp.arange(len(order)) + shifts[buckets[order]]
        tiled = xp.zeros((int(tiles.sum()), _TILE, queries.shape[1]), np.float32)
        tiled.reshape(-1, queries.shape[1])[places] = queries
        owners = xp.searchsorted(tiles.cumsum(), xp.arange(len(tiled)), side="right")
        step = max(1, self._scores_at_once // (_TILE * members.shape[1]))
        best = [
            (tiled[at : at + step] @ self._member_terms[owners[at : at + step]]).argmin(axis=2)
            for at in range(0, len(tiled), step)
        ]
        entries: Array = members[buckets, xp.concatenate(best).ravel()[places]]
        return entries


def _terms(points: Array) -> Array:
    return np.concatenate([-2 * points, points * points], axis=1)


def _buckets(points: Array) -> tuple[Array, Array]:
    """k-means centres, and the entries round each. Buckets overlap, so that a target near an edge loses little."""
    count, rng = round(math.sqrt(_OVERLAP * len(points) / 2)), np.random.default_rng(0)
    sample = points[rng.permutation(len(points))[: 16 * count]]
    centres = sample[:count].copy()
    for _ in range(6):
        owners = (np.square(centres).sum(axis=1) - 2 * sample @ centres.T).argmin(axis=1)
        sums, sizes = centres.copy(), np.bincount(owners, minlength=count) + 1
        np.add.at(sums, owners, sample)
        centres = (sums / sizes[:, None]).astype(np.float32)
    size, squares = min(2 * count, 4096), np.square(points).sum(axis=1)
    return centres, np.stack([np.argpartition(squares - 2 * (points @ centre), size)[:size] for centre in centres])
