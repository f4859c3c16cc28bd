import subprocess
import sys
from itertools import product

import pytest
from support import every_format, unlike_formats

from qgen.codegen.cuda import kernels
from qgen.codegen.cuda.decoder import decoder_for
from qgen.runtime.compilers import cuda_compiler
from qgen.runtime.gpus import REGISTERS, TYPICAL
from qgen.runtime.plans import Shape
from qgen.runtime.rules import plan_for


@pytest.mark.parametrize("gpu", TYPICAL.values(), ids=TYPICAL)
@unlike_formats
def test_each_strategy_compiles_for_each_architecture(fmt, gpu):
    plans = [plan_for(gpu, decoder_for(fmt), Shape(4096, 4096, tokens)) for tokens in (1, 8, 24)]
    for kernel in {launch.kernel for plan in plans for launch in plan.launches}:
        assert cuda_compiler("nvrtc").build(fmt, kernel, gpu.arch).startswith(b"\x7fELF")


@pytest.mark.parametrize("arch", TYPICAL)
def test_the_other_kernels_compile_for_each_architecture(arch):
    fmt = unlike_formats.args[1][0]
    others = [kernel for kernel in vars(kernels).values() if isinstance(kernel, kernels.Kernel)]
    for kernel in (*others, kernels.mmvq(4, 1, False, 2, 112)):
        assert cuda_compiler("nvrtc").build(fmt, kernel, arch).startswith(b"\x7fELF")


@every_format
def test_every_plan_fits_its_gpu(fmt):
    sizes = product((1, 4096, 250000), (256, 2560, 53248), (1, 2, 3, 8, 16, 17, 512), (0, 8), (False, True))
    for shape, gpu, invariant in product(map(Shape._make, sizes), TYPICAL.values(), (False, True)):
        for kernel, blocks, threads, shared, idle in plan_for(gpu, decoder_for(fmt), shape, invariant).launches:
            assert shared + idle <= gpu.shared_bytes
            assert 0 < blocks < 1 << 31
            assert threads <= kernel.threads
            assert threads * kernel.registers <= REGISTERS


def test_without_a_gpu_cuda_says_so_and_names_the_emulator(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = subprocess.run([sys.executable, "-m", "qgen", "check", "Q4_0"], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("qgen: no CUDA GPU was found")
    assert 'device="emulator"' in done.stderr
