"""Runs the generated kernels on the CPU, to check them. It is far too slow for anything else."""

import ctypes
import tempfile
import threading
from collections.abc import Callable
from ctypes import Structure, c_char, c_int, c_void_p
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.runtime.cuda.backend import Bound, CudaBackend
from qgen.runtime.cuda.compilers import HostCompiler
from qgen.runtime.cuda.gpus import LARGEST_CLUSTER, Gpu, typical_gpu
from qgen.runtime.cuda.plan.launches import Launch
from qgen.runtime.device import Buffer

_GUARD_BYTES = 1024
_POISON = 0xFF  # a NaN in every float type
_MULTIPROCESSORS = 2  # so that small shapes give a thread block several strips
_RUNNING = threading.Lock()  # all emulators share one library, which runs one launch at a time


class _Launch(Structure):
    """Mirrors the struct in templates/cuda/emulator/memory.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("kernel", "arguments", "shared", "buffers")),
        *((name, c_int) for name in ("buffer_count", "grid", "threads", "cluster", "shared_bytes", "shared_pitch")),
        ("fault", c_char * 256),
    )


def _aligned(size: int) -> Array:
    memory = np.empty(size + _GUARD_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _GUARD_BYTES :][:size]


def _bounds(buffers: list[Buffer], awaited: list[int]) -> Array:
    """The buffers as templates/cuda/emulator/memory.h takes them: each one's begin, its end, and if it is awaited."""
    ends = np.array(sorted((buffer.pointer, buffer.pointer + buffer.size) for buffer in buffers), np.int64)
    ends, addresses = ends.reshape(-1, 2), np.array(awaited, np.int64)
    return np.column_stack([ends, ((ends[:, :1] <= addresses) & (addresses < ends[:, 1:])).any(axis=1)])


def _loaded(binary: bytes, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "emulated.so")
        path.write_bytes(binary)
        return ctypes.CDLL(str(path), mode)


@cache
def _library() -> ctypes.CDLL:
    """The part of the emulator that all kernels share. They can be loaded only after it. Callers hold `_RUNNING`."""
    return _loaded(HostCompiler().build_library(), ctypes.RTLD_GLOBAL)


class Emulator(CudaBackend):
    """New memory is poisoned and has guard bytes on both sides; a stray read or write is an `Error`.

    So is any use of an input or an output before `wait_for_inputs()`.
    """

    is_emulated = True

    def __init__(self, arch: str) -> None:
        like = typical_gpu(arch)
        gpu = Gpu("emulator", like.arch, _MULTIPROCESSORS, like.shared_bytes, is_emulated=True)
        super().__init__("emulator", gpu, HostCompiler())
        self._memory: WeakKeyDictionary[Buffer, Array] = WeakKeyDictionary()
        self._lent: dict[int, Buffer] = {}
        self._shared_pitch = like.shared_bytes + _GUARD_BYTES
        self._shared = _aligned(LARGEST_CLUSTER * self._shared_pitch)

    def __exit__(self, *_: object) -> None:
        pass

    def allocate(self, size: int) -> Buffer:
        memory = _aligned(size + 2 * _GUARD_BYTES)
        memory.fill(_POISON)
        buffer = Buffer(memory.ctypes.data + _GUARD_BYTES, size)
        with _RUNNING:
            self._memory[buffer] = memory
        return buffer

    def take_scratch(self, size: int, stream: int) -> int:
        buffer = self.allocate(size)
        self._lent[buffer.pointer] = buffer
        return buffer.pointer

    def release_scratch(self, pointer: int, stream: int) -> None:
        del self._lent[pointer]

    def owns(self, pointer: int) -> bool:
        return any(0 <= pointer - buffer.pointer < buffer.size for buffer in self._memory)

    def upload(self, pointer: int, array: Array, stream: int = 0) -> None:
        self.copy(pointer, array.ctypes.data, array.nbytes)

    def download(self, pointer: int, array: Array) -> None:
        self.copy(array.ctypes.data, pointer, array.nbytes)

    def copy(self, target: int, source: int, size: int, stream: int = 0) -> None:
        ctypes.memmove(target, source, size)

    def fill(self, pointer: int, byte: int, size: int, stream: int = 0) -> None:
        ctypes.memset(pointer, byte, size)

    def synchronize(self, stream: int = 0) -> None:
        pass

    def allocate_on_host(self, size: int) -> Buffer:
        return self.allocate(size)

    def copy_rows(self, target: int, target_pitch: int, source: int, row_bytes: int, rows: int, stream: int) -> None:
        for row in range(rows):
            self.copy(target + row * target_pitch, source + row * row_bytes, row_bytes)

    def recorded(self, record: Callable[[int], None], on: int | None = None) -> Callable[[int], None]:
        return record

    def mark(self, stream: int) -> Callable[[], None]:
        return self.synchronize

    def _load(self, binary: bytes, name: str) -> Any:
        with _RUNNING:
            _library()
        return ctypes.cast(_loaded(binary)[name], c_void_p)

    def launch(self, bound: Bound, arguments: Any, stream: int) -> None:
        for function, launch in bound:
            self._run_grid(function, launch, arguments)

    def _run_grid(self, function: Any, launch: Launch, arguments: Any) -> None:
        shared_bytes = launch.shared_bytes + launch.idle_bytes
        is_too_large = shared_bytes > self.gpu.shared_bytes or launch.cluster > self.gpu.largest_cluster
        if is_too_large or not 0 < launch.threads <= launch.kernel.threads:
            raise Error(f"no {self.gpu.arch} GPU could launch {launch}")
        structs = arguments[launch.segment :] if isinstance(arguments, ctypes.Array) else [arguments]
        awaited = [address for struct in structs for address in launch.kernel.argument.awaited(struct)]
        with _RUNNING:
            live = list(self._memory)
            bounds = _bounds(live, awaited)
            pointers = (function, ctypes.addressof(structs[0]), self._shared.ctypes.data, bounds.ctypes.data)
            sizes = launch.threads, launch.cluster, launch.shared_bytes, self._shared_pitch
            request = _Launch(*pointers, len(live), launch.grid, *sizes)
            _library().qgen_run_grid(ctypes.byref(request))
        if request.fault:
            raise Error(f"{launch.kernel.name}: {request.fault.decode()}")
