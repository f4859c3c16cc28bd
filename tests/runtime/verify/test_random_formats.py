"""Formats that nobody has written. QGEN_RANDOM_FORMATS=300 runs more of them."""

import os

import numpy as np
import pytest
from checking import run_in_turn
from random_specs import random_spec
from support import assert_same_bits, format_from, open_or_skip

from qgen.codegen.cases import gaussian_tokens
from qgen.codegen.codec.rotation import rotated

pytestmark = pytest.mark.every_back_end

COUNT = int(os.environ.get("QGEN_RANDOM_FORMATS", 6))


def error_with_one_scale(fmt, values):
    """The squared error by brute force, with the best power of two as every scale, no offset and the first variant."""
    book, values = fmt.codebook, rotated(values.astype(np.float64), fmt.rotation)
    entries = book.levels[0, book.storable_codes[:1024]].astype(np.float64)
    entries = entries[np.isfinite(entries).all(axis=1)]
    if fmt.signs and fmt.signs.parity:  # a level's own sign would count towards the parity
        entries = entries[(entries >= 0).all(axis=1) | (entries <= 0).all()]
    if fmt.signs:
        negative, values, entries = values < 0, np.abs(values), np.abs(entries)
    if fmt.signs and fmt.signs.parity:  # in a run of odd parity, the smallest weight takes the wrong sign
        runs = values.reshape(-1, fmt.signs.field.per)
        odd = np.flatnonzero(negative.reshape(runs.shape).sum(axis=1) % 2)
        runs[odd, runs[odd].argmin(axis=1)] *= -1
    points, errors = values.reshape(-1, book.width), []
    for exponent in range(-14, -3):
        scaled = entries * 2.0**exponent
        errors.append((np.square(scaled).sum(axis=1) - 2 * points @ scaled.T).min(axis=1, initial=np.inf).sum())
    return np.square(values).sum() + min(0, *errors)


@pytest.mark.parametrize("seed", range(max(COUNT, 60)))
def test_it_quantizes_well_and_its_bytes_round_trip(seed, tmp_path):
    fmt = format_from(random_spec(seed), tmp_path)
    values = 0.02 * gaussian_tokens(4, 2 * fmt.block)
    packed = fmt.quantize(values)
    assert_same_bits(fmt.pack(fmt.unpack(packed)), packed)
    result = fmt.dequantize(packed)
    assert np.isfinite(result).all()
    assert np.square(result - values).sum() <= 1.0001 * error_with_one_scale(fmt, values)


@pytest.mark.parametrize("seed", range(COUNT))
def test_its_kernels_pass(seed, tmp_path, device):
    fmt = format_from(random_spec(seed), tmp_path)
    run_in_turn(fmt, open_or_skip(device.name, "dots" if "vulkan" in device.name else "sm_75") if seed % 2 else device)
