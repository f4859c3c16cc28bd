"""The weights that tables are learnt from, as the format stores them."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from qgen.codegen.codec.rows import decode_rows, pack_nearest
from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.spec import Spec
from qgen.codegen.quantizer import chunks


class Rows(NamedTuple):
    """Some rows of a matrix, and any importance that broadcasts to them."""

    name: str
    values: Array
    importance: Array | None


class _Pieces(NamedTuple):
    """Blocks, or whole rows of one length if the format has a header. Both are float32 [pieces, weights]."""

    values: Array
    importance: Array


class Sample:
    def __init__(self, parts: Iterable[_Pieces]) -> None:
        self.parts = [part for part in parts if part.values.size]
        self.size = sum(part.values.size for part in self.parts)

    def share(self, which: int, count: int) -> "Sample":
        """One of so many even shares."""
        return Sample(_Pieces(*(array[which::count] for array in part)) for part in self.parts)

    def without(self, which: int, count: int) -> "Sample":
        return Sample(_Pieces(*(np.delete(array, np.s_[which::count], 0) for array in part)) for part in self.parts)

    def quantized(self, spec: Spec) -> Iterator[tuple[Array, Array, dict[str, Array]]]:
        """Values, their importance, and their raw fields."""
        for values, importance in self.parts:
            yield values, importance, chunks.fields(spec, values, importance)

    def error(self, spec: Spec) -> float:
        """The relative error, with the importance."""
        error = energy = 0.0
        for values, importance, raws in self.quantized(spec):
            misses = values - decode_rows(spec, pack_nearest(spec, raws))
            error += float((importance * misses.astype(np.float64) ** 2).sum())
            energy += float((importance * values.astype(np.float64) ** 2).sum())
        return math.sqrt(error / energy) if energy else 0.0


def sample_of(spec: Spec, matrices: Iterable[Rows], most_weights: int) -> Sample:
    """Each matrix counts by its relative error and its rows here. The pieces are shuffled, always in the same way."""
    by_length: dict[int, list[_Pieces]] = {}
    for rows in matrices:
        try:
            pieces = _pieces_of(spec, rows)
        except Error as error:
            raise Error(f"tensor {rows.name}: {error}") from None
        by_length.setdefault(pieces.values.shape[1], []).append(pieces)
    parts, rng = [], np.random.default_rng(0)
    for alike in by_length.values():
        order = rng.permutation(sum(len(pieces.values) for pieces in alike))
        parts.append(_Pieces(*(np.concatenate(arrays)[order] for arrays in zip(*alike, strict=True))))
    sample = Sample(parts)
    return sample.share(0, max(1, round(sample.size / most_weights)))


@np.errstate(all="ignore")
def _pieces_of(spec: Spec, rows: Rows) -> _Pieces:
    """Leaves out the pieces that are all zeros, from which nothing can be learnt."""
    spec.row_bytes(columns := rows.values.shape[-1])
    found = list(chunks.checked_chunks(spec, rows.values, rows.importance))
    values = np.concatenate([chunks.stored_weights(spec, chunk) for _, chunk, _ in found])
    importance = np.concatenate([chunks.stored_importance(spec, own) for _, _, own in found])
    importance = (importance / np.mean(importance * values.astype(np.float64) ** 2)).clip(0, 1e30).astype(np.float32)
    values, importance = (
        array.reshape(-1, columns if spec.header.size else spec.block) for array in (values, importance)
    )
    return _Pieces(values[values.any(axis=1)], importance[values.any(axis=1)])
