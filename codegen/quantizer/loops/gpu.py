"""Runs a loop on CuPy arrays, with one thread for each run of lanes."""

from contextlib import suppress
from functools import cache, lru_cache
from importlib.util import find_spec
from types import FunctionType
from typing import Any
from unittest.mock import patch

import numpy as np

from qgen.codegen.codec.modules import module_of
from qgen.codegen.errors import Error

if not find_spec("numba_cuda"):
    raise Error("quantizing on a GPU needs numba-cuda; install qgen with the extra [cupy], or [cupy-cuda12]")

with patch.object(np, "row_stack", np.vstack, create=True):  # numba-cuda 0.30 reads this name, which NumPy 2.5 lacks
    import numba.cuda.fp16  # noqa: F401
    from numba import cuda

_THREADS_A_BLOCK = 64
_FEWEST_BLOCKS = 128  # Numba warns of fewer
_body: Any  # each kernel has its own


def _kernel(threads: int, run: int, arguments: tuple[Any, ...]) -> None:
    thread = cuda.grid(1)
    if thread < threads:
        _body((thread * run, thread * run + run), *arguments)  # noqa: F821


def kernel_of(body: Any) -> Any:
    """A copy of `_kernel` that is named after the loop. Numba's cache could not tell that two closures are the same."""
    kernel = FunctionType(_kernel.__code__, globals() | {"_body": body})
    kernel.__qualname__ = body.py_func.__qualname__
    return kernel


@cache
def _compiled(body: Any) -> Any:
    kernel = cuda.jit(kernel_of(body))
    with suppress(RuntimeError):  # no folder can be written
        kernel.enable_caching()
    return kernel


@lru_cache(maxsize=1024)
def _array_at(pointer: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """Numba's view of some memory, which it does not keep alive. Making these anew would be most of a launch's time."""
    interface = {"version": 3, "data": (pointer, False), "shape": shape, "typestr": dtype.str}
    return cuda.from_cuda_array_interface(interface, sync=False)


def launch(body: Any, threads: int, run: int, arguments: tuple[Any, ...]) -> None:
    """Queues the loop on CuPy's current stream."""
    cupy = module_of(arguments[-1])

    def converted(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple.__new__(type(value), map(converted, value))
        if isinstance(value, cupy.ndarray):
            assert value.flags.c_contiguous
            return _array_at(value.data.ptr, value.shape, value.dtype)
        return value

    blocks = max(-(-threads // _THREADS_A_BLOCK), _FEWEST_BLOCKS)
    stream = cuda.external_stream(cupy.cuda.get_current_stream().ptr)
    _compiled(body)[blocks, _THREADS_A_BLOCK, stream](threads, run, converted(arguments))
