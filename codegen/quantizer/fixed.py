"""Formats that store nothing but a float level for each weight. For them, the nearest level is the best."""

from functools import lru_cache

import numpy as np

from qgen.codegen.codec.modules import module_of
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.fields import split_joined
from qgen.codegen.language.spec import Spec
from qgen.codegen.quantizer.arrays import Module, on_device
from qgen.codegen.quantizer.books import arranged
from qgen.codegen.quantizer.loops.book import Edges
from qgen.codegen.quantizer.loops.nearest import find_cells
from qgen.codegen.quantizer.planning.algebra import ZERO


def is_fixed(spec: Spec) -> bool:
    book = spec.codebook
    if not book.is_float or book.width > 1 or len(spec.fields) > len(book.code_fields) or spec.storage.gray_words:
        return False
    scale, offset = _scale_and_offset(spec)
    return bool(scale and np.isfinite([scale, offset]).all())


def nearest_codes(spec: Spec, values: Array) -> dict[str, Array]:
    """A weight beyond all finite levels gets the last of them."""
    xp, (scale, offset) = module_of(values), _scale_and_offset(spec)
    (edges, codes), cells = _cells(xp, spec), xp.empty(values.size, np.int32)
    largest = np.finfo(np.float32).max
    find_cells.over(values.size)(edges, ((values - offset) / scale).clip(-largest, largest).ravel(), cells)
    return split_joined(spec.codebook.code_fields, codes.take(cells).reshape(values.shape))


def _scale_and_offset(spec: Spec) -> list[np.float32]:
    return [np.float32(spec.evaluate(expr, {}).item()) for expr in (spec.scale, spec.offset or ZERO)]


@lru_cache(maxsize=16)
def _cells(xp: Module, spec: Spec) -> tuple[Edges, Array]:
    """The edges, and the code for each cell."""
    books = arranged(spec, np.zeros(1, int), variant_unit=1)
    return on_device(xp, books.fine.edges), xp.asarray(books.codes[0].take(books.fine.cells[0, 0]))
