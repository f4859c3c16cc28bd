"""One launch of a CUDA kernel."""

from typing import NamedTuple

from qgen.codegen.targets.cuda.kernels import Kernel


class Launch(NamedTuple):
    kernel: Kernel
    grid: int  # thread blocks
    threads: int = 256
    shared_bytes: int = 0  # that the kernel uses
    idle_bytes: int = 0  # of shared memory, which a GPU reserves as well, so that fewer thread blocks fit
