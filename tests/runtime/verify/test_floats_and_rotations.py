"""Formats with float levels, and rotated ones. They get the checks that built-in formats get, and some of their own."""

import ml_dtypes
import numpy as np
import pytest
from checking import run_checks, run_in_turn
from support import FLOAT_FORMATS, assert_close, assert_same_bits, gains_for, matrix, normed, spec_of

import qgen
from qgen.codegen import cases
from qgen.codegen.cases import expert_ids, gaussian_tokens
from qgen.codegen.lowering import floats
from qgen.codegen.targets.cuda.target import CUDA
from qgen.runtime.devices import open_device
from qgen.runtime.verify import checks

SMALL_FLOATS, TABLE, GRID, WIDE = map(qgen.parse_format, FLOAT_FORMATS.values())
FAR_LEVELS = spec_of(
    "t[c]", "table t = [100.1, 100.35, 100.7, 101]", "field c u2 per 1", "field m f32 per 32", "offset m"
)


def rotated_integers(size):
    return qgen.parse_format(spec_of("c - 4", "field c u3 per 1", f"rotate hadamard {size}"))


@pytest.mark.parametrize(("title", "text"), FLOAT_FORMATS.items(), ids=FLOAT_FORMATS)
def test_each_strategy_for_floats(title, text, any_device):
    fmt = qgen.parse_format(text)
    assert CUDA.lower(fmt).strategy.title == title
    run_checks(fmt, any_device) if fmt is TABLE else run_in_turn(fmt, any_device)


@pytest.mark.parametrize("size", [32, 64, 128, 256])
def test_each_rotation(size, any_device):
    names = ("dequantize", "levels") if any_device.is_emulated and size != 128 else checks.CHECKS
    run_checks(rotated_integers(size), any_device, names)


@pytest.mark.parametrize("tokens", [1, 2, 7, 27])
def test_unlike_rotations_and_kinds_of_level_in_one_launch_after_a_norm(tokens, any_device):
    formats = (rotated_integers(128), TABLE, "Q4_K", SMALL_FLOATS)
    weights, values = zip(*(matrix(fmt, 36, 2304, any_device) for fmt in formats), strict=True)
    x, gains = gaussian_tokens(tokens, 2304).astype(ml_dtypes.bfloat16), gains_for(2304)
    y = qgen.matmul(x, weights, norm=gains, out=np.empty((tokens, 4 * 36), np.float32))
    for part, own, bar in zip(np.split(y, 4, axis=1), values, (3e-4, 1e-5, 3e-4, 1e-5), strict=True):
        assert_close(part, normed(x, gains) @ own.T, bar)


@pytest.mark.parametrize(("tokens", "is_normed"), [(1, False), (1, True), (9, False), (9, True), (60, True)])
def test_the_weighted_sum_of_experts(tokens, is_normed, any_device):
    weights, values = matrix(SMALL_FLOATS, 70, 768, any_device, experts=6)
    x, ids, mix = gaussian_tokens(tokens, 768), expert_ids(tokens, 3, 6), gaussian_tokens(tokens, 3)
    gains = gains_for(768) if is_normed else None
    exact = np.einsum("tk,tc,tkrc->tr", mix, normed(x, gains) if is_normed else x, values[ids])
    assert_close(qgen.matmul_experts(x[:, None], weights, ids, mix=mix, norm=gains), exact, 1e-5)


@pytest.mark.parametrize("tokens", [1, 8, 27])
@pytest.mark.every_back_end
def test_a_level_that_is_not_a_number_spoils_its_own_row(tokens, device):
    fields = SMALL_FLOATS.unpack(cases.ordinary_weights(SMALL_FLOATS, 20, 512))
    x, good = gaussian_tokens(tokens, 512), qgen.Weights(SMALL_FLOATS, SMALL_FLOATS.pack(fields), device)
    fields["c"][11, 300] = 0x7F
    y = qgen.matmul(x, qgen.Weights(SMALL_FLOATS, SMALL_FLOATS.pack(fields), device))
    assert np.isnan(y[:, 11]).all()
    assert_same_bits(np.delete(y, 11, axis=1), np.delete(qgen.matmul(x, good), 11, axis=1))


@pytest.mark.parametrize("tokens", [1, 8, 27])
@pytest.mark.every_back_end
def test_rows_of_any_size_keep_their_digits(tokens, device):
    sizes = np.float32(10) ** np.linspace(-30, 30, 21, dtype=np.float32)[:, None]
    packed = (gaussian_tokens(21, 256) * sizes).astype(ml_dtypes.bfloat16).view(np.uint8)
    x = gaussian_tokens(tokens, 256, seed=1)
    y = qgen.matmul(x, qgen.Weights(WIDE, packed, device))
    assert_close(y / sizes.T, x @ (WIDE.dequantize(packed) / sizes).T, 1e-5)


def test_a_rotation_spreads_outliers_before_they_become_int8(device):
    x, errors = gaussian_tokens(16, 512), []
    x[:, ::128] = 300
    for fmt in (rotated_integers(128), qgen.parse_format(spec_of("c - 4", "field c u3 per 1"))):
        weights, values = matrix(fmt, 64, 512, device)
        y = np.concatenate([qgen.matmul(half, weights) for half in np.split(x, 2)])
        errors.append(np.square(y - x @ values.T).mean())
    assert errors[0] < errors[1] / 8


def test_an_offset_that_cancels_float_levels(monkeypatch, device):
    run_checks(qgen.parse_format(FAR_LEVELS), device, ["offsets"])
    monkeypatch.setattr(floats, "_offset_cancels", lambda spec: False)
    with pytest.raises(checks.Mismatch):
        run_checks(qgen.parse_format(f"{FAR_LEVELS}\n# in f16"), open_device("emulator"), ["offsets"])


@pytest.mark.parametrize(("old", "new"), [("0.2461", "0.2661"), ("level", "rotate hadamard 32\nlevel")])
def test_the_check_of_levels_fails_if_the_kernels_decode_others(old, new, monkeypatch):
    wrong = qgen.parse_format(new.join(TABLE.source.text.rsplit(old, 1)))
    monkeypatch.setattr(checks, "Weights", lambda _, packed, device: qgen.Weights(wrong, packed, device))
    with pytest.raises(checks.Mismatch, match="1 tokens"):
        checks.levels(TABLE, open_device("emulator"))
