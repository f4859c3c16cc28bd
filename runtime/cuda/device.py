"""A GPU, through cuda-bindings. PyCUDA cannot launch on a foreign stream, in a graph, or with dependent launch."""

import ctypes
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from ctypes import byref, c_void_p
from functools import lru_cache
from typing import Any, Self

from qgen.codegen.arguments import PRODUCT
from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.runtime.cuda import graphs
from qgen.runtime.cuda.backend import Bound, CudaBackend
from qgen.runtime.cuda.compilers import cuda_compiler
from qgen.runtime.cuda.driver import allowed_in_capture, check, cuda
from qgen.runtime.cuda.gpus import OLDEST, Gpu, arch_for, typical_gpu
from qgen.runtime.cuda.releases import OLDEST_DRIVER, OLDEST_DRIVERS_NUMBER, dotted, driver_release
from qgen.runtime.cuda.scratch import Scratch
from qgen.runtime.device import Buffer

_by_context: dict[tuple[int, str | None], "CudaDevice"] = {}
_opening = threading.Lock()
_PRODUCT_BYTES = PRODUCT.size
_UPDATE = "update the driver, or install the compiler of the driver's own CUDA version"
_FROM_A_NEWER_COMPILER = {f"CUDA_ERROR_{e}" for e in ("INVALID_IMAGE", "NO_BINARY_FOR_GPU", "UNSUPPORTED_PTX_VERSION")}


def _driver_version() -> str:
    return f"the NVIDIA driver is for CUDA {dotted(driver_release() or (0, 0))}"


def open_cuda(ordinal: int | None, arch: str | None) -> "CudaDevice":
    """A GPU's primary context. With no ordinal, the thread's current context if it has one (PyCUDA makes its own)."""
    if (driver_release() or OLDEST_DRIVER) < OLDEST_DRIVER:
        needed = f"CUDA {dotted(OLDEST_DRIVER)} (driver {OLDEST_DRIVERS_NUMBER}) or later"
        raise Error(f"{_driver_version()}, and qgen needs {needed}")
    try:
        check(cuda.cuInit(0))
    except (Error, RuntimeError, OSError) as error:
        cause = error if isinstance(error, Error) else "no NVIDIA driver is installed"
        advice = 'the emulator checks kernels without one: device="emulator", or --device emulator'
        raise Error(f"no CUDA GPU was found ({cause}); {advice}") from None
    count, context = check(cuda.cuDeviceGetCount()), check(cuda.cuCtxGetCurrent())
    if (ordinal or 0) >= count:
        raise Error(f"there is no cuda:{ordinal}; this machine has {count} GPU{'s' * (count != 1)}")
    if ordinal is not None or not int(context):
        context = check(cuda.cuDevicePrimaryCtxRetain(ordinal or 0))
    with _opening:
        if (key := (int(check(cuda.cuCtxGetId(context))), arch)) not in _by_context:
            _by_context[key] = CudaDevice(context, arch)
        return _by_context[key]


