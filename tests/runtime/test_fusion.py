import math

import ml_dtypes
import numpy as np
import pytest
from support import MY3, assert_close, assert_same_bits, format_from, gains_for, matrix, normed

import qgen
from qgen.codegen.cases import expert_ids, gaussian_tokens
from qgen.runtime import operations

pytestmark = pytest.mark.every_back_end

ACTIVATIONS = {
    "silu": lambda v: v / (1 + np.exp(-v)),
    "gelu": lambda v: v * (1 + np.vectorize(math.erf)(v / 2**0.5)) / 2,
    "gelu_tanh": lambda v: v * (1 + np.tanh((2 / np.pi) ** 0.5 * (v + 0.044715 * v**3))) / 2,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("tokens", [1, 3, 16, 40])
def test_bias(tokens, dtype, any_device):
    weights, values = matrix("Q4_0", 133, 1056, any_device)
    x, bias = gaussian_tokens(tokens, 1056).astype(dtype), 5 * gaussian_tokens(1, 133, seed=9)[0].astype(dtype)
    assert_close(qgen.matmul(x, weights, bias=bias.astype(dtype)), x.astype(float) @ values.T + bias.astype(float))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_is_accurate_over_its_range(activation, device):
    weights, _ = matrix("Q4_0", 201, 32, device)
    logits, ones = np.sinh(np.linspace(-6, 6, 201, dtype=np.float32)), np.ones(201, np.float32)
    y = qgen.matmul(np.zeros(32, np.float32), weights, bias=ones, gate=weights, gate_bias=logits, activation=activation)
    np.testing.assert_allclose(y, ACTIVATIONS[activation](logits.astype(float)), rtol=1e-5, atol=1e-6)


def test_clamped_swiglu_clamps_both_sides_and_keeps_nans(device):
    up, gate = np.float32(np.meshgrid(*[[np.nan, *np.linspace(-12, 12, 15)]] * 2)).reshape(2, -1)
    weights, _ = matrix("Q4_0", len(up), 32, device)
    options = {"bias": up, "gate": weights, "gate_bias": gate, "activation": "clamped_swiglu"}
    capped = np.minimum(gate, 7).astype(float)
    exact = (up.clip(-7, 7) + 1) * capped / (1 + np.exp(-1.702 * capped))
    np.testing.assert_allclose(qgen.matmul(np.zeros(32, np.float32), weights, **options), exact, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("columns", [256, 2304])
@pytest.mark.parametrize("tokens", [1, 2, 4, 13, 40])
def test_gate_and_up(tokens, columns, any_device):
    (up, up_values), (gate, gate_values) = (matrix("IQ4_KS", 150, columns, any_device, seed=seed) for seed in (0, 1))
    x = gaussian_tokens(tokens, columns) / np.float32(np.linalg.norm(gate_values[0]))
    assert_close(qgen.matmul(x, up, gate=gate), (x @ up_values.T) * ACTIVATIONS["silu"](x @ gate_values.T), 3e-4)


@pytest.mark.parametrize("tokens", [1, 7, 60])
def test_gate_up_and_biases_with_experts(tokens, any_device):
    (up, _), (gate, _) = (matrix("Q4_0", 70, 288, any_device, experts=4, seed=seed) for seed in (0, 1))
    x, ids = gaussian_tokens(tokens, 288)[:, None], expert_ids(tokens, 2, 4)
    bias, gate_bias = gaussian_tokens(8, 70, seed=9).reshape(2, 4, 70)
    logits = qgen.matmul_experts(x, gate, ids) + gate_bias[ids].astype(float)
    y = qgen.matmul_experts(x, up, ids, bias=bias, gate=gate, gate_bias=gate_bias, activation="gelu")
    assert_close(y, (qgen.matmul_experts(x, up, ids) + bias[ids]) * ACTIVATIONS["gelu"](logits), 1e-10)


@pytest.mark.parametrize("columns", [288, 9504])
@pytest.mark.parametrize("tokens", [1, 2, 5, 27])
def test_a_norm_first(tokens, columns, any_device):
    weights, values = matrix("Q4_1", 37, columns, any_device)
    x = gaussian_tokens(tokens, columns) * np.float32(10) ** np.linspace(-3, 4, tokens, dtype=np.float32)[:, None]
    gains = gains_for(columns).astype(ml_dtypes.bfloat16)
    y, exact = qgen.matmul(x, weights, norm=gains, eps=1e-6), normed(x, gains, 1e-6) @ values.T
    for token in range(tokens):
        assert_close(y[token], exact[token], 5e-4)


def test_a_normed_token_has_the_same_bits_in_any_small_batch(any_device):
    weights = [matrix(name, 40, 5120, any_device)[0] for name in ("Q4_K", "Q6_K")]
    x, gains = gaussian_tokens(any_device.small_batch, 5120), gains_for(5120)
    together = qgen.matmul(x, weights, norm=gains)
    for tokens in (1, 2, 3, 8):
        assert_same_bits(qgen.matmul(x[-tokens:], weights, norm=gains), together[-tokens:])


@pytest.mark.parametrize(("rows", "dtype"), [(132, np.float32), (133, np.float32), (132, ml_dtypes.bfloat16)])
@pytest.mark.parametrize("tokens", [1, 3, 16, 150])
def test_a_residual_is_added_last_and_out_takes_the_result(tokens, rows, dtype, any_device):
    weights, _ = matrix("Q4_0", rows, 2304 if tokens < 100 else 64, any_device)
    x, h = gaussian_tokens(tokens, weights.columns).astype(np.float16), gaussian_tokens(tokens, rows, 8).astype(dtype)
    for options in ({}, {"gate": weights, "bias": gaussian_tokens(1, rows)[0]}):
        expected, out = (qgen.matmul(x.astype(np.float32), weights, **options) + h).astype(dtype), h.copy()
        assert qgen.matmul(x, weights, residual=out, out=out, **options) is out
        assert_same_bits(out, expected)


@pytest.mark.parametrize("names", [("Q4_K", "Q4_K", "Q6_K"), ("Q2_K", "IQ2_XS", "Q4_K", "IQ4_KS")], ids="+".join)
@pytest.mark.parametrize("tokens", [1, 7, 27])
def test_several_matrices_in_one_launch(tokens, names, any_device):
    sizes = zip(names, (132, 16, 37, 50), strict=False)
    weights, values = zip(*(matrix(name, rows, 2304, any_device, seed=rows) for name, rows in sizes), strict=True)
    x, gains, ends = gaussian_tokens(tokens, 2304), gains_for(2304), np.cumsum([len(part) for part in values])
    bias, h = gaussian_tokens(1, ends[-1], 5)[0], gaussian_tokens(tokens, ends[-1], 6)
    y = qgen.matmul(x, list(weights), norm=gains, bias=bias, residual=h) - bias - h
    for part, own in zip(np.split(y, ends[:-1], axis=1), values, strict=True):
        assert_close(part, normed(x, gains) @ own.T, 5e-4)


def test_two_formats_of_one_name_in_one_launch(tmp_path, device):
    formats = [format_from(text, tmp_path) for text in (MY3, MY3.replace("-63", "-99"))]
    weights, values = zip(*(matrix(fmt, 48, 256, device) for fmt in formats), strict=True)
    x = gaussian_tokens(8, 256)
    assert_close(qgen.matmul(x, weights), x @ np.concatenate(values).T)


@pytest.mark.parametrize("tokens", [1, 27])
def test_a_gate_of_another_format(tokens, any_device):
    (up, up_values), (gate, gate_values) = (matrix(name, 70, 256, any_device) for name in ("Q4_0", "Q8_0"))
    x, bias = gaussian_tokens(tokens, 256) / np.float32(np.linalg.norm(gate_values[0])), gaussian_tokens(1, 70)[0]
    exact = (x @ up_values.T) * ACTIVATIONS["silu"](x @ gate_values.T + bias)
    assert_close(qgen.matmul(x, up, gate=gate, gate_bias=bias), exact, 3e-4)


@pytest.mark.parametrize(("tokens", "top_k"), [(1, 2), (1, 8), (3, 3), (1, 20), (14, 4), (90, 3)])
@pytest.mark.parametrize("operands", ["", "bias", "bias norm"], ids=["bare", "biased", "normed too"])
def test_the_weighted_sum_of_experts(tokens, top_k, operands, any_device, monkeypatch):
    weights, _ = matrix("IQ4_KS", 70, 768, any_device, experts=16)
    x, ids = gaussian_tokens(tokens * top_k, 768).reshape(tokens, top_k, 768), expert_ids(tokens, top_k, 16)
    mix, h = gaussian_tokens(tokens, top_k), gaussian_tokens(tokens, 70)
    options = {name: {"bias": gaussian_tokens(16, 70), "norm": gains_for(768)}[name] for name in operands.split()}
    ids[0, 0] = -1
    exact = h + np.einsum("tk,tkr->tr", mix, qgen.matmul_experts(x, weights, ids, **options).astype(float))
    assert_close(qgen.matmul_experts(x, weights, ids, mix=mix, residual=h, **options), exact, 1e-10)
    monkeypatch.setattr(operations, "checked_ids", lambda ids, *_: ids)  # as for ids that are on the GPU
    ids[0, 0] = 16
    y = qgen.matmul_experts(x, weights, ids, mix=mix, residual=h, **options)
    assert np.isnan(y[0]).all()
    assert np.isfinite(y[1:]).all()


@pytest.mark.parametrize("dtype", [np.float32, "float16", np.dtype(ml_dtypes.bfloat16)])
def test_embedding(dtype, any_device):
    weights, values = matrix("IQ4_KS", 45, 512, any_device)
    for ids in (np.array([[44, 0, 44], [7, 8, 16]], np.uint8), np.array(3), np.zeros(0, int)):
        assert_same_bits(qgen.embedding(ids, weights, dtype=dtype), values[ids].astype(np.float32).astype(dtype))


@pytest.mark.parametrize("bad", [45, -1, 1 << 32])
def test_an_id_that_names_no_row(bad, device, monkeypatch):
    weights, values = matrix("Q4_0", 45, 64, device)
    with pytest.raises(qgen.Error, match=f"the id {bad} names no row: there are 45"):
        qgen.embedding(np.array([3, bad]), weights)
    monkeypatch.setattr(operations, "checked_ids", lambda ids, *_: ids)  # as for ids that are on the GPU
    np.testing.assert_array_equal(qgen.embedding(np.array([3, bad]), weights), [values[3], np.full(64, np.nan)])


def test_bad_arguments_are_refused():
    weights, _ = matrix("Q4_0", 16, 256, "emulator")
    x, bias = np.zeros((2, 256), np.float32), np.zeros(16, np.float32)
    for options, cause in [
        ({"bias": bias[:8]}, r"bfloat16 \[16\], not float32 \[8\]"),
        ({"bias": bias.astype(np.float64)}, "not float64"),
        ({"gate_bias": bias}, "needs `gate`"),
        ({"gate": matrix("Q4_0", 32, 256, "emulator")[0]}, "the same shape"),
        ({"norm": bias}, r"norm must be .* \[256\]"),
        ({"norm": x[0], "eps": -1}, "eps must be a number from 0 on"),
        ({"residual": bias}, r"residual must be .* \[2, 16\]"),
        ({"out": x}, r"out must be .* \[2, 16\]"),
        ({"out": np.broadcast_to(bias, (2, 16))}, "out cannot be written to"),
        ({"gate": weights, "activation": "relu"}, "unknown activation 'relu'"),
    ]:
        with pytest.raises(qgen.Error, match=cause):
            qgen.matmul(x, weights, **options)
    for several, options, cause in [
        ([], {}, "1 to 8 matrices, not 0"),
        ([weights, matrix("Q4_0", 16, 32, "emulator")[0]], {}, "the same columns"),
        ([weights, weights], {"gate": weights}, "one matrix beside its gate"),
    ]:
        with pytest.raises(qgen.Error, match=cause):
            qgen.matmul(x, several, **options)
