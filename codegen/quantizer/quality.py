"""How well a format quantizes, beside how well its codebook could."""

import math
from typing import NamedTuple

import numpy as np

from qgen.codegen.codec.rows import dequantize
from qgen.codegen.language.spec import Spec
from qgen.codegen.quantizer.blas import one_blas_thread
from qgen.codegen.quantizer.candidates import free_errors
from qgen.codegen.quantizer.chunks import quantize, stored_weights

DEVIATION = 0.02  # of the Gaussian weights that are tried, about that of a real layer
_ROWS, _LEAST_COLUMNS = 16, 1024


class Quality(NamedTuple):
    """Root-mean-square errors, relative to the weights."""

    stored: float
    with_free_scales: float  # if each group could have any scale, and any offset where the format has one


def gaussian_quality(spec: Spec) -> Quality:
    shape = _ROWS, math.ceil(_LEAST_COLUMNS / spec.block) * spec.block
    values = DEVIATION * np.random.default_rng(0).standard_normal(shape, np.float32)
    misses = dequantize(spec, quantize(spec, values)) - values
    with np.errstate(all="ignore"), one_blas_thread():
        free = free_errors(spec, stored_weights(spec, values), np.ones_like(values))
    return Quality(*(math.sqrt(errors.sum() / np.square(values).sum()) for errors in (np.square(misses), free)))
