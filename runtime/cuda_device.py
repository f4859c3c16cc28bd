"""A GPU, through cuda-bindings. PyCUDA cannot launch on a foreign stream, in a graph, or with dependent launch."""

import ctypes
import threading
import weakref
from contextlib import AbstractContextManager, suppress
from ctypes import Structure
from functools import lru_cache
from typing import Any, Self

from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.runtime.compilers import cuda_compiler
from qgen.runtime.device import Buffer, Device
from qgen.runtime.driver import allowed_in_capture, check, cuda
from qgen.runtime.gpus import Gpu, arch_for, typical_gpu
from qgen.runtime.plans import Launch
from qgen.runtime.scratch import Scratch

_by_context: dict[int, "CudaDevice"] = {}
_opening = threading.Lock()


def open_cuda(ordinal: int | None) -> "CudaDevice":
    """A GPU's primary context. With no ordinal, the thread's current context if it has one (PyCUDA makes its own)."""
    try:
        check(cuda.cuInit(0))
    except (Error, RuntimeError, OSError) as error:
        cause = error if isinstance(error, Error) else "no NVIDIA driver is installed"
        raise Error(f'no CUDA GPU was found ({cause}); device="emulator" checks kernels without one') from None
    count, context = check(cuda.cuDeviceGetCount()), check(cuda.cuCtxGetCurrent())
    if (ordinal or 0) >= count:
        raise Error(f"there is no cuda:{ordinal}; this machine has {count} GPU{'s' * (count != 1)}")
    if ordinal is not None or not int(context):
        context = check(cuda.cuDevicePrimaryCtxRetain(ordinal or 0))
    with _opening:
        if (key := int(check(cuda.cuCtxGetId(context)))) not in _by_context:
            _by_context[key] = CudaDevice(context)
        return _by_context[key]


class CudaDevice(Device):
    def __init__(self, context: Any) -> None:
        self.context = context
        with self, allowed_in_capture():
            self.ordinal = int(check(cuda.cuCtxGetDevice()))
            name = check(cuda.cuDeviceGetName(256, self.ordinal)).partition(b"\0")[0].decode()
            arch = arch_for(self.attribute("COMPUTE_CAPABILITY_MAJOR"), self.attribute("COMPUTE_CAPABILITY_MINOR"))
            typical_gpu(arch)
            shared = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
            gpu = Gpu(name, arch, self.attribute("MULTIPROCESSOR_COUNT"), shared)
            super().__init__(f"cuda:{self.ordinal}", gpu, cuda_compiler())
            self._scratch = Scratch(self.ordinal, self.allocate)

    def __enter__(self) -> Self:
        check(cuda.cuCtxPushCurrent(self.context))
        return self

    def __exit__(self, *_: object) -> None:
        cuda.cuCtxPopCurrent()

    def attribute(self, name: str) -> int:
        which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cuda.cuDeviceGetAttribute(which, self.ordinal)))

    def allocate(self, size: int) -> Buffer:
        with allowed_in_capture():
            status, pointer = cuda.cuMemAlloc(max(size, 1))
            if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                free = check(cuda.cuMemGetInfo())[0]
                raise Error(f"out of GPU memory: {size >> 20} MiB are needed, and {self.name} has {free >> 20} MiB free")
        buffer = Buffer(int(check((status, pointer))), size)
        weakref.finalize(buffer, self._release, cuda.cuMemFree, pointer).atexit = False
        return buffer

    def _release(self, free: Any, resource: Any) -> None:
        with suppress(Error), self, allowed_in_capture():  # a context that is gone has taken its resources along
            free(resource)

    def scratch(self, size: int, stream: int) -> AbstractContextManager[int]:
        return self._scratch(size, stream)

    def upload(self, pointer: int, array: Array) -> None:
        check(cuda.cuMemcpyHtoD(pointer, array.ctypes.data, array.nbytes))

    def download(self, pointer: int, array: Array) -> None:
        check(cuda.cuMemcpyDtoH(array.ctypes.data, pointer, array.nbytes))

    def copy(self, target: int, source: int, size: int) -> None:
        check(cuda.cuMemcpyDtoD(target, source, size))

    def synchronize(self, stream: int = 0) -> None:
        check(cuda.cuStreamSynchronize(stream))

    def _load(self, binary: bytes, name: str) -> Any:
        attributes = cuda.CUfunction_attribute
        with allowed_in_capture():
            function = check(cuda.cuModuleGetFunction(check(cuda.cuModuleLoadData(binary)), name.encode()))
            shared = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cuda.cuFuncSetAttribute(function, shared, self.gpu.shared_bytes))
            # Two kernels share a multiprocessor only if they agree on its split between L1 and shared memory.
            check(cuda.cuFuncSetAttribute(function, attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100))
        return function

    def _launch(self, function: Any, launch: Launch, arguments: Structure, stream: int) -> None:
        parameters = ctypes.c_void_p(ctypes.addressof(arguments))
        configuration = _configuration(launch.blocks, launch.threads, launch.shared_bytes, stream)
        check(cuda.cuLaunchKernelEx(configuration, function, ctypes.addressof(parameters), 0))


@lru_cache(maxsize=4096)
def _configuration(blocks: int, threads: int, shared_bytes: int, stream: int) -> Any:
    overlap = cuda.CUlaunchAttribute()
    overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    configuration = cuda.CUlaunchConfig()
    configuration.gridDimX, configuration.gridDimY, configuration.gridDimZ = blocks, 1, 1
    configuration.blockDimX, configuration.blockDimY, configuration.blockDimZ = threads, 1, 1
    configuration.sharedMemBytes, configuration.hStream = shared_bytes, stream
    configuration.attrs, configuration.numAttrs = [overlap], 1
    return configuration
