"""llama.cpp's F8_E4M3, which has a block of one weight there, and no scale but a side scale."""

import re
import subprocess
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest
from models import llama_cpp_source, write_keys
from support import assert_close, assert_same_bits

import qgen
from qgen.codegen.cases import gaussian_tokens
from qgen.convert import recipe

FP8 = qgen.load_format("F8_E4M3")
ROUNDING_NMSE = 0.028**2  # of three bits of mantissa
SIZES = np.float32([1e-7, 3e4, 0])[:, None, None]
UPSTREAM = """
import sys
sys.path.insert(0, sys.argv[1])
import gguf, numpy as np
codes = np.arange(256, dtype=np.uint8)
decoded = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader("out.gguf").tensors}
np.savez("decoded.npz", codes=gguf.dequantize(codes, gguf.GGMLQuantizationType.F8_E4M3), **decoded)
writer = gguf.GGUFWriter("theirs.gguf", "llama")
for name, shape in (("even", (8, 32)), ("ragged", (32, 8))):
    writer.add_tensor(f"{name}.weight", codes.reshape(shape), raw_dtype=gguf.GGMLQuantizationType.F8_E4M3)
    writer.add_tensor(f"{name}.scale", np.float32([0.25]))
writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
"""


def small_model(keys=None, more=None):
    matrix = 1e-4 * gaussian_tokens(32, 64)
    tensors = {f"{name}.weight": matrix for name in ("token_embd", "blk.0.attn_q", "blk.1.attn_q", "output")}
    tensors["blk.0.ffn_down_exps.weight"] = SIZES * gaussian_tokens(96, 48).reshape(3, 32, 48)
    return qgen.read_gguf(write_keys("in.gguf", keys or {}, tensors | (more or {})))


def assert_keeps_its_digits(result, model):
    for name in (name for name, tensor in result.items() if tensor.type_name == FP8.name):
        pairs = zip(
            *(file[name].dequantize().reshape(-1, 32, file[name].shape[-1]) for file in (result, model)), strict=True
        )
        for values, exact in pairs:
            assert_close(values, exact.astype(np.float64), ROUNDING_NMSE)


def test_it_rounds_to_the_nearest_and_ends_at_448():
    values = np.clip(gaussian_tokens(64, 64) * np.logspace(-4, 3, 64, dtype=np.float32), -2000, 2000)
    expected = values.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(FP8.dequantize(FP8.quantize(values)), expected)


def test_a_side_scale_for_each_matrix_keeps_small_and_large_weights(run, monkeypatch):
    monkeypatch.setattr("qgen.convert.slabs.CPU_WEIGHTS", 20 * 48)  # so that slabs cross experts
    model, command = small_model(), ("quantize", "in.gguf", "out.gguf", "--format", "F8_E4M3")
    planned, printed, result = run(*command, "--dry-run"), run(*command), qgen.read_gguf("out.gguf")
    assert f"({result.paths[0].stat().st_size} bytes)" in planned
    assert "token_embd.weight Q8_0" in printed and re.search(r"attn_q.weight F8_E4M3 32 x 64 \S+ kB 0.02[4-8]", printed)
    scales = {name.split(".")[-2]: tensor.shape for name, tensor in result.items() if name.endswith("scale")}
    assert (scales, result.metadata["general.file_type"]) == (
        {"attn_q": (1,), "output": (1,), "ffn_down_exps": (3,)},
        42,
    )
    assert_keeps_its_digits(result, model)


@pytest.mark.every_back_end
def test_products_apply_each_experts_side_scale(run, device):
    small_model()
    run("quantize", "in.gguf", "out.gguf", "--format", "F8_E4M3")
    tensor, x = qgen.read_gguf("out.gguf")["blk.0.ffn_down_exps.weight"], gaussian_tokens(1, 48)
    y = qgen.matmul_experts(x[:, None], qgen.Weights(tensor.format, tensor.packed, device), np.array([[0, 1, 2]]))
    for result, values in zip(y[0], tensor.dequantize().astype(np.float64), strict=True):
        assert_close(result, values @ x[0], 1e-5)


