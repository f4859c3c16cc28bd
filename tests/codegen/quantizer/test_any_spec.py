"""Specs that are not built in. QGEN_SPEC_FAMILIES=500 runs more of the seeded ones."""

import os
import re

import numpy as np
import pytest
from spec_families import KINDS, Member, float_member, member, sample
from support import assert_same_bits, format_from

import qgen
from qgen.cli import main
from qgen.codegen.quantizer import chunks

COUNT = int(os.environ.get("QGEN_SPEC_FAMILIES", 66))
VALUES = np.concatenate([sample(kind, rows=4) for kind in KINDS])
IMPORTANCE = np.random.default_rng(0).lognormal(0, 1, VALUES.shape[1])
ROUNDING = 1.0001  # the search compares errors in float32


def errors(fmt, packed=None, importance=None):
    """The relative error for each kind of weights."""
    packed = fmt.quantize(VALUES, importance) if packed is None else packed
    factors = 1 if importance is None else importance
    squares = [factors * array.astype(np.float64) ** 2 for array in (fmt.dequantize(packed) - VALUES, VALUES)]
    return np.sqrt(np.divide(*(array.reshape(len(KINDS), -1).sum(axis=1) for array in squares)))


def short(text, folder):
    """A format from its block, its fields and its other lines, as in `32; d f16; code u4 per 1 | scale d; ...`."""
    fields, lines = text.split("|", 1)
    return format_from(f"format S; block {fields.replace(';', '; field')}; {lines}".replace(";", "\n"), folder)


def assert_beats_plain_rounding_and_smaller_specs(spec, folder, importance=None):
    fmt = format_from(spec.text, folder)
    found = errors(fmt, importance=importance)
    np.testing.assert_array_less(found, ROUNDING * errors(fmt, fmt.pack(spec.plainly_rounded(VALUES)), importance))
    for smaller in spec.without_a_field():
        np.testing.assert_array_less(found, ROUNDING * errors(format_from(smaller.text, folder), importance=importance))


