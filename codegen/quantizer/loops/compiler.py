"""Turns a Python function into a loop that runs on the device of its arrays.

A loop works on independent lanes, such as groups of weights, and its first argument says on which. A CPU gives it all
lanes, and a GPU gives each thread one. Lanes lie side by side in memory, and the innermost `for` runs over them. So a
CPU uses its vector instructions, and a GPU's threads read together.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

import numba
import numpy as np

from qgen.codegen.codec.modules import module_of
from qgen.codegen.language.expressions import Array

Arguments = ParamSpec("Arguments")
Function = TypeVar("Function", bound=Callable[..., Any])
Lanes = tuple[int, int]  # the first, and the one after the last

CACHED_LANES = 256  # a loop that makes many passes takes this many at a time, so that they stay in a CPU's cache
PADDING = 16  # lanes; rows whose length is a power of two would compete for the same places in a cache
# Sums keep their order, so a lane's result does not depend on its place. No loop allocates, so none counts references.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract"}, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_VERSION = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()[:12]


def part(function: Function) -> Function:
    """Marks a function that loops call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """Marks a part that is compiled into each of its callers, where constant arguments unroll it."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))


@inlined
def each(lanes: Lanes) -> range:
    """The lanes as unsigned numbers, since a test for a negative index would rule out vector instructions."""
    return range(np.uint64(lanes[0]), np.uint64(lanes[1]))


@inlined
def pick(condition: bool | np.bool, chosen: Any, other: Any) -> Any:
    """Both values are at hand before the choice, so it is compiled without a branch."""
    return chosen if condition else other


@inlined
def quotient(dividend: np.float32, divisor: np.float32) -> np.float32:
    """0 where the divisor is 0."""
    return dividend / (divisor if divisor else np.float32(np.inf))


@inlined
def bits_of(number: np.float32) -> np.int32:
    return np.float32(number).view(np.int32)


@inlined
def negated_if(condition: bool | np.bool, number: np.float32) -> np.float32:
    return np.int32(bits_of(number) ^ np.int32(condition) << 31).view(np.float32)


@inlined
def blended(mask: np.int32, chosen: Any, other: Any) -> np.int32:
    """Picks an integer by a mask of all bits or none. Storing a `pick` over one of its values is slow on some CPUs."""
    return np.int32(other ^ (chosen ^ other) & mask)


@part
def take_wins(lanes: Lanes, masks: Array, new: Array, kept: Array) -> None:
    """Copies the floats of those lanes whose mask is set."""
    for lane in each(lanes):
        kept[lane] = np.int32(blended(masks[lane], bits_of(new[lane]), bits_of(kept[lane]))).view(np.float32)


@inlined
def clamped(number: Any, lowest: Any, highest: Any) -> Any:
    """A NaN gives `lowest`."""
    number = number if number > lowest else lowest
    return number if number < highest else highest


class Loop(Generic[Arguments]):
    """Decorates a function of its lanes, then of numbers, C-contiguous arrays and tuples of those. An array is last."""

    def __init__(self, body: Callable[Concatenate[Lanes, Arguments], None]) -> None:
        body.__qualname__ += _VERSION  # Numba's cache watches only this file of the loop, and not those of its parts
        self.body: Any = numba.njit(nogil=True, **_OPTIONS)(body)
        with suppress(RuntimeError):  # no folder can be written
            self.body.enable_caching()

    def over(self, count: int, run: int = 1) -> Callable[Arguments, None]:
        """The function that runs `count` lanes. Each `run` of neighbouring lanes goes to the same thread."""

        def call(*arguments: Any) -> None:
            if module_of(arguments[-1]) is np:
                self.body((0, count), *arguments)
            elif count:
                from qgen.codegen.quantizer.loops.gpu import launch

                launch(self.body, count // run, run, arguments)

        return cast(Callable[Arguments, None], call)
