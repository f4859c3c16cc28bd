"""Runs a loop on CuPy arrays, with one thread for each run of lanes."""

from functools import cache
from importlib.util import find_spec
from typing import Any

from qgen.codegen.codec.modules import module_of
from qgen.codegen.errors import Error

if not find_spec("numba_cuda"):
    raise Error("quantizing on a GPU needs numba-cuda: pip install 'qgen-kernels[cupy]'")

from numba import cuda

_THREADS_A_BLOCK = 64
_FEWEST_BLOCKS = 128  # Numba warns of fewer


def kernel_of(body: Any) -> Any:
    def kernel(threads: int, run: int, arguments: tuple[Any, ...]) -> None:
        thread = cuda.grid(1)
        if thread < threads:
            body((thread * run, thread * run + run), *arguments)

    return kernel


@cache
def _compiled(body: Any) -> Any:
    return cuda.jit(kernel_of(body))


def launch(body: Any, threads: int, run: int, arguments: tuple[Any, ...]) -> None:
    """Queues the loop on CuPy's current stream."""
    cupy = module_of(arguments[-1])

    def converted(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple.__new__(type(value), map(converted, value))
        return cuda.as_cuda_array(value, sync=False) if isinstance(value, cupy.ndarray) else value

    blocks = max(-(-threads // _THREADS_A_BLOCK), _FEWEST_BLOCKS)
    stream = cuda.external_stream(cupy.cuda.get_current_stream().ptr)
    _compiled(body)[blocks, _THREADS_A_BLOCK, stream](threads, run, converted(arguments))