@pytest.mark.parametrize("spec", [*map(member, range(COUNT)), *map(float_member, range(COUNT // 2))], ids=str)
def test_a_family_beats_plain_rounding_and_smaller_specs(spec, tmp_path):
    assert_beats_plain_rounding_and_smaller_specs(spec, tmp_path)


ORDINARY = [
    Member("coarse float", "zero point", "u4", (32, 256), (32, 256)),
    Member("steps", "signed steps", "i8", (32, 256), (32, 256)),
    Member("ends", None, "u4", (32, 256), (32, 256)),
    Member("with a base", "none", "i4", (32, 256), (32, 256)),
    Member("float", "zero point in the level", "u4", (128, 256), (128, 256)),
    Member("float", "zero point", "u4", ("row", "row"), ("row", "row")),
    Member("signed with a base", "a centre", "i3", (128, 256), (256, "row")),  # a scale and an offset can cancel
    Member("stepped ends", None, "u7", ("row", "row"), ("row", "row")),
    Member("inverse", "steps of the scale's float", "u2", (16, 256), (16, 256)),  # a trial's scale can be infinite
]


@pytest.mark.parametrize("importance", [None, IMPORTANCE], ids=["unweighted", "with importance"])
@pytest.mark.parametrize("spec", ORDINARY, ids=str)
def test_an_ordinary_spec_beats_plain_rounding_and_smaller_specs(spec, importance, tmp_path):
    assert_beats_plain_rounding_and_smaller_specs(spec, tmp_path, importance)


MIN_AND_STEP = "32; d f16; m f16; code u4 per 1 | scale d; level code; offset m"
ZERO_POINT = "128; d f16; z u4; code u4 per 1 | scale d; level code; offset -d*z"
SIGNED = "32; d f16; code i4 per 1 | scale d; level code"
STEPS = "256; d f16; s u4 per 32; code i4 per 1 | scale d*s; level code"
TWO_TABLES = "table t = [-3, -1, 1, 3, -90, -20, 20, 90]; level t[code + 4*k]"

# Two ways to write nearly the same format.
SPELLINGS = {
    "ends": ("32; lo f16; hi f16; code u4 per 1 | scale (hi-lo)/15; level code; offset lo", MIN_AND_STEP),
    "a middle": ("32; a f16; b f16; code u4 per 1 | scale (a-b)/30; level 2*code-15; offset (a+b)/2", MIN_AND_STEP),
    "a float zero point": ("32; d f16; z f16; code u4 per 1 | scale d; level code; offset -d*z", MIN_AND_STEP),
    "signs": ("32; d f16; m f16; g u1 per 1; c u3 per 1 | scale d; level 2*c+1; signs bits g; offset m", MIN_AND_STEP),
    "quantized scales and zero points": (
        "256; a f16; b f16; c f16; e f16; s u8 per 32; z u8 per 32; code u4 per 1"
        "| scale a*(s-b); level code; offset -a*(s-b)*c*(z-e)",
        MIN_AND_STEP,
    ),
    "a zero point in the level": ("128; d f16; z u4; code u4 per 1 | scale d; level code - z", ZERO_POINT),
    "a reversed level": ("128; d f16; z u4; code u4 per 1 | scale -d; level z - code", ZERO_POINT),
    "a fixed zero point": ("32; d f16; code u4 per 1 | scale d; level code; offset -8*d", SIGNED),
    "a square": ("32; d f16; g u1; code i4 per 1 | scale d*d*(1 - 2*g); level code", SIGNED),
    "a grid of pairs": (
        "32; d f16; code u8 per 2 | table t[n < 256, j < 2] = n // 16**j % 16 - 8; scale d; level t[code]",
        SIGNED,
    ),
    "a divisor that can be 0": (
        "256; d f16; s u6 per 32; code i4 per 1 | scale d / s; level code",
        "256; d f16; s u5 per 32; code i4 per 1 | scale d / (s + 1); level code",
    ),
    "an offset that can be 0 / 0": (
        "32; d f16; m f16; z u2; code i4 per 1 | scale d; level code; offset m / z",
        MIN_AND_STEP,
    ),
    "float levels": ("32; d f16; code u4 per 1 | scale d; level (code - 8) / 64", SIGNED),
    "a float in the level": ("32; d f16; m f16; code u4 per 1 | scale d; level code - m", MIN_AND_STEP),
    "a divisor in the level": ("32; d f16; code i4 per 1 | scale 1; level code / d", SIGNED),
    "a grid of floats": (
        "32; d f16; code u8 per 2 | table t[n < 256, j < 2] = ((n >> 4*j & 15) - 8) / 3; scale d; level t[code]",
        SIGNED,
    ),
    "fields that are joined": (
        "256; d f16; a u1 per 32; b u3 per 32; code i4 per 1 | scale d*(a << 3 | b); level code",
        STEPS,
    ),
    "steps in the level": ("256; d f16; s u4 per 32; code i4 per 1 | scale d; level code*s", STEPS),
    "steps from a table": (
        "256; d f16; a u1; b u3 per 32; code i4 per 1 | table t[n < 16, j < 1] = n; scale d*t[2*b + a]; level code",
        "256; d f16; s u3 per 32; code i4 per 1 | scale d*(2*s + 1); level code",
    ),
    "a field of the level and the scale": (
        f"256; d f16; s u6 per 32; k u1 per 32; code u2 per 1 | scale d*s*(30 - 29*k); {TWO_TABLES}",
        f"32; d f16; k u1; code u2 per 1 | scale d; {TWO_TABLES}",
    ),
}


@pytest.mark.parametrize(("text", "usual"), SPELLINGS.values(), ids=SPELLINGS)
def test_the_spelling_of_a_format_hardly_matters(text, usual, tmp_path):
    np.testing.assert_array_less(errors(short(text, tmp_path)), 1.02 * errors(short(usual, tmp_path)))


def test_levels_with_signs_of_their_own_do_not_upset_a_parity(tmp_path):
    texts = (f"32; d f16; g u7 per 8; code {kind} per 1 | scale d; level code; signs parity g" for kind in ("i5", "u4"))
    signed, unsigned = (errors(short(text, tmp_path))[0] for text in texts)
    assert signed < unsigned


@pytest.mark.parametrize("bits", [4, 7])
@pytest.mark.parametrize(
    ("per", "scale", "level"), [(32, "", "+ k"), (8, "", "- k"), ("row", "", "+ k"), (32, "* (1 - 2*k)", "")]
)
def test_a_field_that_adds_little_does_no_harm(bits, per, scale, level, tmp_path):
    fields = f"256; d f16; s u4 per 32; code i{bits} per 1"
    found = errors(short(f"{fields}; k u1 per {per} | scale d*s {scale}; level code {level}", tmp_path))
    np.testing.assert_array_less(found, ROUNDING * errors(short(f"{fields} | scale d*s; level code", tmp_path)))


@pytest.mark.parametrize("spec", ORDINARY[:5], ids=str)
def test_edge_cases_and_chunks(spec, tmp_path, monkeypatch):
    fmt, values = format_from(spec.text, tmp_path), VALUES[::3].copy()
    values[:3], values[3] = 0, 1e-30 * values[3]
    values[1, 5], values[2] = 3.3, 0.37
    packed = fmt.quantize(values)
    np.testing.assert_allclose(fmt.dequantize(packed)[:4], values[:4], rtol=0.01, atol=1e-20)
    monkeypatch.setattr(chunks, "_chunk_weights", lambda *_: 4 * values.shape[1])
    assert_same_bits(fmt.quantize(values), packed)
    with pytest.raises(qgen.Error, match="too large"):
        fmt.quantize(1e14 * VALUES[:1])


def test_a_long_sum_is_searched_without_trying_every_combination(tmp_path):
    names = [f"d{index}" for index in range(16)]
    fields = "".join(f"{name} f16; " for name in names)
    fmt = short(f"256; {fields} code i4 per 1 | scale {'+'.join(names)}; level code", tmp_path)
    single = short("256; d f16; code i4 per 1 | scale d; level code", tmp_path)
    np.testing.assert_array_less(errors(fmt), 1.001 * errors(single))


def test_an_offset_out_of_reach_is_no_reason_to_refuse(tmp_path):
    fmt = short("32; d f32; m f16; code i8 per 1 | scale d; level code; offset m", tmp_path)
    values = 1e9 * VALUES[:4]
    assert np.std(fmt.dequantize(fmt.quantize(values)) - values) < 0.006 * np.std(values)


@pytest.mark.parametrize("scale", ["d / 0.0", "1 / (0*d)"])
def test_a_scale_that_is_never_finite_is_refused(scale, tmp_path):
    with pytest.raises(qgen.Error, match="nothing can be quantized to S"):
        short(f"32; d f16; code i4 per 1 | scale {scale}; level code", tmp_path).quantize(VALUES)


def test_check_shows_what_coarse_scales_cost(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("qgen.cli.check.CHECKS", {})
    short("32; e u8; code i4 per 1 | scale pow2(e - 127); level code", tmp_path)
    assert not main(["check", str(tmp_path / "my.quant"), "Q4_0", "--device", "emulator"])
    rows = re.findall(r"(\w+) +(0\.\d+) +(0\.\d+) +(\d\.\d+)", capsys.readouterr().out)
    figures = {name: [*map(float, numbers)] for name, *numbers in rows}
    assert figures["Q4_0"] == pytest.approx([0.081, 0.081, 1], rel=0.02)
    assert figures["S"] == pytest.approx([0.11, 0.085, 1.29], rel=0.04)


@pytest.mark.gpu
@pytest.mark.parametrize("spec", [*ORDINARY, *map(member, range(33)), *map(float_member, range(16))], ids=str)
def test_cupy_arrays_are_quantized_as_well(spec, tmp_path):
    cupy, fmt = pytest.importorskip("cupy"), format_from(spec.text, tmp_path)
    packed = fmt.quantize(cupy.asarray(VALUES))
    assert isinstance(packed, cupy.ndarray)
    np.testing.assert_allclose(errors(fmt, packed.get()), errors(fmt), rtol=0.03)
