"""What several test files need."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import qgen
from qgen.codegen import cases
from qgen.codegen.targets.cuda.kernels import GATHER
from qgen.runtime.devices import open_device
from qgen.runtime.verify.checks import nmse

ROOT = Path(__file__).resolve().parent.parent

every_format = pytest.mark.parametrize("fmt", [*map(qgen.load_format, qgen.format_names())], ids=lambda fmt: fmt.name)

# One for each decode strategy. Between them they have groups of 16 and 32, offsets, signs and row headers.
UNLIKE = ("Q4_K", "Q2_K", "Q8_0", "IQ4_KS", "IQ2_K", "IQ2_XS", "IQ3_S", "IQ2_KT")
unlike_formats = pytest.mark.parametrize("fmt", [*map(qgen.load_format, UNLIKE)], ids=UNLIKE)
UNLIKE_ON_VULKAN = (*UNLIKE, "IQ1_S", "IQ2_KL", "IQ5_K")
# On lavapipe, only these get every shader. They too have groups of 16 and 32, offsets, a table, signs and a row header.
IN_EVERY_SHADER = ("Q4_K", "IQ4_KS", "IQ2_XS")

MY3 = """\
# An example.
format MY3
block  128
table  steps = [-63, -40, -23, -10, 1, 13, 28, 47]
field  d     f16 per row
field  s     u5  per 32
field  shift u1  per 32
field  code  u3  per 1
scale  d * (s - 16)
level  steps[code] + 4*shift
"""


def spec_of(level, *lines, block=256, scale="d"):
    """A spec's text from its level and its other lines. The scale `d` is an f16 for every 32 weights."""
    own = ["field d f16 per 32"] * (scale == "d")
    return "\n".join(["format SOME", f"block {block}", *own, *lines, f"scale {scale}", f"level {level}"])


_PAIRS = "table t[n < 64, j < 2] = (n >> 3 * j & 7) / 3 + n / 100"
FLOAT_FORMATS = {  # by their strategies on CUDA
    "shift and mask, to f16": spec_of("c", "field c e4m3 per 1", "rotate hadamard 64"),
    "table of f16 in shared memory, two codes at once": (ROOT / "examples" / "NF4.quant").read_text(),
    "table of f16 in shared memory": spec_of(
        "t[c] + v / 8", _PAIRS, "field c u6 per 2", "field v u1 per 4", "field s u7 per 8", "signs parity s"
    ),
    "computed in float32": spec_of("c", "field c bf16 per 1", scale="1"),
}


def turn(fmt, choices):
    """Formats take turns at cases that would each cost a compilation, or much time. One format always has the same."""
    names = qgen.format_names()
    return choices[(names.index(fmt.name) if fmt.name in names else len(fmt.source.text)) % len(choices)]


def shared(path):
    """A file of reference data, which is kept beside the checkout."""
    full = ROOT.parent / "shared" / path
    if not full.exists():
        pytest.skip(f"the reference data ../shared/{path} is absent")
    return full


def format_from(text, folder, name="my.quant"):
    (folder / name).write_bytes(text.encode())
    return qgen.load_format(folder / name)


def matrix(fmt, rows, columns, device, experts=0, seed=0):
    """Weights on the device, and their values as float64."""
    fmt = qgen.load_format(fmt) if isinstance(fmt, str) else fmt
    packed = cases.ordinary_weights(fmt, max(experts, 1) * rows, columns, seed)
    packed = packed.reshape(experts, rows, -1) if experts else packed
    return qgen.Weights(fmt, packed, device), fmt.dequantize(packed).astype(np.float64)


def gains_for(columns):
    return 1 + cases.gaussian_tokens(1, columns, seed=7)[0] / 4


def normed(x, gains, eps=1e-5):
    x = x.astype(float)
    return x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + eps) * gains.astype(float)


def assert_close(result, exact, bar=1e-4):
    assert result.shape == exact.shape
    assert nmse(result, exact) < bar


def assert_same_bits(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(result.view(f"u{result.itemsize}"), expected.view(f"u{result.itemsize}"))


def vulkan_or_skip(arch=None):
    """The first Vulkan device, which in CI is lavapipe. Where a driver is named, it must work."""
    try:
        open_device("vulkan:0")
    except qgen.Error as error:
        if "VK_DRIVER_FILES" in os.environ:
            raise
        pytest.skip(str(error))
    return open_device("vulkan:0", arch)


def is_lavapipe(device):
    """It takes a second to compile each shader, so it gets fewer of the formats that are alike."""
    return device.is_emulated and device.name.startswith("vulkan")


def open_or_skip(name, arch=None):
    """Another architecture's code needs a newer GPU, and as PTX a driver that is as new as the compiler."""
    if name.startswith("vulkan"):
        return vulkan_or_skip(arch)
    try:
        device = open_device(name, arch)
        device.load_kernels([GATHER])
    except qgen.Error as error:
        if not arch or not re.search("cannot run code|cannot load what", str(error)):
            raise
        pytest.skip(str(error))
    return device
