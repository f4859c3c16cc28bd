"""What the planner knows of a device."""

from dataclasses import dataclass, replace

from qgen.codegen.errors import Error
from qgen.codegen.targets.vulkan.shaders import MatrixShape
from qgen.runtime.vulkan.fragments import Fragments

LEAST_SHARED_BYTES = 32 << 10


@dataclass(frozen=True)
class Gpu:
    name: str
    shared_bytes: int = LEAST_SHARED_BYTES  # of a workgroup
    cores: int = 32  # multiprocessors or compute units; this is the guess where a driver does not say
    subgroup: int = 32  # the size that the shaders run at
    matrix: MatrixShape | None = None  # of its cooperative products from f16 to float32
    fragments: Fragments | None = None  # if weights can be decoded straight into its matrices

    @property
    def arch(self) -> str:
        """What many tokens are multiplied on."""
        return "fragments" if self.fragments else "matrices" if self.matrix else "dots"

    def limited_to(self, arch: str | None) -> "Gpu":
        """The same GPU without what goes beyond `arch`."""
        lesser = replace(self, fragments=None), replace(self, fragments=None, matrix=None)
        choices = {gpu.arch: gpu for gpu in (self, *lesser)}
        if arch and arch not in choices:
            raise Error(f"{self.name} cannot run the architecture {arch!r}; it has {', '.join(choices)}")
        return choices[arch] if arch else self


TYPICAL = {gpu.arch: gpu for gpu in (Gpu("any GPU"), Gpu("a GPU with matrices", matrix=MatrixShape(16, 16, 16)))}


def typical_gpu(arch: str) -> Gpu:
    if arch not in TYPICAL:
        raise Error(f"unknown architecture {arch!r}; for Vulkan there are {', '.join(TYPICAL)}")
    return TYPICAL[arch]
