"""What is particular to float levels. The families of test_any_spec.py have them too."""

import ml_dtypes
import numpy as np
import pytest
from support import ROOT, assert_same_bits

import qgen
from qgen.codegen.quantizer.groups import Groups
from qgen.codegen.quantizer.rounding import Rounder
from qgen.codegen.scaled import with_row_factor

TYPES = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
WEIGHTS = (0.02 * np.random.default_rng(0).standard_t(4, (8, 256))).astype(np.float32)
MOMENTS = np.cov(np.random.default_rng(1).normal(size=(400, 256)).cumsum(axis=1).T)


def spec(lines):
    return qgen.parse_format(f"format S; block 32; {lines}".replace(";", "\n"))


def restored(fmt, values, **options):
    return fmt.dequantize(fmt.quantize(values, **options))


@pytest.mark.parametrize("kind", TYPES)
def test_without_a_scale_a_weight_gets_the_nearest_level_and_saturates(kind):
    """On every level, on each tie between two, just beside those, and beyond the last."""
    fmt, largest = spec(f"field c {kind} per 1; scale 1; level c"), np.float32(ml_dtypes.finfo(TYPES[kind]).max)
    levels = np.unique(fmt.codebook.levels[np.isfinite(fmt.codebook.levels)])
    ties = (levels[1:] / np.float64(2) + levels[:-1] / np.float64(2)).astype(np.float32)
    beside = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
    values = np.concatenate([np.float32([3.4e38, -3.4e38, 1e-45]), levels, ties, *beside])
    values = np.resize(values, (len(values) // 32 + 1, 32))
    expected = values.clip(-largest, largest).astype(TYPES[kind]).astype(np.float32)
    np.testing.assert_array_equal(restored(fmt, values), expected)


def test_a_fixed_scale_and_offset_are_taken_off_first():
    fmt = spec("field c e4m3 per 1; scale -0.25; offset 2; level c")
    expected = ((WEIGHTS - 2) * -4).astype(TYPES["e4m3"]).astype(np.float32) / -4 + 2
    np.testing.assert_array_equal(restored(fmt, WEIGHTS), expected)


def test_a_row_factor_serves_rows_of_any_size():
    fmt = with_row_factor(spec("field c e4m3 per 1; scale 1; level c"))
    values = WEIGHTS * np.logspace(-12, 12, 8, dtype=np.float32)[:, None]
    factors = np.abs(values).max(axis=1, keepdims=True) / 448
    plain = factors * (values / factors).astype(TYPES["e4m3"]).astype(np.float32)
    ratios = np.linalg.norm(restored(fmt, values) - values, axis=1) / np.linalg.norm(plain - values, axis=1)
    assert ratios.max() < 1.0001
    assert ratios.mean() < 0.98


@pytest.mark.parametrize("name", ["MXFP8", "MXFP6_E2M3", "MXFP6_E3M2"])
def test_microscaling_gets_the_best_of_all_exponents(name):
    fmt = qgen.load_format(ROOT / "examples" / f"{name}.quant")
    levels, groups = fmt.codebook.levels[np.isfinite(fmt.codebook.levels)], WEIGHTS.reshape(-1, 32, 1)
    tried = [np.square(groups - 2.0**exponent * levels).min(axis=2).sum(axis=1) for exponent in range(-16, 0)]
    found = np.square(restored(fmt, WEIGHTS) - WEIGHTS).reshape(-1, 32).sum(axis=1)
    np.testing.assert_allclose(found, np.min(tried, axis=0), rtol=1e-4)


def test_a_free_scale_tries_the_largest_weight_on_lower_levels():
    fmt, groups = spec("field d f32; field c e4m3 per 1; scale d; level c"), WEIGHTS.reshape(-1, 32)
    scales = np.abs(groups).max(axis=1, keepdims=True) / np.arange(256, 449, 32, dtype=np.float32)[:, None, None]
    tried = np.square(scales * (groups / scales).astype(TYPES["e4m3"]).astype(np.float32) - groups).sum(axis=2)
    assert np.square(restored(fmt, WEIGHTS) - WEIGHTS).sum() < tried.min(axis=0).sum()


def test_a_wide_float_does_not_make_its_scale_vanish():
    fmt, values = spec("field d f16; field c e5m2 per 1; scale d; level c"), WEIGHTS / 100
    assert np.std(restored(fmt, values) - values) < 0.055 * np.std(values)


@pytest.mark.parametrize(
    ("entries", "width", "loss"), [(50, 1, 1), (200, 2, 1), (200, 4, 1), (200, 8, 1), (2000, 4, 1.03)]
)
def test_the_nearest_entry_is_found_among_levels_that_are_close(entries, width, loss):
    """Most levels lie within a few units of zero, where rounding them to integers would mix them up."""
    points = np.random.default_rng(2).standard_t(1.5, (entries, width)).clip(-120, 120).astype(np.float32)
    lines = f"field d f16\nfield c u{entries.bit_length()} per {width}\nscale d\nlevel t[c % {entries}]"
    fmt = qgen.parse_format(f'format S\nblock 32\ntable t = "t"\n{lines}', {"t": points})
    values, importance = 50 * WEIGHTS[:2], np.exp(20 * WEIGHTS[2:4])
    groups = Groups(Rounder(np, fmt, 256), values, importance, 32, has_offset=False)
    squares = importance.reshape(-1, 1, width) * np.square(values.reshape(-1, 1, width) - points)
    found = (groups.errors(1 / groups.units, groups.zeros) * groups.units**2).sum()
    assert 0.9999 < found / squares.sum(axis=2).min(axis=1).sum() < 1.0001 * loss


NOT_FINITE = {
    "codes": "field d f32; field c e5m2 per 1; scale d; level c",
    "codes under signs": "field d f32; field c e5m2 per 1; field s u7 per 8; scale d; level c; signs parity s",
    "part of an entry": "table t[n < 256, j < 2] = n >> 4*j & 15; field d f16; field c u8 per 2;"
    "scale d; level 1 / (t[c] - 8)",
    "a variant": "field d f16; field k u2; field c i4 per 1; scale d; level c + 1 / k",
    "other codes in each variant": "field d f16; field k u1 per 8; field c i4 per 1; scale d; level 1 / (c - k)",
    "a variant that multiplies": "field k e5m2; field c i4 per 1; scale 1; level c * k",
    "a field at zero": "field d f16 per 16; field k u1; field c i4 per 1; scale d; level c + k / c",
    "a scale": "field d e5m2; field c i4 per 1; scale d; level c",
    "a divisor": "field d e5m2; field c i4 per 1; scale 1 / d; level c",
    "an offset": "field d bf16; field m e4m3; field c u4 per 1; scale d; level c; offset m",
    "in Gray-coded words": "field d f16; field c i4 per 1; scale d; level 1 / c; layout 18 bytes; d at 0;"
    "c[i] at 2 + 2*(i//4) gray 4*(i%4)",
}


@pytest.mark.parametrize("lines", NOT_FINITE.values(), ids=NOT_FINITE)
def test_what_is_not_finite_is_never_chosen(lines):
    fmt, values = spec(lines), WEIGHTS * np.float32([0, 1e-30, 1, 1, 1, 1, 1, 30])[:, None]
    for options in ({}, {"moments": MOMENTS}):
        packed = fmt.quantize(values, **options)
        assert all(np.isfinite(numbers).all() for numbers in fmt.unpack_values(packed).values())
        assert np.isfinite(result := fmt.dequantize(packed)).all()
        assert np.std(result[2:] - values[2:]) < 0.5 * np.std(values[2:])


def test_refusals():
    with pytest.raises(qgen.Error, match="each of its codes has an infinity or a NaN"):
        spec("table t[n < 4, j < 2] = n * j; field d f16; field c u2 per 2; scale d; level 1 / t[c]").quantize(WEIGHTS)
    with pytest.raises(qgen.Error, match=r"a weight of 3e\+38 is too large"):
        spec("rotate hadamard 32; field c bf16 per 1; scale 1; level c").quantize(np.full(32, 3e38))
    with pytest.raises(qgen.Error, match="too large"):
        spec("field d f16; field c e4m3 per 1; scale d; level c").quantize(1e12 * WEIGHTS)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", TYPES)
def test_cupy_arrays_are_rounded_alike(kind):
    cupy, fmt = pytest.importorskip("cupy"), spec(f"field c {kind} per 1; scale 1; level c")
    assert_same_bits(fmt.quantize(cupy.asarray(WEIGHTS)).get(), fmt.quantize(WEIGHTS))
