"""Arranges a format's codebook for the search."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from qgen.codegen.language.codebook import Codebook
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.fields import total_bits
from qgen.codegen.language.spec import Spec
from qgen.codegen.quantizer.cells import cells_for
from qgen.codegen.quantizer.levels import ends_of, usable_codes
from qgen.codegen.quantizer.loops.book import PLACE_BITS, Book, Edges

_MOST_DIGIT_LISTS = 3**8
_PLACES_A_WEIGHT = 16  # of a code, in a list that digits number
_ROUGH_SHARE = 4  # the rough book has a quarter of each list
_SEARCHED_WHOLE = 1024  # entries, if there are no digits
_OVERLAP = 48  # the lists round centres that an entry lies in, on average
_FINER = 512  # float levels are multiplied by this before their distances are ranked
_VECTOR = 32  # a list has a multiple of this many places, which a CPU searches at once


class Books(NamedTuple):
    """The books differ only for grids, where the rough one has shorter lists, for comparing scales."""

    fine: Book
    rough: Book
    codes: Array  # [variants, entries]: the code that stores each entry


class _Lists(NamedTuple):
    """A variant's part of a grid's `Book`."""

    exact: Array
    centres: Array
    members: Array


def with_digits(book: Codebook) -> Codebook:
    """The codebook with a one-bit field of its codes taken as a variant, if only that lets digits number its lists."""
    if book.variant_fields or _base_of(book.levels) or not np.isfinite(book.levels).all():
        return book
    for place, field in enumerate(book.code_fields):
        if field.bits == 1 and len(book.code_fields) > 1:
            halves = book.levels.reshape(-1, 2, 1 << total_bits(book.code_fields[:place]), book.width).swapaxes(0, 1)
            if _base_of(levels := halves.reshape(2, -1, book.width)):
                return Codebook(tuple(other for other in book.code_fields if other != field), (field,), levels)
    return book


def arranged(spec: Spec, variants: Array, variant_unit: int) -> Books:
    """The books, on the host, for these variants of the spec's codebook."""
    book, words = spec.codebook, _gray_words(spec)
    levels = book.levels[variants]
    is_negative = levels <= 0 if ends_of(book)[1].max() <= 0 else levels < 0
    levels = np.abs(levels) if spec.signs else levels
    # Where two codes differ only in their signs, the one without negative levels is taken.
    order = is_negative[0].any(axis=1).argsort(kind="stable")
    usable = [order[own[order]] for own in usable_codes(book)[variants]]
    distinct = [own[_first_of_each(variant[own], own, words)] for variant, own in zip(levels, usable, strict=True)]
    codes = np.stack([np.pad(own, (0, max(map(len, distinct)) - len(own)), "edge") for own in distinct])
    levels, is_negative = (np.take_along_axis(array, codes[..., None], axis=1) for array in (levels, is_negative))
    is_odd, steps = np.bitwise_count(codes) % 2 == 1, np.unique(np.diff(levels.astype(np.float64).ravel()))
    base = _base_of(levels)
    if book.width == 1:
        edges, cells = _scalar_cells(levels[..., 0], codes, is_odd if words.size else None)
        lists = [_Lists(np.full(1, -1), np.zeros((1, 1, 1), np.float32), np.zeros((1, 1), int))] * len(levels)
    else:
        edges, cells = _digit_cells(levels if base else levels[:, :1])
        lists = [_grid_lists(variant.tobytes(), levels.dtype.name, book.width, base) for variant in levels]
    exact, centres, members = map(np.stack, zip(*lists, strict=True))
    points = np.stack([variant.T[:, own].transpose(1, 0, 2) for variant, own in zip(levels, members, strict=True)])
    fine = Book(
        levels=levels.astype(np.float32),
        variant_unit=variant_unit,
        has_signs=spec.signs is not None,
        parity_unit=spec.signs.field.bits + 1 if spec.signs and spec.signs.parity else 0,
        is_negative=is_negative,
        levels_upset_parity=bool(spec.signs and spec.signs.parity and is_negative.any() != is_negative.all()),
        step=np.float32(steps[0] if len(steps) == len(levels) == book.width == 1 else 0),
        edges=edges,
        cells=cells.astype(np.int32),
        words=words.astype(np.int32),
        is_odd=is_odd,
        base=base,
        exact=exact.astype(np.int32),
        centres=centres,
        points=np.ascontiguousarray(points[..., :0] if book.is_float else points, np.int8),
        float_points=np.ascontiguousarray(points if book.is_float else points[..., :0], np.float32),
        members=members.astype(np.int32),
    )
    places = members.shape[2] if members.shape[1] == 1 else members.shape[2] // _ROUGH_SHARE
    shortened = {name: getattr(fine, name)[..., :places].copy() for name in ("points", "float_points", "members")}
    rough = fine._replace(**shortened)
    return Books(fine, rough, codes.astype(np.min_scalar_type(book.levels.shape[1] - 1)))


def _base_of(levels: Array) -> int:
    """How many values a weight can have in a variant, if their combinations are few enough to have a list each."""
    (_, count, width), base = levels.shape, max(len(np.unique(variant)) for variant in levels)
    return base if width > 1 and base**width <= _MOST_DIGIT_LISTS and count > 8 * width else 0


