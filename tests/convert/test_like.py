"""`qgen quantize --like`."""

from pathlib import Path

import numpy as np
import pytest
from models import write_model

import qgen

MATRIX = np.random.default_rng(0).normal(0, 0.02, (32, 256)).astype(np.float16)
TENSORS = dict.fromkeys(["token_embd.weight", "blk.0.attn_q.weight", "blk.0.ffn_up.weight"], MATRIX)
TENSORS["blk.0.attn_norm.weight"] = MATRIX[0]


@pytest.fixture(autouse=True)
def model(tmp_path):
    write_model(tmp_path / "in.gguf", TENSORS)


def types():
    return [tensor.type_name for tensor in qgen.read_gguf("out.gguf").values()]


@pytest.mark.parametrize("name", ["Q3_K_L", "my.quant"])
def test_the_file_is_made_again_without_its_spec(run, name):
    patterns = "--tensor", "ffn_up=BF16", "--tensor", "blk.0.attn_norm.weight=F32"
    run("quantize", "in.gguf", "other.gguf", "--format", name, *patterns)
    Path("my.quant").unlink()
    run("quantize", "in.gguf", "out.gguf", "--like", "other.gguf")
    assert Path("out.gguf").read_bytes() == Path("other.gguf").read_bytes()


def test_a_pattern_overrides_it_and_a_vector_that_it_lacks_is_kept(run):
    write_model("other.gguf", {name: values.astype("f4") for name, values in TENSORS.items() if values.ndim == 2})
    run("quantize", "in.gguf", "out.gguf", "--like", "other.gguf", "--tensor", "attn_q=Q8_0")
    assert types() == ["F32", "Q8_0", "F32", "F16"]


@pytest.mark.parametrize(
    ("arch", "changes", "cause"),
    [
        ("gpt\x1b[2J", {}, r"other.gguf is another model than in.gguf: its architecture is gpt\x1b[2J, not test"),
        ("test", {"token_embd.weight": MATRIX[:, :64].copy()}, "token_embd.weight is 32 x 64, not 32 x 256"),
        ("test", {"blk.0.ffn_up.weight": None}, "it lacks the tensor blk.0.ffn_up.weight"),
        ("test", {"blk.1.ffn_up.weight": MATRIX}, "it also has the tensor blk.1.ffn_up.weight"),
        ("test", {"blk.0.ffn_up.weight": MATRIX.astype(np.int8)}, "cannot convert it to: I8"),
    ],
)
def test_another_model_is_refused(run, arch, changes, cause):
    write_model("other.gguf", {name: t for name, t in (TENSORS | changes).items() if t is not None}, arch)
    assert cause in run("quantize", "in.gguf", "out.gguf", "--like", "other.gguf", status=1)
    assert not Path("out.gguf").exists()


def test_the_other_file_is_never_overwritten_and_pure_is_refused(run):
    before = write_model(Path("other.gguf"), TENSORS).read_bytes()
    assert "is an input" in run("quantize", "in.gguf", "other.gguf", "--like", "other.gguf", "--force", status=1)
    assert "leave one of them out" in run("quantize", "in.gguf", "out.gguf", "--like", "other.gguf", "--pure", status=1)
    assert Path("other.gguf").read_bytes() == before
