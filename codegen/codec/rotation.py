"""The rotation of `rotate hadamard N`."""

import numpy as np

from qgen.codegen.codec.modules import module_of
from qgen.codegen.language.expressions import Array


@np.errstate(all="ignore")
def rotated(values: Array, size: int) -> Array:
    """Each run of `size` values along the last axis, times Sylvester's Hadamard matrix over the root of `size`.

    That matrix is its own inverse. The kernels take the same steps in the same order, and so get the same bits.
    """
    if size == 1:
        return values
    xp = module_of(values)
    now = values.reshape(-1, size).T.copy()  # so that every step works on long runs
    then = xp.empty_like(now)
    for stage in range(size.bit_length() - 1):
        pairs, results = (array.reshape(size >> stage + 1, 2, len(now[0]) << stage) for array in (now, then))
        xp.add(pairs[:, 0], pairs[:, 1], out=results[:, 0])
        xp.subtract(pairs[:, 0], pairs[:, 1], out=results[:, 1])
        now, then = then, now
    now *= values.dtype.type(size**-0.5)
    return now.T.copy().reshape(values.shape)
