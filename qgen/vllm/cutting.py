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
        """Its columns are in the file's order."""
        stored = self._with_own_rows()
        assert stored.format
        return cut_columns(stored.format, stored.packed(), self.columns, stored.tensor.name, stored.columns)

    def packed_inputs(self) -> Array | None:
        """Which of its columns each packed one is, if those are in another order."""
        if not self.stored.format or self.stored.columns is None:
            return None
        return self.stored.columns[self.columns.start : self.columns.stop].argsort()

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


def cut_columns(fmt: Format, packed: Array, columns: range, name: str, places: Array | None = None) -> Array:
    """Packed rows that have only these columns, and each its own header. `places` are those of all in the file."""
    total, header = fmt.columns(packed.shape[-1]), fmt.header.size
    if len(columns) == total:
        return packed
    block_of = (np.arange(total) if places is None else places) // fmt.block

    def is_whole(part: Array) -> bool:
        return len(np.unique(part)) * fmt.block == len(part)

    if not is_whole(own := block_of[columns.start : columns.stop]):
        divisors = (size for size in range(1, total // fmt.block + 1) if total % size == 0)
        sizes = ", ".join(str(size) for size in divisors if all(map(is_whole, np.split(block_of, size))))
        raise Error(
            f"{name} has {total} columns in {fmt.name}, whose blocks of {fmt.block} cannot be cut into parts of "
            f"{len(columns)}; the sizes of tensor parallelism that can cut it are {sizes}"
        )
    blocks = packed[..., header:].reshape(*packed.shape[:-1], -1, fmt.storage.size)[..., np.unique(own), :]
    return np.concatenate([packed[..., :header], blocks.reshape(*packed.shape[:-1], -1)], axis=-1)