def test_llama_cpps_python_reads_our_files_and_we_read_its(run):
    small_model()
    run("quantize", "in.gguf", "out.gguf", "--format", "F8_E4M3")
    subprocess.run([sys.executable, "-c", UPSTREAM, llama_cpp_source() / "gguf-py"], check=True)
    decoded, name = np.load("decoded.npz"), "blk.0.ffn_down_exps"
    np.testing.assert_array_equal(FP8.dequantize(np.arange(256, dtype=np.uint8)), decoded["codes"])
    expected = decoded[f"{name}.scale"][:, None, None] * decoded[f"{name}.weight"]
    assert_same_bits(qgen.read_gguf("out.gguf")[f"{name}.weight"].dequantize(), expected)

    theirs = qgen.read_gguf("theirs.gguf")
    qgen.write_gguf("copied.gguf", theirs)
    run("quantize", "theirs.gguf", "kept.gguf", "--like", "theirs.gguf", "--force")
    for file in map(qgen.read_gguf, ("theirs.gguf", "copied.gguf", "kept.gguf")):
        even, ragged = file["even.weight"], file["ragged.weight"]
        assert (even.format.name, ragged.format, ragged.type_name) == (FP8.name, None, FP8.name)
        for tensor in (even, ragged):
            np.testing.assert_array_equal(tensor.dequantize().ravel(), decoded["codes"] / 4)


@pytest.mark.parametrize(
    ("keys", "more", "expected"),
    [
        ({"general.architecture": "deepseek2"}, None, {"blk.0.attn_q", "blk.1.attn_q", "output"}),
        ({"llama.block_count": 2, "llama.nextn_predict_layers": 1}, None, {"blk.1.attn_q"}),
        (None, {"blk.0.attn_q.scale": np.ones(64, np.float32)}, {"blk.0.attn_q"}),
    ],
    ids=["ignored", "a draft layer", "its name is taken"],
)
def test_a_matrix_that_can_have_no_side_scale_gets_more_bits(keys, more, expected, run):
    model, expected = small_model(keys, more), {f"{name}.weight" for name in (*expected, "token_embd")}
    run("quantize", "in.gguf", "out.gguf", "--format", "F8_E4M3")
    assert {name for name, tensor in qgen.read_gguf("out.gguf").items() if tensor.type_name == "Q8_0"} == expected
    printed = run("quantize", "in.gguf", "pure.gguf", "--format", "F8_E4M3", "--pure")
    assert printed.count("small weights lose digits") == len(expected)
    assert not any(qgen.read_gguf("pure.gguf")[name].sides for name in expected)
    assert set(model) < set(qgen.read_gguf("pure.gguf"))


def test_a_models_own_side_scale_goes_into_the_new_one(run):
    model = small_model(more={"blk.0.ffn_down_exps.scale": np.float32([-3]), "output.scale": np.float16([0.5])})
    run("quantize", "in.gguf", "out.gguf", "--format", "F8_E4M3")
    assert_keeps_its_digits(qgen.read_gguf("out.gguf"), model)


def test_an_encoder_gets_the_weights_over_their_side_scale(run):
    model = small_model()
    errors = qgen.encode_gguf("in.gguf", "out.gguf", FP8, lambda _, weights: FP8.pack_values({"code": weights}))
    assert len(errors) == 4 and all(0.02 < error < 0.03 for error in errors.values())
    assert_keeps_its_digits(qgen.read_gguf("out.gguf"), model)


def test_weights_that_are_not_finite_are_refused(run):
    small_model(more={"output.weight": np.full((32, 64), np.inf, np.float32)})
    assert "output.weight: the weights hold" in run("quantize", "in.gguf", "out.gguf", "--format", "F8_E4M3", status=1)


def test_it_is_no_substitute_once_the_gguf_package_knows_it(monkeypatch):
    monkeypatch.setattr(recipe, "TypeId", [*gguf.GGMLQuantizationType, FP8.id])
    assert recipe.substitute.__wrapped__(qgen.load_format("Q6_K"), 96).name == "Q8_0"
