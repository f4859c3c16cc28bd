"""Runs the generated kernels on the CPU, to check them. It is far too slow for anything else."""

import ctypes
import tempfile
import threading
from collections.abc import Callable
from ctypes import Structure, c_char, c_int, c_void_p
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.runtime.cuda.backend import Bound, CudaBackend
from qgen.runtime.cuda.compilers import HostCompiler
from qgen.runtime.cuda.gpus import Gpu, typical_gpu
from qgen.runtime.cuda.plan.launches import Launch
from qgen.runtime.device import Buffer

_GUARD_BYTES = 1024
_POISON = 0xFF  # a NaN in every float type
_STACK_BYTES = 64 << 10
_MULTIPROCESSORS = 2  # so that small shapes give a thread block several strips


class _Launch(Structure):
    """Mirrors the struct in templates/cuda/emulator/fibers.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("arguments", "stacks", "shared", "buffers")),
        *((name, c_int) for name in ("buffer_count", "stack_bytes", "grid", "threads", "shared_bytes")),
        ("fault", c_char * 256),
    )


def _aligned(size: int) -> Array:
    memory = np.empty(size + _GUARD_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _GUARD_BYTES :][:size]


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
        self._stacks = _aligned(1024 * _STACK_BYTES)
        self._shared = _aligned(like.shared_bytes + _GUARD_BYTES)
        self._running = threading.Lock()

    def __exit__(self, *_: object) -> None:
        pass

    def allocate(self, size: int) -> Buffer:
        memory = _aligned(size + 2 * _GUARD_BYTES)
        memory.fill(_POISON)
        buffer = Buffer(memory.ctypes.data + _GUARD_BYTES, size)
        with self._running:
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
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, f"{name}.so")
            library.write_bytes(binary)
            return ctypes.CDLL(str(library))[name]

    def launch(self, bound: Bound, arguments: Any, stream: int) -> None:
        for function, launch in bound:
            self._run_grid(function, launch, arguments)

    def _run_grid(self, function: Any, launch: Launch, arguments: Any) -> None:
        shared_bytes = launch.shared_bytes + launch.idle_bytes
        if shared_bytes > self.gpu.shared_bytes or not 0 < launch.threads <= launch.kernel.threads:
            raise Error(f"no {self.gpu.arch} GPU could launch {launch}")
        with self._running:
            live = dict(self._memory)
            structs = arguments[launch.segment :] if isinstance(arguments, ctypes.Array) else [arguments]
            awaited = [address for struct in structs for address in launch.kernel.argument.awaited(struct)]
            ends = [(buffer.pointer, buffer.pointer + buffer.size) for buffer in live]
            bounds = np.array(
                [(begin, end, any(begin <= at < end for at in awaited)) for begin, end in ends], np.uint64
            )
            pointers = (ctypes.addressof(structs[0]), *(a.ctypes.data for a in (self._stacks, self._shared, bounds)))
            request = _Launch(*pointers, len(live), _STACK_BYTES, launch.grid, launch.threads, launch.shared_bytes)
            function(ctypes.byref(request))
            guards = [guard for memory in live.values() for guard in (memory[:_GUARD_BYTES], memory[-_GUARD_BYTES:])]
            stray_write = (np.concatenate(guards) != _POISON).any()
            for guard in guards if stray_write else ():
                guard.fill(_POISON)
        if request.fault or stray_write:
            raise Error(f"{launch.kernel.name}: {request.fault.decode() or 'a write outside a buffer'}")
