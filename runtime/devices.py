"""Finds the device that a user names."""

import re
from functools import cache

from qgen.codegen.errors import Error
from qgen.runtime.device import Device
from qgen.runtime.emulator import Emulator
from qgen.runtime.gpus import typical_gpu


def open_device(name: object, arch: str | None = None) -> Device:
    """`name` is "cuda", "cuda:N", "emulator", or anything that prints as one of them, such as a torch device.

    `arch` makes the device run the kernels and plans of that architecture.
    """
    if isinstance(name, Device):
        return name
    if str(name) == "emulator":
        return _emulator(typical_gpu(arch or "sm_90a").arch)
    if match := re.fullmatch(r"cuda(?::([0-9]+))?", str(name)):
        from qgen.runtime.cuda_device import open_cuda

        return open_cuda(int(match[1]) if match[1] else None, arch)
    raise Error(f'unknown device {name!r}; there are "cuda", "cuda:N" and "emulator"')


@cache
def _emulator(arch: str) -> Emulator:
    return Emulator(arch)
