"""Gets a model ready for its first token, with the slow parts side by side.

Importing torch and building a tokenizer hold Python's lock, so they stay in the main thread. Other threads open the
GPU, read the file into memory and compile kernels, which all do without it.
"""

import gc
import mmap
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from qgen.codegen.targets.cuda.kernels import Kernel
from qgen.gguf.file import GgufFile
from qgen.models.launches import launches_of, quantized_matrices
from qgen.runtime.cuda.backend import CudaBackend
from qgen.runtime.cuda.step import ahead
from qgen.runtime.cuda.step.transformer import Transformer
from qgen.runtime.devices import open_cuda_backend


@contextmanager
def starting(file: GgufFile, device: str, *, may_fuse: bool) -> Iterator["Start"]:
    """Call `tokenizer` and then `model` within it. Leaving it waits for the kernels."""
    with _without_collecting(), ThreadPoolExecutor(4) as threads:
        start = Start(file, device, threads, may_fuse=may_fuse)
        try:
            yield start
        finally:
            start.is_loading.set()
        start.wait()


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Imports make a million objects and little garbage, and the collector would search them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # all objects now count as old, and are seldom searched
        if was_enabled:
            gc.enable()


class Start:
    def __init__(self, file: GgufFile, device: str, threads: ThreadPoolExecutor, *, may_fuse: bool) -> None:
        self._file, self._device, self._threads, self._may_fuse = file, device, threads, may_fuse
        self.is_loading, self._tasks, self._asked_for = threading.Event(), list[Future[None]](), set[Kernel]()
        self._backend: Future[CudaBackend] | None = None
        self._transformer: Transformer | None = None
        if device != "cpu":
            import qgen.runtime.cuda.device  # noqa: F401 (in this thread, since torch imports the same bindings)

            self._backend = threads.submit(self._open_gpu)
            self._tasks.append(threads.submit(self._read_file))

    def tokenizer(self) -> Any:
        import qgen.torch  # noqa: F401 (it says which extra is missing)
        from qgen.models.tokenizing import build_tokenizer

        if self._backend and self._may_fuse and not self._backend.exception():
            launches = launches_of(self._file, self._backend.result().gpu)
            self._transformer = launches if isinstance(launches, Transformer) else None
            self._compile(prompt_tokens=0)
        return build_tokenizer(self._file)

    def model(self, prompt_tokens: int) -> Any:
        from qgen.models.loading import build_model

        self._compile(prompt_tokens)
        self.is_loading.set()
        return build_model(self._file, self._device, None, packed=True)

    def wait(self) -> None:
        for task in self._tasks:
            task.result()

    def _open_gpu(self) -> CudaBackend:
        backend = open_cuda_backend(self._device)
        backend.load_kernels(ahead.loading_kernels(fmt for _, fmt in quantized_matrices(self._file)))
        return backend

    def _read_file(self) -> None:
        """Touches every page, until loading takes over."""
        for tensor, _ in quantized_matrices(self._file):
            if not self.is_loading.is_set():
                tensor.unscaled.packed.reshape(-1)[:: mmap.PAGESIZE].max()

    def _compile(self, prompt_tokens: int) -> None:
        """Starts on the kernels that are not yet under way. If the GPU did not open, loading the model will say why."""
        if self._backend and not self._backend.exception() and (model := self._transformer):
            backend = self._backend.result()
            wanted = ahead.writing_kernels(backend.gpu, model, sequences=1, depths=[prompt_tokens + 1])
            wanted += ahead.prompt_kernels(backend.gpu, model, prompt_tokens)
            new = [kernel for kernel in wanted if kernel not in self._asked_for]
            self._asked_for.update(new)
            self._tasks.append(self._threads.submit(backend.load_kernels, new))
