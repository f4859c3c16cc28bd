import math

import ml_dtypes
import numpy as np
import pytest
from support import assert_close, assert_same_bits, matrix

import qgen
from qgen.codegen.cases import expert_ids, gaussian_tokens
from qgen.runtime import operations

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
        ({"bias": bias[:8]}, r"float32 \[16\], not float32 \[8\]"),
        ({"bias": bias.astype(np.float16)}, "not float16"),
        ({"gate_bias": bias}, "needs `gate`"),
        ({"gate": matrix("Q4_K", 16, 256, "emulator")[0]}, "the same format"),
        ({"gate": weights, "activation": "relu"}, "unknown activation 'relu'"),
    ]:
        with pytest.raises(qgen.Error, match=cause):
            qgen.matmul(x, weights, **options)
