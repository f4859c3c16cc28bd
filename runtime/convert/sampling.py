"""Estimates the error that formats would give a model, from some rows of each tensor."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing

from qgen.codegen.format import Format
from qgen.runtime.checks import spread
from qgen.runtime.convert import slabs
from qgen.runtime.gguf_file import Tensor
from qgen.runtime.imatrix import Imatrix, importance_of

_SAMPLED_WEIGHTS = 1 << 21  # of a model, unless that leaves a tensor fewer than _LEAST_ROWS
_LEAST_ROWS = 8


def sampled_errors(
    tensors: Sequence[Tensor], formats: Sequence[Format], imatrix: Imatrix, device: str
) -> Iterator[float]:
    share, samples = _SAMPLED_WEIGHTS / sum(math.prod(tensor.shape) for tensor in tensors), []
    for tensor in tensors:
        count = math.prod(tensor.shape[:-1])
        rows, importance = spread(count, max(_LEAST_ROWS, round(share * count))), importance_of(tensor, imatrix)
        samples.append(
            (tensor.name, tensor.rows(rows), None if importance is None else importance[rows // tensor.shape[-2]])
        )
    with closing(
        slabs.convert_all((slabs.Slab(*sample, fmt) for fmt in formats for sample in samples), device)
    ) as done:
        for _ in formats:
            yield slabs.relative_error([(math.prod(tensor.shape), *next(done)[1:]) for tensor in tensors])
