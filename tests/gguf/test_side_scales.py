"""`X.scale` beside `X.weight`, as llama.cpp's converter writes it. The `gguf` package decodes the expected values."""

import gguf
import numpy as np
import pytest
from models import write_model
from support import assert_close, assert_same_bits, every_format

import qgen
from qgen.cli import main
from qgen.codegen import cases
from qgen.codegen.scaled import with_row_factor
from qgen.codegen.targets.cuda.target import CUDA

FACTORS = np.array([3e-4, -2, 70], np.float32)


def write(path, kind):
    """Gives the model, and the values that its matrix and its experts stand for."""
    type_id = gguf.GGMLQuantizationType[kind]
    if kind == "F16":
        stored = cases.gaussian_tokens(96, 256).astype(np.float16)
    else:
        stored = cases.ordinary_weights(qgen.load_format(kind), 96, 256)
    tensors = {
        "a.scale": FACTORS[:1],
        "a.weight": (stored, type_id),
        "a.input_scale": FACTORS[2:],
        "exps.weight": (stored.reshape(3, 32, -1), type_id),
        "exps.scale": FACTORS,
    }
    values = gguf.dequantize(stored, type_id).astype(np.float64)
    expected = {"a.weight": FACTORS[0] * values, "exps.weight": FACTORS[:, None, None] * values.reshape(3, 32, -1)}
    return qgen.read_gguf(write_model(path, tensors)), expected


def assert_each_matrix_close(values, expected, bar):
    for matrix, exact in zip(values.reshape(3, 32, -1), expected.reshape(3, 32, -1), strict=True):
        assert_close(matrix, exact, bar)


@pytest.mark.parametrize("kind", ["NVFP4", "Q4_K", "F16"])
def test_values_and_rows(tmp_path, kind):
    model, expected = write(tmp_path / "m.gguf", kind)
    assert [tensor.sides for tensor in model.values()] == [(), ("a.scale", "a.input_scale"), (), ("exps.scale",), ()]
    for name, exact in expected.items():
        assert_each_matrix_close(values := model[name].dequantize(), exact, 1e-12)
        for which in (slice(30, 70, 3), np.array([95, 0, 40])):
            assert_same_bits(model[name].rows(which), values.reshape(96, -1)[which])


@pytest.mark.parametrize("kind", ["NVFP4", "Q4_K"])
def test_products(tmp_path, kind, device):
    model, expected = write(tmp_path / "m.gguf", kind)
    matrix, experts = (qgen.Weights(model[name].format, model[name].packed, device) for name in expected)
    x = cases.gaussian_tokens(20, 256).astype(np.float32)
    for tokens in (x[:8], x):
        assert_close(qgen.matmul(tokens, matrix), tokens @ expected["a.weight"].T)
    y = qgen.matmul_experts(x[:1, None], experts, np.array([[0, 1, 2]]))
    assert_each_matrix_close(y, expected["exps.weight"] @ x[0], 1e-4)


@every_format
def test_any_format_takes_a_factor(fmt):
    scaled, packed = with_row_factor(fmt), cases.ordinary_weights(fmt, 3, 256)
    values = scaled.dequantize(np.hstack([FACTORS[:, None].view(np.uint8), packed]))
    assert_close(values / FACTORS[:, None], fmt.dequantize(packed), 1e-12)
    assert fmt.offset or CUDA.lower(scaled).tile.size == CUDA.lower(fmt).tile.size


@pytest.mark.parametrize(("target", "bar"), [("keep", 1e-12), ("F32", 1e-12), ("Q8_0", 1e-4)])
def test_a_converted_model_has_the_scale_once(tmp_path, target, bar):
    _, expected = write(tmp_path / "m.gguf", "NVFP4")
    assert main(["quantize", str(tmp_path / "m.gguf"), str(tmp_path / "out.gguf"), "--format", target, "--force"]) == 0
    theirs = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(tmp_path / "out.gguf").tensors}
    assert_each_matrix_close(theirs["exps.scale"][:, None, None] * theirs["exps.weight"], expected["exps.weight"], bar)
    for name, exact in expected.items():
        assert_each_matrix_close(qgen.read_gguf(tmp_path / "out.gguf")[name].dequantize(), exact, bar)


def test_a_scale_of_a_routers_input_is_no_side_scale(tmp_path):
    tensors = {"router.weight": np.ones((4, 8), np.float32), "router.scale": np.full(8, 2, np.float32)}
    router = qgen.read_gguf(write_model(tmp_path / "m.gguf", tensors))["router.weight"]
    assert (router.sides, router.dequantize().max()) == ((), 1)
