"""Quantizing with the moments of a layer's inputs."""

import numpy as np
import pytest
from spec_families import member
from support import assert_same_bits, every_format, format_from, unlike_formats

import qgen

COLUMNS = 256
RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(0, 0.02, (6, COLUMNS)).astype(np.float32)
MIXING = RNG.normal(size=(COLUMNS, COLUMNS)) / np.arange(1, COLUMNS + 1)[:, None] ** 0.8
INPUTS = RNG.normal(size=(2000, COLUMNS)) @ MIXING * RNG.lognormal(0, 0.5, COLUMNS)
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


@pytest.mark.parametrize("seed", range(24))
def test_so_does_a_users(seed, tmp_path):
    ours, usual = both_losses(format_from(member(seed).text, tmp_path), INPUTS)
    assert (ours <= 1.001 * usual).all()
    assert ours.sum() < 0.7 * usual.sum()


@unlike_formats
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
    with pytest.raises(qgen.Error, match=cause):
        qgen.load_format("Q4_0").quantize(WEIGHTS, **options)


@pytest.mark.gpu
@unlike_formats
def test_cupy_arrays(fmt):
    cupy, h = pytest.importorskip("cupy"), moments_of(INPUTS)
    packed, again = (fmt.quantize(cupy.asarray(WEIGHTS), moments=given).get() for given in (h, cupy.asarray(h)))
    assert_same_bits(packed, again)
    assert losses(fmt, packed, INPUTS).sum() < 0.5 * both_losses(fmt, INPUTS)[1].sum()
    with pytest.raises(qgen.Error, match="not positive semidefinite"):
        fmt.quantize(cupy.asarray(WEIGHTS), moments=2 - np.eye(COLUMNS))
