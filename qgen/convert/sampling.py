"""Estimates the error that formats would give a model, from some rows of each tensor."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Protocol

from qgen.codegen.format import Format
from qgen.codegen.language.expressions import Array
from qgen.convert import slabs
from qgen.convert.side_scales import standing_alone
from qgen.gguf.imatrix import Imatrix, Named, importance_of
from qgen.runtime.verify.checks import spread

_SAMPLED_WEIGHTS = 1 << 21  # of a model, unless that leaves a tensor fewer than _LEAST_ROWS
_LEAST_ROWS = 8


class Sampled(Named, Protocol):
    """A GGUF file's tensor, or other weights that give some of their rows."""

    def rows(self, which: Array) -> Array: ...


def sampled_errors(
    tensors: Mapping[Format, Sequence[Sampled]], imatrix: Imatrix, device: str, threads: int | None = None
) -> Iterator[float]:
    """The relative error of each format on its tensors."""
    work = (slab for fmt, own in tensors.items() for slab in sampled_slabs(fmt, own, imatrix))
    with closing(slabs.convert_all(work, device, threads)) as done:
        for own in tensors.values():
            yield slabs.relative_error([(math.prod(tensor.shape), *next(done)[1:]) for tensor in own])


def sampled_slabs(fmt: Format, tensors: Sequence[Sampled], imatrix: Imatrix) -> Iterator[slabs.Slab]:
    """Some rows of each tensor."""
    share = _SAMPLED_WEIGHTS / sum(math.prod(tensor.shape) for tensor in tensors)
    for tensor in tensors:
        count = math.prod(tensor.shape[:-1])
        rows, importance = spread(count, max(_LEAST_ROWS, round(share * count))), importance_of(tensor, imatrix)
        of_rows = None if importance is None else importance[rows // tensor.shape[-2]]
        yield slabs.Slab(tensor.name, tensor.rows(rows), of_rows, standing_alone(fmt))
