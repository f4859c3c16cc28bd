"""What a launch plan needs to know about a GPU."""

import re
from dataclasses import dataclass

from qgen.codegen.errors import Error

BFLOAT16_CAPABILITY = 80  # from which on a GPU computes in that type
REGISTERS = 1 << 16  # of a multiprocessor
OLDEST = 75
LARGEST_CLUSTER = 8  # thread blocks


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: str  # what kernels are compiled for: machine code ("sm_90a") or PTX ("compute_80")
    multiprocessors: int
    shared_bytes: int  # the most that one thread block can have
    is_emulated: bool = False  # if so, a kernel starts only when the one before it has ended

    @property
    def capability(self) -> int:
        return int(re.sub(r"\D", "", self.arch))

    @property
    def has_wgmma(self) -> bool:
        return self.arch == "sm_90a"

    @property
    def has_fast_f16(self) -> bool:
        """Whether f16 `mma` with float32 sums outruns int8 `mma` with its scaling. A GeForce runs it at half rate."""
        return self.capability in (80, 90, 100)

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90

    @property
    def largest_cluster(self) -> int:
        return LARGEST_CLUSTER if self.capability in (90, 100) else 1

    def shared_bytes_for(self, resident: int) -> int:
        """What each thread block can have if so many are to share a multiprocessor."""
        reserved = 1 << 10 if self.capability >= 80 else 0  # by the driver, for each thread block
        return (self.shared_bytes + reserved) // resident - reserved


# For compiling without a GPU: a common card of each architecture.
TYPICAL = {
    gpu.arch: gpu
    for gpu in [
        Gpu("T4", "sm_75", 40, 64 << 10),
        Gpu("A100", "sm_80", 108, 163 << 10),
        Gpu("RTX 3090", "sm_86", 82, 99 << 10),
        Gpu("RTX 4090", "sm_89", 128, 99 << 10),
        Gpu("H100", "sm_90a", 132, 227 << 10),
        Gpu("B200", "sm_100", 148, 227 << 10),
        Gpu("RTX 5090", "sm_120", 170, 99 << 10),
    ]
}


def arch_for(major: int, minor: int) -> str:
    return "sm_90a" if (major, minor) == (9, 0) else f"sm_{major}{minor}"


def typical_gpu(arch: str) -> Gpu:
    if gpu := TYPICAL.get(arch) or TYPICAL.get(f"{arch}a"):
        return gpu
    raise Error(f"unknown architecture {arch!r}; there are {', '.join(TYPICAL)}")
