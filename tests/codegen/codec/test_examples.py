"""The specs in examples/, against the definitions that they follow."""

from statistics import NormalDist

import ml_dtypes
import numpy as np
import pytest
from support import ROOT

import qgen
from qgen.runtime.verify.checks import require_equal

ELEMENTS = {
    "MXFP8": (ml_dtypes.float8_e4m3fn, 8.25),
    "MXFP6_E2M3": (ml_dtypes.float6_e2m3fn, 6.25),
    "MXFP6_E3M2": (ml_dtypes.float6_e3m2fn, 6.25),
}
# The float32 bits of _NF4_QUANT_TABLE in bitsandbytes/backends/utils.py, at the commit 0155ecc.
NF4_BITS = """
bf800000 bf3239b1 bf066b30 beca32a0 be91a24d be3d353f bdba7871 00000000
3da2faff 3e24cae3 3e7c04dd 3ead033a 3ee1a4b8 3f1007ab 3f3913b3 3f800000
"""


def example(name):
    return qgen.load_format(ROOT / "examples" / f"{name}.quant")


@pytest.mark.parametrize("name", ELEMENTS)
def test_every_microscaled_value_is_that_of_ml_dtypes(name):
    fmt, (dtype, bits) = example(name), ELEMENTS[name]
    e, codes = np.indices((256, fmt.fields["code"].choices), np.uint8)
    values = fmt.dequantize(fmt.pack({"e": e[:, ::32], "code": codes}))
    with np.errstate(over="ignore"):
        expected = e.view(ml_dtypes.float8_e8m0fnu).astype(np.float32) * codes.view(dtype).astype(np.float32)
    require_equal(name, values[:255], expected[:255])
    assert not np.isfinite(values[255]).any()
    assert fmt.bits_per_weight == bits


def test_nf4_has_the_published_levels_which_are_normal_quantiles():
    fmt = example("NF4")
    levels = fmt.dequantize(fmt.pack({"d": np.ones(1, np.float32).view(np.uint32), "code": np.arange(64) % 16}))[:16]
    assert levels.astype(">f4").tobytes() == bytes.fromhex(NF4_BITS)
    last = 1 - (1 / 30 + 1 / 32) / 2
    shares = [*np.linspace(1 - last, 0.5, 8), *np.linspace(0.5, last, 9)[1:]]
    quantiles = np.array([*map(NormalDist().inv_cdf, shares)])
    np.testing.assert_allclose(levels, quantiles / quantiles[-1], atol=1e-6)
