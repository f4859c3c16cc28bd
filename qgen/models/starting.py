"""Gets a model ready for its first token, with the slow parts side by side.

Importing torch and building a tokenizer hold Python's lock, so they stay in the main thread. Other threads open the
GPU, read the file into memory and compile kernels, which all do without it.
"""

import gc
import mmap
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Self

from qgen.gguf.file import GgufFile
from qgen.models.launches import launches_of, quantized_matrices
from qgen.runtime.cuda.backend import CudaBackend
from qgen.runtime.cuda.step import ahead
from qgen.runtime.cuda.step.transformer import Transformer
from qgen.runtime.devices import open_cuda_backend


class Start(ExitStack):
    """A context, in which `tokenizer` and then `model` are called. Leaving it waits for the kernels.

    What fails in another thread is not raised there, since the model meets the same fault when it needs that work.
    """

    def __init__(self, file: GgufFile, device: str, *, is_greedy: bool, may_fuse: bool) -> None:
        super().__init__()
        self._file, self._device, self._is_greedy, self._may_fuse = file, device, is_greedy, may_fuse
        self._threads, self._is_loading = ThreadPoolExecutor(4), threading.Event()
        self._backend: Future[CudaBackend] | None = None
        self._transformer: Transformer | None = None

    def __enter__(self) -> Self:
        if gc.isenabled():  # imports make a million objects and no garbage, and the collector would search them often
            gc.disable()
            self.callback(gc.enable)
            self.callback(gc.unfreeze)  # after freezing, all count as old, and are seldom searched
            self.callback(gc.freeze)
        self.callback(self._threads.shutdown, cancel_futures=True)
        self.callback(self._is_loading.set)
        if self._device != "cpu":
            import qgen.runtime.cuda.device  # noqa: F401 (here, since torch imports the same bindings)

            self._backend = self._threads.submit(self._open_gpu)
            self._threads.submit(self._read_file)
        return self

    def tokenizer(self) -> Any:
        import qgen.torch  # noqa: F401 (it says which extra is missing)
        from qgen.models.tokenizing import build_tokenizer

        if self._backend and self._may_fuse and isinstance(launches := launches_of(self._file), Transformer):
            self._transformer = launches
            self._threads.submit(self._compile_writing)
        return build_tokenizer(self._file)

    def model(self, prompt_tokens: int) -> Any:
        from qgen.models.loading import build_model

        if self._transformer:
            self._threads.submit(self._compile_reading, prompt_tokens)
        if self._backend:
            self._backend.exception()  # waits, lest the kernels that load weights be compiled twice
        self._is_loading.set()
        return build_model(self._file, self._device, None, packed=True)

    def _open_gpu(self) -> CudaBackend:
        backend = open_cuda_backend(self._device)
        backend.load_kernels(ahead.loading_kernels(fmt for _, fmt in quantized_matrices(self._file)))
        return backend

    def _read_file(self) -> None:
        """Touches every page, until loading takes over."""
        for tensor, _ in quantized_matrices(self._file):
            if not self._is_loading.is_set():
                tensor.unscaled.packed.reshape(-1)[:: mmap.PAGESIZE].max()

    def _compile_writing(self) -> None:
        assert self._backend and self._transformer
        backend = self._backend.result()
        backend.load_kernels(self._writing_kernels(backend))

    def _compile_reading(self, tokens: int) -> None:
        assert self._backend and self._transformer
        backend = self._backend.result()
        under_way = self._writing_kernels(backend)
        wanted = ahead.reading_kernels(backend.gpu, self._transformer, tokens)
        backend.load_kernels(kernel for kernel in wanted if kernel not in under_way)

    def _writing_kernels(self, backend: CudaBackend) -> list[Any]:
        assert self._transformer
        return ahead.writing_kernels(backend.gpu, self._transformer, sequences=1, depths=[1], is_greedy=self._is_greedy)
