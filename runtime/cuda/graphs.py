"""Captures launches in a CUDA graph, and times its replays."""

import ctypes
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from qgen.runtime.cuda.driver import check, cuda

REPLAYS = 6


def captured(record: Callable[[int], None], stream: Any = None) -> Any:
    """An executable graph of what `record` launches on the stream that it is given. The caller must destroy it."""
    with ExitStack() as stack:
        if stream is None:
            stream = check(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
            stack.callback(cuda.cuStreamDestroy, stream)
        check(cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            record(int(stream))
        finally:
            status, graph = cuda.cuStreamEndCapture(stream)
            if not status:
                stack.callback(cuda.cuGraphDestroy, graph)
        return check(cuda.cuGraphInstantiate(check((status, graph)), 0))


def microseconds(replay: Callable[[], None], stream: int, rounds: int = 5) -> float:
    """The time of one replay: the median over some rounds, after one round of warm-up."""
    marks = [check(cuda.cuEventCreate(0)) for _ in range(rounds + 1)]
    try:
        for mark in marks:
            for _ in range(REPLAYS):
                replay()
            check(cuda.cuEventRecord(mark, stream))
        check(cuda.cuStreamSynchronize(stream))
        times = [_milliseconds(marks[n], marks[n + 1]) for n in range(rounds)]
    finally:
        for mark in marks:
            cuda.cuEventDestroy(mark)
    return 1000 * statistics.median(times) / REPLAYS


def _milliseconds(start: Any, end: Any) -> float:
    """cuda-bindings 13 would call a version of this function that drivers before CUDA 12.8 lack."""
    elapsed, events = ctypes.c_float(), (ctypes.c_void_p(int(event)) for event in (start, end))
    check((cuda.CUresult(ctypes.CDLL("libcuda.so.1").cuEventElapsedTime(ctypes.byref(elapsed), *events)),))
    return elapsed.value
