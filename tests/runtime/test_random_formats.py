"""Formats that nobody has written. QGEN_RANDOM_FORMATS=300 runs more of them."""

import os

import numpy as np
import pytest
from random_specs import random_spec
from support import assert_same_bits, format_from, open_or_skip

from qgen.codegen.cases import gaussian_tokens
from qgen.runtime.checks import CHECKS

COUNT = int(os.environ.get("QGEN_RANDOM_FORMATS", 6))


@pytest.mark.parametrize("seed", range(max(COUNT, 60)))
def test_it_quantizes_and_its_bytes_round_trip(seed, tmp_path):
    fmt = format_from(random_spec(seed), tmp_path)
    values = 0.02 * gaussian_tokens(4, 2 * fmt.block)
    packed = fmt.quantize(values)
    assert_same_bits(fmt.pack(fmt.unpack(packed)), packed)
    result = fmt.dequantize(packed)
    assert np.isfinite(result).all()
    assert np.corrcoef(result.ravel(), values.ravel())[0, 1] > 0 or len(np.unique(np.sign(fmt.codebook.levels))) == 1


@pytest.mark.parametrize("seed", range(COUNT))
def test_its_kernels_pass(seed, tmp_path, device):
    fmt = format_from(random_spec(seed), tmp_path)
    for check in CHECKS.values():
        check(fmt, open_or_skip(device.name, "sm_75") if seed % 2 else device)
