"""Calls into the CUDA driver, with its failures as `Error`s."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cuda

from qgen.codegen.errors import Error

__all__ = ["allowed_in_capture", "check", "cuda"]


def check(returned: tuple[Any, ...]) -> Any:
    """The result of a driver call: None, its one value, or a tuple of several."""
    status = returned[0]
    if status:
        if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise Error("out of GPU memory")
        text = cuda.cuGetErrorString(status)[1] or b"unknown error"
        raise Error(f"CUDA: {text.decode()} ({status.name})")
    return returned[1:] if len(returned) > 2 else returned[1] if len(returned) == 2 else None


@contextmanager
def allowed_in_capture() -> Iterator[None]:
    """Lets this thread allocate memory or load a kernel while a CUDA graph is being captured."""
    before = check(cuda.cuThreadExchangeStreamCaptureMode(cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        cuda.cuThreadExchangeStreamCaptureMode(before)
