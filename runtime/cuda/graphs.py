"""Captures launches in a CUDA graph, and times its replays."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from qgen.runtime.cuda.driver import check, cuda

REPLAYS = 6


@contextmanager
def captured(record: Callable[[int], None]) -> Iterator[tuple[Callable[[], None], int]]:
    """Gives a function that replays what `record` launches on the stream that it is given, and that stream."""
    with ExitStack() as stack:
        stream = check(cuda.cuStreamCreate(0))
        stack.callback(cuda.cuStreamDestroy, stream)
        check(cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
        try:
            record(int(stream))
        finally:
            ended = cuda.cuStreamEndCapture(stream)
        graph = check(ended)
        stack.callback(cuda.cuGraphDestroy, graph)
        runnable = check(cuda.cuGraphInstantiate(graph, 0))
        stack.callback(cuda.cuGraphExecDestroy, runnable)
        stack.callback(cuda.cuStreamSynchronize, stream)
        yield (lambda: check(cuda.cuGraphLaunch(runnable, stream))), int(stream)


def microseconds(replay: Callable[[], None], stream: int, rounds: int = 5) -> float:
    """The time of one replay: the median over some rounds, after one round of warm-up."""
    marks = [check(cuda.cuEventCreate(0)) for _ in range(rounds + 1)]
    try:
        for mark in marks:
            for _ in range(REPLAYS):
                replay()
            check(cuda.cuEventRecord(mark, stream))
        check(cuda.cuStreamSynchronize(stream))
        times: list[float] = [check(cuda.cuEventElapsedTime(marks[n], marks[n + 1])) for n in range(rounds)]
    finally:
        for mark in marks:
            cuda.cuEventDestroy(mark)
    return 1000 * statistics.median(times) / REPLAYS
