"""Cuts the line of numbers into cells, within each of which the nearest scalar level is the same."""

from collections.abc import Sequence

import numpy as np

from qgen.codegen.language.expressions import Array
from qgen.codegen.quantizer.loops.book import CELLS, DROPPED_BITS, Edges

_NO_EDGES = Edges(np.zeros(0, np.float32), np.zeros(0, np.int32), first_stride=0)


@np.errstate(over="ignore")
def _edges_between(levels: Array, wins_ties: Array) -> Array:
    """For each two neighbours among rising float levels, the largest float32 that is rounded to the lower."""
    middles = levels[:-1].astype(np.float64) / 2 + levels[1:].astype(np.float64) / 2
    edges = middles.astype(np.float32)
    goes_up = (edges > middles) | ((edges == middles) & wins_ties[1:])
    return np.where(goes_up, np.nextafter(edges, np.float32(-np.inf)), edges)


def _float_cells(lists: Sequence[Array]) -> tuple[Edges, list[Array]]:
    """Cells that serve several lists of edges, and for each list the place in it that each cell is rounded to."""
    edges = np.unique(np.concatenate(lists))
    places = [np.searchsorted(own, np.append(edges, np.float32(np.inf))) for own in lists]
    lowest_bits = np.arange(1 << 32 - DROPPED_BITS, dtype=np.uint32) << DROPPED_BITS
    with np.errstate(invalid="ignore"):
        ends = np.nan_to_num(np.stack([lowest_bits, lowest_bits + (1 << DROPPED_BITS) - 1]).view(np.float32))
    firsts, lasts = np.sort(np.searchsorted(edges, ends), axis=0)
    window = 1 << int((lasts - firsts).max()).bit_length()
    padded = np.pad(edges, (0, window), constant_values=np.inf)
    return Edges(padded, firsts.astype(np.int32), first_stride=window // 2), places


def _whole_cells(levels: Array) -> Array:
    """For integer levels, the place of the first that is nearest to each cell."""
    places: Array = np.abs((np.arange(CELLS) + 0.5 - CELLS / 2)[:, None] / 2 - levels).argmin(axis=1)
    return places


def cells_for(lists: Sequence[Array], ties: Sequence[Array]) -> tuple[Edges, list[Array]]:
    """Cells that serve several lists of rising levels, and for each list the place of the level nearest to each cell.

    `ties` marks the float levels that win against the one below, where a number lies halfway between the two.
    """
    if lists[0].dtype != np.float32:
        return _NO_EDGES, [_whole_cells(levels) for levels in lists]
    return _float_cells([_edges_between(levels, own) for levels, own in zip(lists, ties, strict=True)])
