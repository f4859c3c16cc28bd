"""What the runtime needs from a GPU or from the emulator."""

import os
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
Steps = list[tuple[Any, Launch]]  # loaded kernels, and how to launch them


@dataclass(eq=False)
class Buffer:
    """Device memory. It is freed when this object is dropped."""

    pointer: int
    size: int


class Device(AbstractContextManager[Any]):
    """Use it as a context manager round any call. Streams are plain handles, and 0 is the default one."""

    ordinal: int | None = None  # of a GPU

    def __init__(self, name: str, gpu: Gpu, compiler: Compiler) -> None:
        self.name, self.gpu, self.compiler = name, gpu, compiler
        self._shared_functions: dict[Kernel, Any] = {}
        self._functions: WeakKeyDictionary[Spec, dict[Kernel, Any]] = WeakKeyDictionary()

    def __repr__(self) -> str:
        return f"{self.name} ({self.gpu.name})" if self.name != self.gpu.name else self.name

    def is_current(self) -> bool:
        """Whether calls can be made without entering it."""
        return True

    @abstractmethod
    def allocate(self, size: int) -> Buffer: ...

    @abstractmethod
    def take_scratch(self, size: int, stream: int) -> int:
        """Memory for the kernels that are launched on `stream` until it is released."""

    @abstractmethod
    def release_scratch(self, pointer: int, stream: int) -> None: ...

    @abstractmethod
    def owns(self, pointer: int) -> bool: ...

    @abstractmethod
    def upload(self, pointer: int, array: Array) -> None:
        """`array` is contiguous."""

    @abstractmethod
    def download(self, pointer: int, array: Array) -> None:
        """Fills the contiguous `array`, after the default stream's work."""

    @abstractmethod
    def copy(self, target: int, source: int, size: int) -> None: ...

    @abstractmethod
    def fill(self, pointer: int, byte: int, size: int) -> None: ...

    @abstractmethod
    def synchronize(self, stream: int = 0) -> None: ...

    @abstractmethod
    def _load(self, binary: bytes, name: str) -> Any: ...

    @abstractmethod
    def launch(self, steps: Steps, arguments: Structure, stream: int) -> None: ...

    def bind(self, spec: Spec | None, launches: tuple[Launch, ...]) -> Steps:
        """Compiles the kernels that are new."""
        self.prepare((spec, launch.kernel) for launch in launches)
        return [(self._loaded(spec, launch.kernel)[launch.kernel], launch) for launch in launches]

    def run(self, spec: Spec | None, launches: tuple[Launch, ...], arguments: Structure, stream: int = 0) -> None:
        self.launch(self.bind(spec, launches), arguments, stream)

    def prepare(self, kernels: Iterable[tuple[Spec | None, Kernel]]) -> None:
        """Compiles and loads kernels side by side."""
        named = dict.fromkeys((spec if kernel.needs_format else None, kernel) for spec, kernel in kernels)
        if new := [(spec, kernel) for spec, kernel in named if kernel not in self._loaded(spec, kernel)]:
            with ThreadPoolExecutor(CORES) as pool:
                list(pool.map(self._add, *zip(*new, strict=True)))

    def _add(self, spec: Spec | None, kernel: Kernel) -> None:
        binary = self.compiler.build(spec, kernel, self.gpu.arch)
        with self:
            self._loaded(spec, kernel).setdefault(kernel, self._load(binary, symbol(spec, kernel)))

    def to_device(self, array: Array) -> Buffer:
        buffer = self.allocate(array.nbytes)
        self.upload(buffer.pointer, np.ascontiguousarray(array))
        return buffer

    def _loaded(self, spec: Spec | None, kernel: Kernel) -> dict[Kernel, Any]:
        return self._functions.setdefault(spec, {}) if spec and kernel.needs_format else self._shared_functions
