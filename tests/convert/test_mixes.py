"""The named mixes, against llama-quantize."""

import re
from pathlib import Path

import numpy as np
import pytest
from models import llama_cpp, write_keys

import qgen
from qgen.convert.mixes import find_mix, mix_names
from qgen.convert.model import plan_conversion
from qgen.convert.recipe import recipe
from qgen.gguf.imatrix import write_imatrix

ATTENTION = "attn_q attn_k attn_v attn_output"
DENSE = f"{ATTENTION} ffn_gate ffn_up ffn_down"
FUSED = "attn_qkv attn_output ffn_up ffn_down"
EXPERTS = f"{ATTENTION} ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_down_exps"
SHARED = f"{EXPERTS} ffn_gate_shexp ffn_up_shexp ffn_down_shexp"


def write(path, arch="llama", layers=2, parts=DENSE, key_heads=8, experts=0, columns=256, tied=False, rows=32):
    """The tensors are in the order of their names, so layer 10 comes before layer 2."""
    keys = {"block_count": layers, "context_length": 64, "embedding_length": 256, "feed_forward_length": 256}
    keys |= {"attention.head_count": 8, "attention.head_count_kv": key_heads}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-5, "attention.layer_norm_epsilon": 1e-5}
    keys |= {"expert_count": experts, "expert_used_count": min(experts, 2)}
    stems = ["token_embd", *["output"] * (not tied), *(f"blk.{n}.{p}" for n in range(layers) for p in parts.split())]
    values = np.random.default_rng(0).normal(0, 0.02, (max(experts, 1), rows, columns)).astype(np.float32)
    tensors = {f"{stem}.weight": values if stem.endswith("_exps") else values[0] for stem in sorted(stems)}
    if columns % 32:  # llama-quantize b9222 fails on such an output layer
        tensors["token_embd.weight"] = np.ones((rows, 256), np.float32)
    return qgen.read_gguf(write_keys(path, {f"{arch}.{key}": value for key, value in keys.items()}, tensors, arch))


def types(path):
    return {name: tensor.type_name for name, tensor in qgen.read_gguf(path).items()}


MODELS = {
    "dense": {"layers": 32},
    "tied, with shared heads": {"layers": 13, "key_heads": 2, "tied": True},
    "70B": {"layers": 80, "key_heads": 4, "parts": "attn_v ffn_down"},
    "65B": {"layers": 80, "parts": "attn_v"},
    "qwen2 72B": {"arch": "qwen2", "layers": 80, "key_heads": 1, "parts": "attn_v"},
    "gpt2": {"arch": "gpt2", "layers": 12, "parts": FUSED, "tied": True},
    "falcon": {"arch": "falcon", "layers": 33, "parts": FUSED, "key_heads": 1},
    "8 experts": {"layers": 17, "parts": EXPERTS, "experts": 8, "rows": 4},
    "shared experts": {"arch": "qwen2moe", "layers": 18, "parts": SHARED, "experts": 4, "rows": 4},
    "blocks of 32": {"layers": 16, "columns": 96},
    "no block fits": {"columns": 50, "tied": True},
}


@pytest.mark.parametrize("settings", MODELS.values(), ids=MODELS)
def test_each_tensor_gets_llama_quantizes_type(tmp_path, settings):
    model = write(tmp_path / "in.gguf", **settings)
    for name in mix_names():
        printed = llama_cpp("llama-quantize", "--dry-run", tmp_path / "in.gguf", name)
        lines = re.findall(r"\] (\S+) +- \[.*type = +(\w+), size = +\S+ MiB(?: ->.*\((\w+)\))?", printed)
        conversion = plan_conversion(model, recipe(model, find_mix(name).assignment(model, has_imatrix=False)), {})
        ours = {outcome.entry.name: outcome.type_name for outcome in conversion.outcomes}
        assert ours == {tensor: (after or before).upper() for tensor, before, after in lines}, name


@pytest.mark.parametrize("name", mix_names())
def test_with_an_imatrix_the_file_has_llama_quantizes_types_and_file_type(run, name):
    model = write(Path("in.gguf"), layers=8, parts="attn_v ffn_down", rows=2)
    write_imatrix(Path("i.gguf"), {tensor: (np.ones((1, 256)), np.ones(1)) for tensor in model}, "text", 1, 1)
    llama_cpp("llama-quantize", "--imatrix", "i.gguf", "in.gguf", "theirs.gguf", name, 1)
    run("quantize", "in.gguf", "ours.gguf", "--format", name.lower(), "--imatrix", "i.gguf")
    assert types("ours.gguf") == types("theirs.gguf")
    ours, theirs = (qgen.read_gguf(path).metadata["general.file_type"] for path in ("ours.gguf", "theirs.gguf"))
    assert ours == theirs


def test_a_pattern_overrides_a_mix_and_its_fallback(run):
    write(Path("in.gguf"), layers=1, parts="attn_q attn_k ffn_down", columns=96)
    patterns = "--tensor", "attn_k=keep", "--tensor", "ffn_down=Q6_K"
    assert "no multiple of Q4_K's 256" in run("quantize", "in.gguf", "out.gguf", "--format", "Q4_K_S", *patterns)
    assert list(types("out.gguf").values()) == ["F32", "Q5_0", "Q8_0", "Q8_0", "Q5_0"]


def test_a_mix_is_refused_where_one_format_is_needed(run, capsys):
    write(Path("in.gguf"))
    command = "quantize", "in.gguf", "out.gguf", "--format"
    assert "leave --pure out, or give --format IQ2_S" in run(*command, "IQ2_M", "--pure", status=1)
    assert "did you mean Q4_K_M" in run(*command, "q4_km", status=1)
    assert "compares single formats, such as Q4_K" in run("compare", "in.gguf", "Q4_K_M", status=1)
    with pytest.raises(SystemExit):
        run(*command, "Q4_K", "--tensor", "output=Q5_K_M")
    assert "Q5_K_M is a mix for a whole model" in capsys.readouterr().err
    assert not Path("out.gguf").exists()
