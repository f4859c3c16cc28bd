"""Small operations on NumPy or CuPy arrays. Both are typed as `Array`, and `xp` is the module that has their functions.

Flat arrays hold one number for each group of weights, row after row. A run is a number of neighbouring groups.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from qgen.codegen.codec.modules import module_of
from qgen.codegen.language.expressions import Array

Module = ModuleType


def on_device(xp: Module, item: Any) -> Any:
    """A tuple of the same type, with its arrays in the module `xp`."""
    if isinstance(item, tuple):
        return tuple.__new__(type(item), (on_device(xp, part) for part in item))
    return xp.asarray(item) if isinstance(item, np.ndarray) else item


def where(condition: Array, chosen: Array | np.float32 | int, other: Array | np.float32) -> Array:
    result: Array = module_of(condition).where(condition, chosen, other)
    return result


def divide(dividend: Array | np.float32, divisor: Array) -> Array:
    """The quotient, or 0 where the divisor is 0."""
    return dividend / where(divisor == 0, np.float32(np.inf), divisor)


def spread(array: Array, run: int) -> Array:
    """Each number repeated for all groups of its run."""
    return array if run == 1 else array.repeat(run, axis=-1)


def run_sums(array: Array, run: int) -> Array:
    return array if run == 1 else array.reshape(-1, run).sum(axis=1)


def run_maxima(array: Array, run: int) -> Array:
    return array if run == 1 else array.reshape(-1, run).max(axis=1)


def run_minima(array: Array, run: int) -> Array:
    return array if run == 1 else array.reshape(-1, run).min(axis=1)


def run_means(array: Array, importance: Array, run: int) -> Array:
    if run == 1:
        return array
    return divide(run_sums(importance.astype(np.float64) * array, run), run_sums(importance, run)).astype(np.float32)


def merged(wins: Array, new: Mapping[str, Array], old: Mapping[str, Array]) -> dict[str, Array]:
    """Each array of `new` where it wins, and of `old` elsewhere."""
    return {name: array if new[name] is array else where(wins, new[name], array) for name, array in old.items()}
