"""Takes tensors on the CPU down the GPU's path, as far as the launch. Nothing is compiled, and nothing computed."""

from contextlib import contextmanager

import pytest

from qgen.runtime import arrays
from qgen.runtime.cuda.emulator import Emulator
from qgen.runtime.cuda.gpus import typical_gpu
from qgen.runtime.cuda.plan import facts
from qgen.runtime.weights import Weights
from qgen.torch.operators.backends import Stored
from qgen.torch.operators.keys import FORMATS


class Hopper(Emulator):
    def __init__(self):
        super().__init__("sm_90a")
        self.gpu, self.asked = typical_gpu("sm_90a"), []

    def load_kernels(self, wanted):
        self.asked.append(set(wanted))
        self._functions |= dict.fromkeys(self.asked[-1])

    def launch(self, bound, arguments, stream):
        pass


def view(kind, tensor, device):
    pointer = tensor.data_ptr()
    return pointer, arrays._torch_layout(tensor.shape, tensor.stride(), tensor.dtype, pointer & 15), tensor


@contextmanager
def pretended_gpu():
    """Gives a list, which gets a set of kernels each time that some are asked for."""
    gpu = Hopper()
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(facts, "FEWEST_WEIGHTS", 0)  # so that tiny products get kernels of their own, as real ones do
        patches.setattr(Stored, "runs_kernels", True)
        patches.setattr(Stored, "weights", lambda own: Weights.in_buffer(FORMATS[own.format], own.shape, gpu, None))
        patches.setattr(arrays.Torch, "view", view)
        for name in ("current_stream", "take_scratch", "release_scratch"):
            patches.setattr(arrays.Torch, name, getattr(arrays.Kind, name))
        yield gpu.asked
