"""What a launch plan needs to know about a GPU."""

from dataclasses import dataclass

from qgen.codegen.errors import Error

RESERVED_SHARED = 1 << 10  # what the driver keeps of a multiprocessor's shared memory, for each block
REGISTERS = 1 << 16  # of a multiprocessor


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: str  # what kernels are compiled for
    multiprocessors: int
    shared_bytes: int  # the most that one block can have


# For compiling without a GPU: a common card of each architecture.
_TYPICAL = {gpu.arch: gpu for gpu in [Gpu("H100", "sm_90a", 132, 227 << 10)]}


def arch_for(major: int, minor: int) -> str:
    return "sm_90a" if (major, minor) == (9, 0) else f"sm_{major}{minor}"


def typical_gpu(arch: str) -> Gpu:
    if gpu := _TYPICAL.get(arch) or _TYPICAL.get(f"{arch}a"):
        return gpu
    raise Error(f"qgen has no kernels for {arch}; it has them for {', '.join(_TYPICAL)}")
