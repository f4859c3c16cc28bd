"""The levels that the search may use, and the size at which it sees float levels."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np

from qgen.codegen.language.codebook import Codebook
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.fields import split_joined
from qgen.codegen.language.spec import Spec
from qgen.codegen.quantizer.planning.algebra import number, product

MOST_VARIANTS = 16  # that are tried
REACH = 128  # the search puts a group's largest weight on a level of at most this size
# Where levels repeat in every octave from this size up, as a wide float's do, a larger scale loses nothing.
_SMALLEST_OCTAVE, _WIDE_REACH = 2.0**-14, 256
_MOST_OCTAVES = 120  # by which levels are resized


@lru_cache(maxsize=128)
def usable_codes(book: Codebook) -> Array:
    """bool [variants, codes]: those that can be stored, and whose levels are finite."""
    usable = np.zeros(book.levels.shape[:2], bool)
    usable[:, book.storable_codes] = True
    raws = split_joined(book.variant_fields, np.arange(len(usable)))
    for field in book.variant_fields:
        usable[raws[field.name] >= field.choices] = False
    usable &= np.isfinite(book.levels).all(axis=2)
    return usable


def tried_variants(book: Codebook) -> Array:
    """All variants that have a usable code, or as many as are tried, evenly spaced."""
    variants = np.flatnonzero(usable_codes(book).any(axis=1))
    tried: Array = variants[np.linspace(0, len(variants) - 1, min(len(variants), MOST_VARIANTS)).astype(int)]
    return tried


@lru_cache(maxsize=128)
def ends_of(book: Codebook) -> tuple[Array, Array]:
    """The lowest and the highest usable level of each variant that has any, as float64."""
    usable = usable_codes(book)
    levels, mask = book.levels[usable.any(axis=1)].astype(np.float64), usable[usable.any(axis=1), :, None]
    return levels.min(axis=(1, 2), where=mask, initial=np.inf), levels.max(axis=(1, 2), where=mask, initial=-np.inf)


@lru_cache(maxsize=64)
def resized(spec: Spec) -> Spec:
    """The same format, with its float levels brought to an int8's size by a power of two from its scale."""
    book = spec.codebook
    if not book.is_float:
        return spec
    sizes = np.unique(np.abs(book.levels[usable_codes(book)]).astype(np.float64))
    largest = min(sizes[-1], _WIDE_REACH) if _repeat_in_octaves(sizes) else sizes[-1]
    octaves = min(max(math.floor(math.log2(REACH / (largest or REACH))), -_MOST_OCTAVES), _MOST_OCTAVES)
    with np.errstate(all="ignore"):
        book = replace(book, levels=book.levels * np.float32(2.0**octaves))
    return replace(spec, scale=product([spec.scale, number(2.0**-octaves)]), codebook=book)


def _repeat_in_octaves(sizes: Array) -> bool:
    halves = sizes[sizes >= 2 * _SMALLEST_OCTAVE] / 2
    return len(halves) > 0 and bool(np.isin(halves, sizes).all())