class CudaDevice(CudaBackend):
    def __init__(self, context: Any, arch: str | None) -> None:
        """With an older `arch`, it runs that architecture's code as PTX, within its shared memory."""
        self.context, self._address = context, int(context)
        self._driver = ctypes.CDLL("libcuda.so.1")  # for the calls that every product makes: the bindings take longer
        with self, allowed_in_capture():
            self.ordinal = ordinal = int(check(cuda.cuCtxGetDevice()))
            name = check(cuda.cuDeviceGetName(256, ordinal)).partition(b"\0")[0].decode()
            own = arch_for(self.attribute("COMPUTE_CAPABILITY_MAJOR"), self.attribute("COMPUTE_CAPABILITY_MINOR"))
            shared = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
            gpu = Gpu(name, own, self.attribute("MULTIPROCESSOR_COUNT"), shared)
            if gpu.capability < OLDEST:
                raise Error(f"the {name} is an {own} GPU; qgen needs sm_{OLDEST} (Turing) or later")
            if arch and arch != own and (like := typical_gpu(arch)).arch != own:
                if like.has_wgmma or like.capability > gpu.capability:
                    raise Error(f"the {name} is an {own} GPU, and cannot run code for {like.arch}")
                gpu = Gpu(name, f"compute_{like.capability}", gpu.multiprocessors, min(shared, like.shared_bytes))
            super().__init__(f"cuda:{ordinal}", gpu, cuda_compiler(gpus=[gpu]))
            self._overlaps = gpu.has_dependent_launch
            self._scratch = Scratch(ordinal, self.allocate, has_pools=bool(self.attribute("MEMORY_POOLS_SUPPORTED")))

    def __enter__(self) -> Self:
        check(cuda.cuCtxPushCurrent(self.context))
        return self

    def __exit__(self, *_: object) -> None:
        cuda.cuCtxPopCurrent()

    def is_current(self) -> bool:
        current = c_void_p()
        self._driver.cuCtxGetCurrent(byref(current))
        return current.value == self._address

    def adopt_thread(self) -> None:
        if not int(check(cuda.cuCtxGetCurrent())):
            check(cuda.cuCtxSetCurrent(self.context))

    def attribute(self, name: str) -> int:
        which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cuda.cuDeviceGetAttribute(which, self.ordinal)))

    def allocate(self, size: int) -> Buffer:
        with allowed_in_capture():
            status, pointer = cuda.cuMemAlloc(max(size, 1))
            if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                free = check(cuda.cuMemGetInfo())[0]
                raise Error(
                    f"out of GPU memory: {size >> 20} MiB are needed, and {self.name} has {free >> 20} MiB free"
                )
        buffer = Buffer(int(check((status, pointer))), size)
        weakref.finalize(buffer, self._release, cuda.cuMemFree, pointer).atexit = False
        return buffer

    def allocate_on_host(self, size: int) -> Buffer:
        with allowed_in_capture():
            buffer = Buffer(int(check(cuda.cuMemHostAlloc(size, cuda.CU_MEMHOSTALLOC_DEVICEMAP))), size)
        weakref.finalize(buffer, self._release, cuda.cuMemFreeHost, buffer.pointer).atexit = False
        return buffer

    def allocating(self) -> AbstractContextManager[None]:
        return allowed_in_capture()

    def _release(self, free: Any, resource: Any) -> None:
        with suppress(Error), self, allowed_in_capture():  # a context that is gone has taken its resources along
            free(resource)

    def take_scratch(self, size: int, stream: int) -> int:
        return self._scratch.take(size, stream)

    def release_scratch(self, pointer: int, stream: int) -> None:
        self._scratch.release(pointer, stream)

    def owns(self, pointer: int) -> bool:
        owner = check(cuda.cuPointerGetAttribute(cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT, pointer))
        return int(owner) == int(self.context)

    def upload(self, pointer: int, array: Array, stream: int = 0) -> None:
        if stream:  # the driver stages pageable memory before it returns
            check(cuda.cuMemcpyHtoDAsync(pointer, array.ctypes.data, array.nbytes, stream))
        else:
            check(cuda.cuMemcpyHtoD(pointer, array.ctypes.data, array.nbytes))

    def download(self, pointer: int, array: Array) -> None:
        check(cuda.cuMemcpyDtoH(array.ctypes.data, pointer, array.nbytes))

    def copy(self, target: int, source: int, size: int, stream: int = 0) -> None:
        check(cuda.cuMemcpyDtoDAsync(target, source, size, stream))

    def copy_rows(self, target: int, target_pitch: int, source: int, row_bytes: int, rows: int, stream: int) -> None:
        copy = cuda.CUDA_MEMCPY2D()
        copy.srcMemoryType = copy.dstMemoryType = cuda.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy.srcDevice, copy.srcPitch, copy.dstDevice, copy.dstPitch = source, row_bytes, target, target_pitch
        copy.WidthInBytes, copy.Height = row_bytes, rows
        check(cuda.cuMemcpy2DAsync(copy, stream))

    def fill(self, pointer: int, byte: int, size: int, stream: int = 0) -> None:
        check(cuda.cuMemsetD8Async(pointer, byte, size, stream))

    def synchronize(self, stream: int = 0) -> None:
        check(cuda.cuStreamSynchronize(stream))

    def _load(self, binary: bytes, name: str) -> Any:
        attributes = cuda.CUfunction_attribute
        with allowed_in_capture():
            loaded = cuda.cuModuleLoadData(binary)
            if loaded[0].name in _FROM_A_NEWER_COMPILER:
                raise Error(f"{_driver_version()}, and cannot load what {self.compiler.title} compiled; {_UPDATE}")
            function = check(cuda.cuModuleGetFunction(check(loaded), name.encode()))
            shared = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cuda.cuFuncSetAttribute(function, shared, self.gpu.shared_bytes))
            # Two kernels share a multiprocessor only if they agree on its split between L1 and shared memory.
            check(cuda.cuFuncSetAttribute(function, attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100))
        return c_void_p(int(function))

    def launch(self, bound: Bound, arguments: Any, stream: int) -> None:
        self.launching(bound, arguments, stream)()

    def launching(self, bound: Bound, arguments: Any, stream: int) -> Callable[[], None]:
        address, launch_kernel, calls = ctypes.addressof(arguments), self._driver.cuLaunchKernelEx, []
        for function, (_, grid, threads, shared_bytes, idle_bytes, cluster, segment) in bound:
            pointer, owner = _configuration(grid, threads, shared_bytes + idle_bytes, cluster, stream, self._overlaps)
            calls.append((pointer, function, byref(c_void_p(address + segment * _PRODUCT_BYTES)), owner))

        def launch() -> None:
            for configuration, function, parameters, _owner in calls:
                if status := launch_kernel(configuration, function, parameters, None):
                    check((cuda.CUresult(status),))

        return launch

    def recorded(self, record: Callable[[int], None], on: int | None = None) -> Callable[[int], None]:
        graph = graphs.captured(record, on)

        def replay(stream: int) -> None:
            check(cuda.cuGraphLaunch(graph, stream))

        weakref.finalize(replay, self._release, cuda.cuGraphExecDestroy, graph).atexit = False
        return replay

    def mark(self, stream: int) -> Callable[[], None]:
        event = check(cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING))

        def wait() -> None:
            check(cuda.cuEventSynchronize(event))

        weakref.finalize(wait, cuda.cuEventDestroy, event).atexit = False
        check(cuda.cuEventRecord(event, stream))
        return wait

    def microseconds(self, record: Callable[[int], None], check: Callable[[], None], rounds: int) -> float:
        with self:
            replay = self.recorded(record)
            replay(0)
            self.synchronize()
            check()
            return graphs.microseconds(lambda: replay(0), 0, rounds)


@lru_cache(maxsize=4096)
def _configuration(
    grid: int, threads: int, shared_bytes: int, cluster: int, stream: int, overlaps: bool
) -> tuple[c_void_p, object]:
    overlap = cuda.CUlaunchAttribute()
    overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = int(overlaps)
    configuration = cuda.CUlaunchConfig()
    configuration.gridDimX, configuration.gridDimY, configuration.gridDimZ = grid, 1, 1
    configuration.blockDimX, configuration.blockDimY, configuration.blockDimZ = threads, 1, 1
    configuration.sharedMemBytes, configuration.hStream = shared_bytes, stream
    clusters = cuda.CUlaunchAttribute()
    clusters.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    clusters.value.clusterDim.x, clusters.value.clusterDim.y, clusters.value.clusterDim.z = cluster, 1, 1
    configuration.attrs, configuration.numAttrs = [overlap, clusters], 2 if cluster > 1 else 1
    return c_void_p(configuration.getPtr()), configuration
