"""The shaders as a GPU gets them, Khronos's validators, and the arithmetic that Vulkan does not promise."""

import os
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from support import FLOAT_FORMATS, ROOT, UNLIKE_ON_VULKAN, assert_same_bits, format_from, spec_of, vulkan_or_skip

import qgen
from qgen.codegen.targets.vulkan import shaders
from qgen.codegen.targets.vulkan.target import VULKAN
from qgen.runtime.problem import Problem
from qgen.runtime.verify.checks import CHECKS, require_equal
from qgen.runtime.vulkan import compiler, export, fragments
from qgen.runtime.vulkan.gpus import TYPICAL, Gpu

INTO_FRAGMENTS = Gpu("", 48 << 10, 132, 32, fragments.SHAPE, fragments.Fragments(tuple(range(8)), tuple(range(16))))
VALIDATED = {"VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation", "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "true"}
PLAIN = "format PLAIN\nblock 16\nfield a f32\nfield b f32\nfield code u1 per 1\nscale {}\nlevel code"


def tool(name):
    pytest.importorskip("slangpy")
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH")


def test_the_short_list_of_formats_covers_every_strategy():
    def strategies(names):
        found = [VULKAN.lower(qgen.load_format(name)).strategy for name in names]
        return {
            (strategy.title, strategy.table and strategy.table.width)
            for strategy in found
            if strategy.title not in FLOAT_FORMATS
        }

    assert strategies(UNLIKE_ON_VULKAN) == strategies(qgen.format_names())


def test_every_kind_of_shader_is_valid_and_reads_nothing_uninitialized(monkeypatch):
    """lavapipe reads zeros from such a variable, and so would hide it."""
    validate = tool("spirv-val"), "--target-env", "vulkan1.3", "--uniform-buffer-standard-layout", "-"
    monkeypatch.setattr(compiler, "FLAGS", (*compiler.FLAGS, "-warnings-as-errors", "41016,41035"))
    matrices = [Problem(qgen.load_format("IQ2_XS"), 4096, 14336, 1)]
    usual = export.shaders_of(export.plans_of(matrices, [*TYPICAL.values(), INTO_FRAGMENTS]))
    kinds = {(one.file, one.threads, *(name for name, value in one.constants if value)): one for one in usual}
    rotated_floats = qgen.parse_format(
        spec_of("t[c]", "table t = [-1, 0.3]", "field c u1 per 1", "rotate hadamard 128")
    )
    plans = export.plans_of([Problem(rotated_floats, 4096, 14336, 1)], [INTO_FRAGMENTS])
    kinds |= {one.file: one for one in export.shaders_of(plans)[::-1]}
    for shader in (*kinds.values(), shaders.READ_ONLY, shaders.fragments(fragments.SHAPE, 32)):
        subprocess.run(validate, input=compiler.build(shader), check=True)


def test_no_float_operation_may_be_contracted():
    text = subprocess.check_output([tool("spirv-dis"), "-"], input=compiler.build(shaders.ADD_SPLITS)).decode()
    lines = [line.split() for line in text.splitlines()]
    operations = {
        words[0] for words in lines if {"OpFAdd", "OpFSub", "OpFMul", "OpVectorTimesScalar", "Fma"} & {*words}
    }
    assert {words[1] for words in lines if words[-1] == "NoContraction"} == operations != set()


def test_the_unrolled_shaders_of_a_gpu_run_too(monkeypatch, tmp_path):
    device, build = vulkan_or_skip(), compiler.build
    monkeypatch.setattr(compiler, "build", lambda shader, compact: build(shader))
    CHECKS["experts"](format_from(PLAIN.format("a").replace("field b f32\n", ""), tmp_path), device)


def decoded(scale, a, b, folder, dtype="float32"):
    fmt, device = format_from(PLAIN.format(scale), folder), vulkan_or_skip()
    fields = {"a": a.view(np.uint32)[None], "b": b.view(np.uint32)[None], "code": np.ones((1, 16 * len(a)), np.uint8)}
    return qgen.Weights(fmt, fmt.pack(fields), device).dequantize(dtype)[0, ::16]


def test_a_quotient_is_correctly_rounded(tmp_path):
    a, b = np.float32(np.random.default_rng(0).standard_cauchy((2, 4000)) ** 3)
    a[:5], b[:5] = (0, 1, 3e38, -1, np.inf), (2, 0, 0.01, np.inf, -3)
    with np.errstate(all="ignore"):
        assert_same_bits(decoded("a / b", a, b, tmp_path), a / b)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_results_are_rounded_to_the_nearest_and_ties_to_even(dtype, tmp_path):
    with np.errstate(all="ignore"):
        exact = np.arange(0, 1 << 16, 7, np.uint16).view(dtype).astype(np.float32)
        ties = exact + (np.nextafter(exact.astype(dtype), dtype(np.inf)) - exact) / 2
        values = np.concatenate(
            [exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [65519, 65520]], dtype="f"
        )
        values[np.abs(values) < 2e-38] = 0
        require_equal("narrowed", decoded("a * b", values, np.ones_like(values), tmp_path, dtype), values.astype(dtype))


def rerun(*arguments, **environment):
    """What some of these tests print in a process of their own, under Khronos's validation layer."""
    if "VK_LAYER_PATH" not in os.environ or not vulkan_or_skip().is_emulated:
        pytest.skip("this needs lavapipe, and the validation layer in VK_LAYER_PATH")
    environment = {name: value for name, value in os.environ.items() if "XDIST" not in name} | VALIDATED | environment
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_the_validation_layer_reports_a_fault():
    opening = "from qgen.runtime.devices import open_device; device = open_device('vulkan:0')"
    overlapping = "buffer = device.allocate(64); device.copy(buffer.pointer, buffer.pointer + 4, 32)"
    assert "Validation Error" in rerun("-c", f"{opening}; {overlapping}")


@pytest.mark.parametrize(("bits", "chosen"), [(256, "not dots"), (512, "dots")], ids=["8", "16"])
def test_the_cases_at_each_subgroup_size_under_the_validation_layer(bits, chosen):
    width = {"LP_NATIVE_VECTOR_WIDTH": str(bits)}
    printed = rerun("-m", "qgen", "check", "Q4_K", "--device", "vulkan:0", **width)
    assert f"subgroups of {bits // 32} " in printed
    formats = "f16 or ragged" if bits == 256 else "(f16 and Q4_K) or (ragged and Q4_0)"  # no other test has 512
    cases = f"{formats} or lopsided or twice or no_expert or (a_norm_first and 288) or (weighted_sum and 14-4)"
    files = (f"tests/runtime/test_{name}.py" for name in ("products", "experts", "fusion"))
    files = *files, "tests/runtime/vulkan/test_floats_and_rotations.py"
    printed += rerun("-m", "pytest", "-qs", *files, "-k", f"vulkan and {chosen} and ({cases}) or spans", **width)
    assert "Validation" not in printed
    assert "skipped" not in printed
