"""Quantizing with the moments of a layer's inputs."""

import numpy as np
import pytest
from spec_families import float_member, member
from support import UNLIKE, assert_same_bits, every_format, format_from

import qgen

COLUMNS = 256
RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(0, 0.02, (6, COLUMNS)).astype(np.float32)
MIXING = RNG.normal(size=(COLUMNS, COLUMNS)) / np.arange(1, COLUMNS + 1)[:, None] ** 0.8
INPUTS = RNG.normal(size=(2000, COLUMNS)) @ MIXING * RNG.lognormal(0, 0.5, COLUMNS)
ROTATED = qgen.parse_format("format R\nblock 128\nrotate hadamard 64\nfield d f16\nfield c i4 per 1\nscale d\nlevel c")
each_kind = pytest.mark.parametrize("fmt", [*map(qgen.load_format, UNLIKE), ROTATED], ids=lambda fmt: fmt.name)
HARD_INPUTS = {
    "one token": INPUTS[:1],
    "few tokens": INPUTS[:20],
    "equal columns": INPUTS[:, :1].repeat(COLUMNS, axis=1),
    "dead columns": INPUTS * (np.arange(COLUMNS) % 3 == 0) * (np.arange(COLUMNS) >= 64),
    "one live column": INPUTS * (np.arange(COLUMNS) == 9),
    "outliers": INPUTS * np.where(np.arange(COLUMNS) % 97 == 5, 1e5, 1),
    "huge": INPUTS * 1e17,
    "tiny": INPUTS * 1e-17,
}


def moments_of(inputs):
    return (inputs.T @ inputs / len(inputs)).astype(np.float32)


def losses(fmt, packed, inputs, weights=WEIGHTS):
    return (((fmt.dequantize(packed) - weights).astype(np.float64) @ inputs.T) ** 2).mean(axis=-1)


def both_losses(fmt, inputs, weights=WEIGHTS):
    """Each row's, with feedback and with importance alone."""
    h = moments_of(inputs)
    results = fmt.quantize(weights, moments=h), fmt.quantize(weights, h.diagonal())
    return [losses(fmt, packed, inputs, weights) for packed in results]


@every_format
def test_every_format_gains(fmt):
    ours, usual = both_losses(fmt, INPUTS)
    assert ours.sum() < 0.5 * usual.sum()


def test_later_stages_and_final_sweeps_each_lower_the_loss(monkeypatch):
    fmt, weights = qgen.load_format("Q4_0"), np.random.default_rng(1).normal(size=(200, COLUMNS))
    found = []
    for name, fewer in (("sweeps._FINAL_SWEEPS", 2), ("sweeps._FINAL_SWEEPS", 1), ("moments._MOST_STAGES", 1)):
        monkeypatch.setattr(f"qgen.codegen.quantizer.feedback.{name}", fewer)
        found.append(both_losses(fmt, INPUTS, weights)[0].sum())
    assert found[0] < 0.99 * found[1] < 0.98 * found[2]


@pytest.mark.parametrize("spec", [*map(member, range(24)), *map(float_member, range(16))], ids=str)
def test_so_does_a_users(spec, tmp_path):
    ours, usual = both_losses(format_from(spec.text, tmp_path), INPUTS)
    assert (ours <= 1.001 * usual).all()
    assert ours.sum() < 0.7 * usual.sum()


@each_kind
@pytest.mark.parametrize("case", HARD_INPUTS)
def test_hard_moments_are_no_worse_than_their_diagonal(fmt, case):
    inputs, weights = HARD_INPUTS[case], WEIGHTS * np.float32([[1], [0], [1e-30], [100], [1], [1]])
    ours, usual = both_losses(fmt, inputs, weights)
    rounding = 1e-6 * ((fmt.dequantize(fmt.quantize(weights)) - weights) ** 2 @ (inputs**2).mean(axis=0))
    assert (ours <= 1.001 * usual + rounding).all()


