"""Converts runs of rows, on the CPU's cores or on a GPU."""

import math
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.codegen.language.expressions import Array
from qgen.gguf.file import PLAIN_TYPES
from qgen.runtime.device import CORES
from qgen.runtime.devices import open_device

CPU_WEIGHTS, GPU_WEIGHTS = 1 << 20, 1 << 24  # of a slab
_FEW_WEIGHTS = 1 << 18  # these are converted sooner than a worker process starts
_GPU_SAMPLE = 1 << 18  # the weights of a slab on which the host measures the error; all would take most of the time


class Slab(NamedTuple):
    name: str
    values: Array  # [rows, columns]
    importance: Array | None
    target: Format | int
    factors: Array | None = None  # [rows, 1]: a format's side scale, which the stored weights lack


class Converted(NamedTuple):
    packed: Array
    error: float  # squares, summed with the importance
    energy: float


def row_runs(shape: tuple[int, ...], weights: int = CPU_WEIGHTS) -> list[slice]:
    """Cuts the rows of all matrices of a tensor into runs of about so many weights."""
    rows, step = math.prod(shape[:-1]), max(1, weights // shape[-1])
    return [slice(first, min(first + step, rows)) for first in range(0, rows, step)]


def convert(slab: Slab, cupy: Any = None) -> Converted:
    values, target, every = slab.values, slab.target, max(1, slab.values.size // _GPU_SAMPLE) if cupy else 1
    try:
        if isinstance(target, Format):
            with np.errstate(over="ignore"):  # the quantizer refuses an infinity
                values = values if cupy and values.dtype == np.float16 else values.astype(np.float32, copy=False)
            aim = values if slab.factors is None else values / slab.factors
            packed = target.quantize(cupy.asarray(aim) if cupy else aim, slab.importance)
            packed = packed.get() if cupy else packed
            stored = target.dequantize(packed[::every])
            if slab.factors is not None:
                stored *= slab.factors[::every]
        else:
            with np.errstate(over="ignore"):
                floats = values.astype(PLAIN_TYPES[target])
            if not np.isfinite(floats).all():
                raise Error(f"the weights hold a NaN, an infinity, or a number beyond {floats.dtype}")
            packed, stored = floats.view(np.uint8), floats[::every].astype(np.float32)
    except Error as refusal:
        raise Error(f"tensor {slab.name}: {refusal}") from None
    exact = values[::every].astype(np.float32, copy=False)
    importance = np.broadcast_to(np.float32(1) if slab.importance is None else slab.importance, values.shape)[::every]
    error, energy = (np.einsum("ij,ij,ij", importance, x, x, dtype=np.float64) for x in (stored - exact, exact))
    return Converted(packed, every * float(error), every * float(energy))


def relative_error(tensors: Iterable[tuple[int, float, float]]) -> float:
    """From each tensor's weights, error and energy: the root of the mean, over all weights, of error over energy."""
    shares = [(weights, error / energy) for weights, error, energy in tensors if energy]
    return math.sqrt(sum(weights * share for weights, share in shares) / max(sum(weights for weights, _ in shares), 1))


def convert_all(slabs: Iterable[Slab], device: str, threads: int | None = None) -> Generator[Converted, None, None]:
    """On the CPU, `threads` limits the cores that work at once."""
    if device != "cpu":
        return on_gpu(slabs, device)
    cores = min(threads or CORES, CORES)
    return _in_workers(slabs, cores) if cores > 1 else (convert(slab) for slab in slabs)


def _in_workers(slabs: Iterable[Slab], cores: int) -> Generator[Converted, None, None]:
    """In order, with few slabs in memory at once."""
    pool = ProcessPoolExecutor(cores, multiprocessing.get_context("spawn"), _start_worker)
    waiting: deque[Future[Converted]] = deque()
    weights = 0
    try:
        for slab in slabs:
            weights += slab.values.size
            if weights <= _FEW_WEIGHTS:
                yield convert(slab)
                continue
            waiting.append(pool.submit(convert, slab))
            if len(waiting) > 2 * cores:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
    except BrokenProcessPool:
        raise Error("a worker process was killed, perhaps for want of memory") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the work
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A parent that is killed cannot end its workers."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def on_gpu(slabs: Iterable[Slab], device: str) -> Generator[Converted, None, None]:
    with cupy_on(device) as cupy:
        yield from (convert(slab, cupy) for slab in slabs)


@contextmanager
def cupy_on(device: str) -> Iterator[Any]:
    """Gives the module CuPy, with that GPU as its current one."""
    ordinal = open_device(device).ordinal
    try:
        import cupy
    except ImportError:
        raise Error("quantizing on a GPU needs CuPy; install qgen with the extra [cupy], or [cupy-cuda12]") from None
    try:
        with cupy.cuda.Device(ordinal):
            yield cupy
    except cupy.cuda.memory.OutOfMemoryError:
        raise Error("out of GPU memory: quantizing needs about 2 GB, and more with a text or other inputs") from None
