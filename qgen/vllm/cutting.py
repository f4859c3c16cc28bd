"""A rank's part of a matrix, or of a stack of them. Only that part is read from the file."""

from typing import NamedTuple

import numpy as np

from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.codegen.language.expressions import Array
from qgen.models.tensors import Stored


class Part(NamedTuple):
    """Rows past the matrix's last one repeat it: vLLM pads a vocabulary, and never reads those."""

    stored: Stored
    rows: range
    columns: range

    def packed(self) -> Array:
        assert self.stored.format
        return cut_columns(self.stored.format, self._with_own_rows().packed(), self.columns, self.stored.tensor.name)

    def values(self) -> Array:
        return self._with_own_rows().values()[..., self.columns.start : self.columns.stop]

    def _with_own_rows(self) -> Stored:
        stored, rows, (*experts, count, columns) = self.stored, self.rows, self.stored.shape
        own: slice | Array
        if isinstance(stored.rows, slice) and rows.stop <= count:  # a slice copies nothing
            own = slice(stored.rows.start + rows.start, stored.rows.start + rows.stop)
        else:
            own = np.r_[stored.rows][np.minimum(rows, count - 1)]
        return stored._replace(rows=own, shape=(*experts, len(rows), columns))


def cut_columns(fmt: Format, packed: Array, columns: range, name: str) -> Array:
    """Packed rows that have only these columns, and each its own header."""
    total, header = fmt.columns(packed.shape[-1]), fmt.header.size
    if len(columns) == total:
        return packed
    if columns.start % fmt.block or columns.stop % fmt.block:
        blocks = total // fmt.block
        sizes = ", ".join(str(size) for size in range(1, blocks + 1) if blocks % size == 0)
        raise Error(
            f"{name} has {total} columns in {fmt.name}, whose blocks of {fmt.block} cannot be cut into parts of "
            f"{len(columns)}; the sizes of tensor parallelism that can cut it are {sizes}"
        )
    first, last = (header + column // fmt.block * fmt.storage.size for column in (columns.start, columns.stop))
    return np.concatenate([packed[..., :header], packed[..., first:last]], axis=-1)