def test_each_matrix_has_its_own_moments_and_the_bytes_repeat():
    fmt, h = qgen.load_format("Q4_K"), moments_of(INPUTS)
    moments = np.stack([h, h[::-1, ::-1], 0 * h])
    packed = fmt.quantize(np.stack([WEIGHTS] * 3), moments=moments)
    assert_same_bits(packed[:2], np.stack([fmt.quantize(WEIGHTS, moments=own) for own in moments[:2]]))
    assert_same_bits(packed[2], fmt.quantize(WEIGHTS))
    assert_same_bits(fmt.quantize(WEIGHTS.reshape(2, 3, -1), moments=h).reshape(packed[0].shape), packed[0])
    assert fmt.quantize(WEIGHTS[0], moments=h).shape == packed[0, 0].shape
    assert fmt.quantize(WEIGHTS[:0], moments=h).shape == packed[0, :0].shape


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"moments": np.ones(COLUMNS)}, r"need the shape \[256, 256\], not \[256\]"),
        ({"moments": np.full((COLUMNS, COLUMNS), np.nan)}, "must be finite"),
        ({"moments": -np.eye(COLUMNS)}, "must not be negative"),
        ({"moments": 2 - np.eye(COLUMNS)}, "not positive semidefinite"),
        ({"moments": "h"}, "must be real numbers"),
        ({"moments": np.eye(COLUMNS), "importance": np.ones(COLUMNS)}, "not both"),
    ],
)
def test_bad_moments(options, cause):
    for fmt in (qgen.load_format("Q4_0"), ROTATED):
        with pytest.raises(qgen.Error, match=cause):
            fmt.quantize(WEIGHTS, **options)


def test_a_rotation_does_not_let_outliers_drown_the_other_inputs():
    """Every rotated column has a share of the outliers, so damping after the rotation would."""
    inputs = INPUTS * np.where(np.arange(COLUMNS) % 64 == 5, 30, 1)
    plain = qgen.parse_format(ROTATED.source.text.replace("rotate hadamard 64", ""))
    weights, turned = np.random.default_rng(2).normal(size=(40, COLUMNS)), ROTATED.rotate(inputs)
    ours = losses(ROTATED, ROTATED.quantize(weights, moments=moments_of(inputs)), inputs, weights)
    assert ours.sum() < 0.7 * both_losses(plain, turned, ROTATED.rotate(weights))[0].sum()


@pytest.mark.parametrize("rows", [1, 2, 24], ids=["for all rows", "for each matrix", "for each row"])
def test_a_rotation_moves_errors_to_the_columns_that_matter_least(rows):
    rng = np.random.default_rng(3)
    weights = rng.normal(size=(24, COLUMNS))
    importance = (rng.lognormal(0, 1.5, COLUMNS) * rng.lognormal(0, 0.5, (rows, COLUMNS))).repeat(24 // rows, axis=0)
    run_means = importance.reshape(24, -1, 64).mean(axis=2).repeat(64, axis=1)
    ours, usual = (
        (importance * (ROTATED.dequantize(ROTATED.quantize(weights, given)) - weights) ** 2).sum(axis=1)
        for given in (importance, run_means)
    )
    assert (ours <= 1.001 * usual).all()
    assert ours.sum() < 0.6 * usual.sum()


@pytest.mark.parametrize("kind", ["e4m3", "f16", "bf16"])
def test_a_format_without_a_scale_gains_over_its_whole_range(kind):
    fmt = qgen.parse_format(f"format F\nblock 32\nfield c {kind} per 1\nscale 1\nlevel c")
    for size in (1, 4e3 if kind == "e4m3" else 5e5):
        ours, usual = both_losses(fmt, INPUTS, size * WEIGHTS)
        assert ours.sum() < 0.5 * usual.sum()


@pytest.mark.gpu
@each_kind
def test_cupy_arrays(fmt):
    cupy, h = pytest.importorskip("cupy"), moments_of(INPUTS)
    packed, again = (fmt.quantize(cupy.asarray(WEIGHTS), moments=given).get() for given in (h, cupy.asarray(h)))
    assert_same_bits(packed, again)
    assert losses(fmt, packed, INPUTS).sum() < 0.5 * both_losses(fmt, INPUTS)[1].sum()
    with pytest.raises(qgen.Error, match="not positive semidefinite"):
        fmt.quantize(cupy.asarray(WEIGHTS), moments=2 - np.eye(COLUMNS))
