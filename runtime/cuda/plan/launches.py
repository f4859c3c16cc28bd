"""One launch of a CUDA kernel."""

from typing import NamedTuple

from qgen.codegen.targets.cuda.kernels import Kernel


class Launch(NamedTuple):
    kernel: Kernel
    grid: int  # thread blocks
    threads: int = 256
    shared_bytes: int = 0  # that the kernel uses
    idle_bytes: int = 0  # of shared memory, which a GPU reserves as well, so that fewer thread blocks fit
    cluster: int = 1  # the neighbouring thread blocks that reach each other's shared memory
    segment: int = 0  # the first of the arguments that it takes, if those are an array