def _first_of_each(levels: Array, codes: Array, words: Array) -> Array:
    """The first of the codes with the same levels and, in words, parity. Scalar levels come out in rising order."""
    if levels.shape[1] == 1:
        keys = 2 * np.unique(levels[:, 0], return_inverse=True)[1] + np.bitwise_count(codes) % 2 * (words.size > 0)
    else:
        keys = levels if levels.dtype == np.float32 else levels.view(f"u{levels.shape[1]}").ravel()
    return np.unique(keys, return_index=True, axis=0)[1]


def _scalar_cells(levels: Array, codes: Array, is_odd: Array | None) -> tuple[Edges, Array]:
    """Takes [variants, entries]. A float halfway between two levels gets the even code, as in IEEE's rounding."""
    masks = np.ones((len(levels), 1, levels.shape[1]), bool)
    if is_odd is not None:
        masks = np.stack([masks[:, 0], ~is_odd, is_odd], axis=1)
        masks[~masks.any(axis=2), 0] = True
    chosen = [(variant, np.flatnonzero(mask)) for variant, own in enumerate(masks) for mask in own]
    edges, places = cells_for([levels[at] for at in chosen], [codes[at] % 2 == 0 for at in chosen])
    cells = [entries[own] for (_, entries), own in zip(chosen, places, strict=True)]
    return edges, np.reshape(cells, (*masks.shape[:2], -1))


def _digit_cells(levels: Array) -> tuple[Edges, Array]:
    digits = [np.unique(variant) for variant in levels]
    edges, places = cells_for(digits, [own > 0 for own in digits])
    return edges, np.stack(places)[:, None]


@lru_cache(maxsize=32)
def _grid_lists(levels: bytes, dtype: str, width: int, base: int) -> _Lists:
    """Takes the levels as bytes, so that all readings of a spec share the work."""
    points = np.frombuffer(levels, dtype).reshape(-1, width).astype(np.float32)
    centres = np.zeros((1, width), np.float32)
    if base:
        digits = np.unique(points)
        corners = digits.take(np.indices([base] * width).reshape(width, -1).T, mode="clip")
        members = _nearest_entries(corners, points, _PLACES_A_WEIGHT * width)
        exact = np.where((points[members[:, 0]] == corners).all(axis=1), members[:, 0], -1)
    elif len(points) <= _SEARCHED_WHOLE:
        members, exact = _nearest_entries(centres, points, len(points)), np.full(1, -1)
    else:
        centres = _cluster_centres(points)
        centres = centres if dtype == "float32" else centres.round()
        members = _nearest_entries(centres, points, min(8 * len(centres), 1 << PLACE_BITS))
        exact = np.full(len(centres), -1)
    return _Lists(exact, centres.T[None].copy(), members)


def _nearest_entries(centres: Array, points: Array, count: int) -> Array:
    """For each centre, the nearest entries in order. The last is repeated to fill a vector."""
    if (points != points.round()).any():  # distances are cut to whole numbers, and must still tell the entries apart
        centres, points = (_FINER * array.astype(np.float64).clip(-_FINER, _FINER) for array in (centres, points))
    count, squares, found = min(count, len(points)), np.square(points).sum(axis=1), []
    for some in np.array_split(centres, -(-len(centres) * len(points) // (1 << 18))):
        keys = (squares - 2 * some @ points.T).astype(np.int64) * len(points) + np.arange(len(points))
        keys.partition(count - 1)
        found.append(np.sort(keys[:, :count]) % len(points))
    return np.pad(np.concatenate(found), ((0, 0), (0, -count % _VECTOR)), "edge")


def _cluster_centres(points: Array) -> Array:
    """By k-means. The lists round them overlap, so that a target near an edge loses little."""
    count, rng = _VECTOR * round(math.sqrt(_OVERLAP * len(points) / 8) / _VECTOR), np.random.default_rng(0)
    sample = points[rng.permutation(len(points))[: 16 * count]]
    centres = sample[:count].copy()
    for _ in range(6):
        owners = (np.square(centres).sum(axis=1) - 2 * sample @ centres.T).argmin(axis=1)
        sums, sizes = centres.copy(), np.bincount(owners, minlength=count) + 1
        np.add.at(sums, owners, sample)
        centres = (sums / sizes[:, None]).astype(np.float32)
    return centres


def _gray_words(spec: Spec) -> Array:
    """[words, codes]: the places in a group of the codes that share each Gray-coded word.

    Empty unless the words hold only scalar codes, and hold them in the same way in every group.
    """
    field, *others = spec.codebook.code_fields
    group, storage = spec.group_size(spec.block), spec.storage
    words = (storage.positions[field.name] - 8 * storage.size) // 16
    if others or spec.codebook.width > 1 or (words != words[:, :1]).any() or words.size != 16 * len(storage.gray_words):
        return np.zeros((0, 1), int)
    groups = words[:, 0].reshape(-1, group)
    order = np.argsort(groups[0], kind="stable")
    runs = groups[:, order].reshape(-1, 16 // field.bits) if group * field.bits % 16 == 0 == 16 % field.bits else None
    is_alike = runs is not None and runs.min() >= 0 and (runs == runs[:, :1]).all()
    return order.reshape(-1, 16 // field.bits) if is_alike else np.zeros((0, 1), int)
