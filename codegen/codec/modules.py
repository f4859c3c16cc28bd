"""The quantizer runs on NumPy or on CuPy: it takes its functions from the module that an array belongs to."""

import sys
from typing import Any

import numpy as np

from qgen.codegen.language.expressions import Array


def module_of(array: object) -> Any:
    cupy = sys.modules.get("cupy")
    return cupy if cupy and isinstance(array, cupy.ndarray) else np


def to_host(array: Any) -> Array:
    return np.asarray(array if module_of(array) is np else array.get())


def release_unused(xp: Any) -> None:
    """CuPy keeps what was freed, but arrays of other sizes seldom fit it. This gives it back, if it is much."""
    if xp is not np and (pool := xp.get_default_memory_pool()).free_bytes() > 1 << 30:
        pool.free_all_blocks()
