"""Scratch memory on a GPU. No two streams ever share it."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

from qgen.runtime.cuda.driver import check, cuda
from qgen.runtime.device import Buffer

_LIBC = ctypes.CDLL(None)
_LIBC.malloc.restype = ctypes.c_void_p
_SEMAPHORE_BYTES = 64


class _GraphMemory:
    """A buffer that lives as long as a CUDA graph and every copy and instance of it.

    The driver reports the end of the last one by calling a C function from a thread of its own, where no Python may
    run. So it is given libc's `sem_post` and a semaphore, and `has_ended` polls that semaphore.
    """

    def __init__(self, graph: Any, buffer: Buffer) -> None:
        self.buffer = buffer
        self._semaphore = ctypes.c_void_p(_LIBC.malloc(_SEMAPHORE_BYTES))
        _LIBC.sem_init(self._semaphore, 0, 0)
        post = ctypes.cast(_LIBC.sem_post, ctypes.c_void_p).value
        flags = cuda.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        owner = check(cuda.cuUserObjectCreate(self._semaphore.value, post, 1, flags))
        check(cuda.cuGraphRetainUserObject(graph, owner, 1, cuda.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE))

    def has_ended(self) -> bool:
        """True once."""
        if _LIBC.sem_trywait(self._semaphore):
            return False
        _LIBC.free(self._semaphore)
        return True


class _DriversPool:
    """The driver's stream-ordered allocator."""

    def __init__(self, ordinal: int) -> None:
        properties = cuda.CUmemPoolProps()
        properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = ordinal
        self._pool = check(cuda.cuMemPoolCreate(properties))
        keep = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        check(cuda.cuMemPoolSetAttribute(self._pool, keep, cuda.cuuint64_t(256 << 20)))

    def take(self, size: int, stream: int) -> int:
        return int(check(cuda.cuMemAllocFromPoolAsync(size, self._pool, stream)))

    def release(self, pointer: int, stream: int) -> None:
        cuda.cuMemFreeAsync(pointer, stream)


class _OwnPool:
    """For GPUs without that allocator, such as virtual ones. A buffer's next stream waits for its last one's work."""

    def __init__(self, allocate: Callable[[int], Buffer]) -> None:
        self._allocate, self._lock = allocate, threading.Lock()
        self._spare: list[tuple[Buffer, Any]] = []  # each with the event that follows its last use
        self._lent: dict[int, tuple[Buffer, Any]] = {}

    def take(self, size: int, stream: int) -> int:
        with self._lock:
            spare = self._spare.pop() if self._spare else None
        buffer, event = spare or (None, check(cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
        if buffer is None or buffer.size < size:
            check(cuda.cuEventSynchronize(event))  # before the smaller buffer is dropped
            buffer = self._allocate(size + size // 4)
        check(cuda.cuStreamWaitEvent(stream, event, 0))
        self._lent[buffer.pointer] = buffer, event
        return buffer.pointer

    def release(self, pointer: int, stream: int) -> None:
        buffer, event = self._lent.pop(pointer)
        check(cuda.cuEventRecord(event, stream))
        self._spare.append((buffer, event))


class Scratch:
    """Stream-ordered allocations; but in a captured graph those would be nodes that keep kernels from overlapping."""

    def __init__(self, ordinal: int, allocate: Callable[[int], Buffer], has_pools: bool) -> None:
        self._pool = _DriversPool(ordinal) if has_pools else _OwnPool(allocate)
        self._allocate = allocate
        self._lent: set[int] = set()
        self._in_graphs: list[_GraphMemory] = []
        self._latest: dict[tuple[int, int], _GraphMemory] = {}  # by capture and stream
        self._lock = threading.Lock()

    def take(self, size: int, stream: int) -> int:
        if stream and (capture := check(cuda.cuStreamGetCaptureInfo(stream)))[0]:
            return self._for_graph(int(capture[1]), capture[2], size, stream)
        pointer = self._pool.take(size, stream)
        self._lent.add(pointer)
        return pointer

    def release(self, pointer: int, stream: int) -> None:
        if pointer in self._lent:
            self._lent.remove(pointer)
            self._pool.release(pointer, stream)

    def _for_graph(self, capture: int, graph: Any, size: int, stream: int) -> int:
        with self._lock:
            memory = self._latest.get((capture, stream))
            if memory is None or memory.buffer.size < size:
                self._in_graphs = [old for old in self._in_graphs if not old.has_ended()]
                self._latest = {key: old for key, old in self._latest.items() if old in self._in_graphs}
                memory = self._latest[capture, stream] = _GraphMemory(graph, self._allocate(size))
                self._in_graphs.append(memory)
            return memory.buffer.pointer
