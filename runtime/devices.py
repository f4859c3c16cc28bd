"""Finds the device that a user names. A back end is imported only when it is asked for."""

import re
from functools import cache
from typing import TYPE_CHECKING

from qgen.codegen.errors import Error
from qgen.runtime.device import Device

if TYPE_CHECKING:
    from qgen.runtime.cuda.backend import CudaBackend

_VULKAN = re.compile(r"vulkan(?::([0-9]{1,9}))?")


def is_vulkan(name: object) -> bool:
    return bool(_VULKAN.fullmatch(str(name)))


def open_device(name: object, arch: str | None = None) -> Device:
    """`name` is "cuda", "cuda:N", "vulkan", "vulkan:N", "emulator", or what prints as one, such as a torch device.

    `arch` makes the device run the kernels and plans of that architecture.
    """
    if isinstance(name, Device):
        return name
    if match := _VULKAN.fullmatch(str(name)):
        from qgen.runtime.vulkan.opening import open_vulkan

        return open_vulkan(int(match[1]) if match[1] else None, arch)
    return open_cuda_backend(name, arch)


def open_cuda_backend(name: object, arch: str | None = None) -> "CudaBackend":
    from qgen.runtime.cuda.gpus import typical_gpu

    if str(name) == "emulator":
        return _emulator(typical_gpu(arch or "sm_90a").arch)
    if match := re.fullmatch(r"cuda(?::([0-9]+))?", str(name)):
        from qgen.runtime.cuda.device import open_cuda

        return open_cuda(int(match[1]) if match[1] else None, arch)
    raise Error(f'unknown device {name!r}; there are "cuda", "cuda:N", "vulkan", "vulkan:N" and "emulator"')


@cache
def _emulator(arch: str) -> "CudaBackend":
    from qgen.runtime.cuda.emulator import Emulator

    return Emulator(arch)
