import os
import subprocess
import sys
from itertools import cycle, islice, product

import pytest
from support import FLOAT_FORMATS, UNLIKE, every_format, turn, unlike_formats

import qgen
from qgen.codegen.targets.cuda import kernels, step_kernels
from qgen.runtime.cuda.compilers import cuda_compiler
from qgen.runtime.cuda.gpus import REGISTERS, TYPICAL
from qgen.runtime.cuda.plan.rules import plan_by_rule, plan_for
from qgen.runtime.cuda.plan.tune import candidates
from qgen.runtime.problem import Problem, Segment

NVRTC = os.environ.get("QGEN_COMPILER", "nvrtc")
# The architectures of a family get the same source, and mostly the same plans. So the formats take turns among them.
FAMILIES = [["sm_75"], ["sm_80", "sm_86", "sm_89"], ["sm_90a"], ["sm_100", "sm_120"]]


def test_each_architecture_is_in_a_family():
    assert [arch for family in FAMILIES for arch in family] == list(TYPICAL)


@pytest.mark.parametrize(("name", "arch"), [pair for family in FAMILIES for pair in zip(UNLIKE, cycle(family))])
def test_each_strategy_compiles_for_each_family(name, arch):
    """Each strategy meets MMVQ and both kinds of MMQ, but the families after Turing do not each repeat all of that."""
    fmt, gpu = qgen.load_format(name), TYPICAL[arch]
    if arch in ("sm_75", "sm_90a"):
        token_counts = (turn(fmt, (8, 1) if gpu.has_wgmma else (1, 8)), 24)
    else:
        token_counts = (24 if gpu.has_fast_f16 else turn(fmt, (1, 8, 24)),)
    plans = [plan_for(gpu, Problem(fmt, 4096, 4096, tokens)) for tokens in token_counts]
    for kernel in {launch.kernel for plan in plans for launch in plan.launches}:
        assert cuda_compiler(NVRTC).build(kernel, gpu.arch).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("text", "arch"),
    [*zip(FLOAT_FORMATS.values(), ("sm_90a", "sm_75", "sm_86", "sm_120"), strict=True)],
    ids=FLOAT_FORMATS,
)
def test_each_strategy_for_floats_compiles(text, arch):
    fmt = qgen.parse_format(text)
    plans = [plan_for(TYPICAL[arch], Problem(fmt, 4096, 4096, tokens)) for tokens in (1, 24)]
    for kernel in {kernels.dequantize(fmt)} | {launch.kernel for plan in plans for launch in plan.launches}:
        assert cuda_compiler(NVRTC).build(kernel, arch).startswith(b"\x7fELF")


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90a", "sm_100", "sm_120"])  # sm_100 has clusters
def test_the_other_kernels_compile_for_each_family(arch):
    fmt = unlike_formats.args[1][0]
    others = [kernel for kernel in (vars(kernels) | vars(step_kernels)).values() if isinstance(kernel, kernels.Kernel)]
    folded = kernels.mmvq(fmt, tokens=4, strips=1, bulk=False, depth=2, registers=112)
    settings = {"tokens": 1, "strips": 1, "bulk": False, "depth": 2, "registers": 64}
    others += [
        kernels.prepare_panels(kernels.Rounding(16), normed=True, routed=True),
        kernels.mmvq(fmt, **settings, mixes=True),
        kernels.mmvq(fmt, tokens=8, strips=1, bulk=False, depth=1, registers=112, staged=True),
        step_kernels.split_token(64),
    ]
    if arch in ("sm_75", "sm_90a", "sm_120"):  # the oldest, the one with clusters, and the newest
        both = Problem(fmt, 4096, 4096, 1, beside=(Segment(unlike_formats.args[1][1], 1024),))
        segmented = [plan.launches[0].kernel for plan in candidates(TYPICAL[arch], both).values()]
        others += [min(segmented, key=lambda kernel: kernel.registers)]
        others += [step_kernels.attend_step(96, rows=3, warps=4), step_kernels.finish_heads(96)]
        others += [step_kernels.attend_prompt(96, query_tiles=1, key_tiles=2)]
    for kernel in (*others, kernels.row_gains(fmt), kernels.dequantize(fmt), folded):
        assert cuda_compiler(NVRTC).build(kernel, arch).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "fmt", [*every_format.args[1], *map(qgen.parse_format, FLOAT_FORMATS.values())], ids=lambda fmt: fmt.name
)
def test_every_plan_fits_its_gpu(fmt):
    """A format takes every fifth case. No list here has five items, so it still meets each pair of values."""
    sizes = product((1, 4096, 250000), (256, 2560, 53248), (1, 2, 3, 8, 16, 17, 512), (0, 8), (None, "silu"))
    for size, gpu, invariant in islice(product(sizes, TYPICAL.values(), (False, True)), turn(fmt, range(5)), None, 5):
        for kernel, grid, threads, shared, idle, *_ in plan_for(gpu, Problem(fmt, *size, invariant)).launches:
            assert shared + idle <= gpu.shared_bytes
            assert 0 < grid < 1 << 31
            assert threads <= kernel.threads
            assert threads * kernel.registers <= REGISTERS


def test_without_a_gpu_cuda_says_so_and_names_the_emulator(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = subprocess.run([sys.executable, "-m", "qgen", "check", "Q4_0"], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("qgen: no CUDA GPU was found")
    assert 'device="emulator"' in done.stderr


@every_format
def test_a_models_long_products_get_a_multiprocessor_for_each_thread_block(fmt):
    """However few registers the compiler needs, as it does for the formats of one and two bits."""
    gpu = TYPICAL["sm_90a"]
    gate = Problem(fmt, 14336, 4096, 1, operands=frozenset({"norm"}), activation="silu")
    for problem in (gate, Problem(fmt, 4096, 14336, 1, operands=frozenset({"residual"}))):
        (launch,) = plan_by_rule(gpu, problem).launches
        assert gpu.shared_bytes_for(resident=2) < launch.shared_bytes + launch.idle_bytes <= gpu.shared_bytes
