"""What the runtime needs from a GPU or from the emulator."""

import os
import threading
from abc import abstractmethod
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from ctypes import Structure
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from qgen.codegen.cuda.kernels import Kernel
from qgen.codegen.cuda.render import symbol
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.spec import Spec
from qgen.runtime.compilers import Compiler
from qgen.runtime.gpus import Gpu
from qgen.runtime.plans import Launch

CORES = len(os.sched_getaffinity(0))


@dataclass(eq=False)
class Buffer:
    """Device memory. It is freed when this object is dropped."""

    pointer: int
    size: int


class Device(AbstractContextManager[Any]):
    """Use it as a context manager round any call. Streams are plain handles, and 0 is the default one."""

    def __init__(self, name: str, gpu: Gpu, compiler: Compiler) -> None:
        self.name, self.gpu, self.compiler = name, gpu, compiler
        self._shared_functions: dict[Kernel, Any] = {}
        self._functions: WeakKeyDictionary[Spec, dict[Kernel, Any]] = WeakKeyDictionary()
        self._loading = threading.Lock()

    def __repr__(self) -> str:
        return f"{self.name} ({self.gpu.name})" if self.name != self.gpu.name else self.name

    @abstractmethod
    def allocate(self, size: int) -> Buffer: ...

    @abstractmethod
    def scratch(self, size: int, stream: int) -> AbstractContextManager[int]:
        """A pointer to memory for the kernels that are launched on `stream` within the context."""

    @abstractmethod
    def upload(self, pointer: int, array: Array) -> None:
        """`array` is contiguous."""

    @abstractmethod
    def download(self, pointer: int, array: Array) -> None:
        """Fills the contiguous `array`, after the default stream's work."""

    @abstractmethod
    def copy(self, target: int, source: int, size: int) -> None: ...

    @abstractmethod
    def synchronize(self, stream: int = 0) -> None: ...

    @abstractmethod
    def _load(self, binary: bytes, name: str) -> Any: ...

    @abstractmethod
    def _launch(self, function: Any, launch: Launch, arguments: Structure, stream: int) -> None: ...

    def run(self, spec: Spec | None, launches: tuple[Launch, ...], arguments: Structure, stream: int = 0) -> None:
        """Launches kernels in order, compiling those that are new."""
        try:
            functions = [self._loaded(spec, launch.kernel)[launch.kernel] for launch in launches]
        except KeyError:
            self.prepare((spec, launch.kernel) for launch in launches)
            functions = [self._loaded(spec, launch.kernel)[launch.kernel] for launch in launches]
        for function, launch in zip(functions, launches, strict=True):
            self._launch(function, launch, arguments, stream)

    def prepare(self, kernels: Iterable[tuple[Spec | None, Kernel]]) -> None:
        """Compiles kernels side by side, and loads them."""
        named = dict.fromkeys((spec if kernel.needs_format else None, kernel) for spec, kernel in kernels)
        new = [(spec, kernel) for spec, kernel in named if kernel not in self._loaded(spec, kernel)]
        with ThreadPoolExecutor(CORES) as pool:
            binaries = pool.map(lambda item: self.compiler.build(*item, self.gpu.arch), new)
            for (spec, kernel), binary in zip(new, binaries, strict=True):
                with self._loading, self:
                    if kernel not in (loaded := self._loaded(spec, kernel)):
                        loaded[kernel] = self._load(binary, symbol(spec, kernel))

    def to_device(self, array: Array) -> Buffer:
        buffer = self.allocate(array.nbytes)
        self.upload(buffer.pointer, np.ascontiguousarray(array))
        return buffer

    def _loaded(self, spec: Spec | None, kernel: Kernel) -> dict[Kernel, Any]:
        return self._functions.setdefault(spec, {}) if spec and kernel.needs_format else self._shared_functions
