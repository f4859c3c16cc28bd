"""Which tensor gets which format."""

import numpy as np
import pytest
from models import llama_cpp, write_model

import qgen
from qgen.convert.recipe import load_target, recipe
from qgen.gguf.imatrix import write_imatrix

MATRIX = np.random.default_rng(0).normal(0, 0.02, (32, 256)).astype(np.float16)
LAYER = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")


def model_of(path, stems, arch="llama", columns=256, describe=lambda writer: None):
    return qgen.read_gguf(
        write_model(path, {f"{stem}.weight": MATRIX[:, :columns].copy() for stem in stems}, arch, describe)
    )


def chosen(model, name, mix=(), **options):
    steps = recipe(model, load_target(name), [(pattern, load_target(f)) for pattern, f in mix], **options)
    return [step.target.name if step.target else None for step in steps]


def test_the_output_or_a_tied_embedding_gets_more_bits(tmp_path):
    untied = model_of(tmp_path / "u.gguf", ["token_embd", "blk.0.attn_output", "output"])
    assert chosen(untied, "Q4_K") == ["Q4_K", "Q4_K", "Q6_K"]
    assert chosen(untied, "IQ2_KS") == ["IQ2_KS", "IQ2_KS", "Q6_K"]
    assert chosen(untied, "Q8_0") == 3 * ["Q8_0"]
    assert chosen(untied, "Q4_K", pure=True) == chosen(untied, "Q4_K", [("output", "Q4_K")]) == 3 * ["Q4_K"]
    assert chosen(model_of(tmp_path / "t.gguf", ["token_embd", "blk.0.ffn_up"]), "Q4_K") == ["Q6_K", "Q4_K"]
    assert chosen(model_of(tmp_path / "n.gguf", ["token_embd"], columns=96), "Q4_0") == ["Q8_0"]


def test_pure_is_an_option(run, tmp_path):
    model_of(tmp_path / "in.gguf", ["output"])
    assert "output.weight Q4_0" in run("quantize", "in.gguf", "out.gguf", "--format", "Q4_0", "--pure")


@pytest.mark.parametrize("name", ["output.weight", "token_embd.weight"])
@pytest.mark.parametrize("large", ["output_norm.weight", "output_norm.bias"])
def test_the_output_is_most_exact_where_its_norm_makes_the_inputs_large(run, tmp_path, name, large):
    norm = {"output_norm.weight": np.ones(256, np.float32), large: np.where(np.arange(256) % 64, 1, 17).astype("f4")}
    write_model(tmp_path / "in.gguf", {name: MATRIX, **norm})

    def error(*options):
        run("quantize", "in.gguf", "out.gguf", "--format", "Q6_K", "--force", *options)
        return np.std((qgen.read_gguf("out.gguf")[name].dequantize() - MATRIX)[:, ::64])

    write_imatrix(tmp_path / "flat.gguf", {name: (np.ones((1, 256)), np.ones(1))}, "text", 1, 1)
    assert error() < 0.5 * min(error("--pure"), error("--imatrix", "flat.gguf"))


@pytest.mark.parametrize("has_imatrix", [False, True])
@pytest.mark.parametrize(("key_heads", "experts", "columns"), [(4, 0, 256), (1, 0, 256), (2, 8, 256), (4, 0, 96)])
def test_the_choices_are_llama_cpps(tmp_path, key_heads, experts, columns, has_imatrix):
    def describe(writer):
        writer.add_block_count(8)
        writer.add_context_length(64)
        writer.add_embedding_length(256)
        writer.add_feed_forward_length(256)
        writer.add_head_count(4)
        writer.add_head_count_kv(key_heads)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_expert_count(experts)
        writer.add_expert_used_count(min(experts, 2))

    stems = ["token_embd", *(f"blk.{n}.{part}" for n in range(2) for part in LAYER), *["output"] * (key_heads < 4)]
    model = model_of(tmp_path / "in.gguf", stems, columns=columns, describe=describe)
    write_imatrix(tmp_path / "i.gguf", {name: (np.ones((1, columns)), np.ones(1)) for name in model}, "text", 1, 1)
    options = ["--imatrix", tmp_path / "i.gguf"] * has_imatrix
    for name in ("Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS", "Q6_K"):
        llama_cpp("llama-quantize", *options, tmp_path / "in.gguf", tmp_path / f"{name}.gguf", name, 1)
        theirs = qgen.read_gguf(tmp_path / f"{name}.gguf")
        assert chosen(model, name, has_imatrix=has_imatrix) == [theirs[tensor].type_name for tensor in model]


@pytest.mark.parametrize(
    ("arch", "kept", "quantized"),
    [
        ("clip", "mm.input_projection mm.patch_merger v.position_embd v.sam.neck.0 v.sam.net_2", "v.blk.0.attn_q"),
        ("clip", "a.rvq.codebook mm.a.code_embd a.conv1d.0 a.blk.0.conv_dw", "a.blk.0.conv_pw1 a.conv_out"),
        ("lfm2", "blk.0.shortconv.conv blk.0.attn_q_norm", "blk.0.shortconv.in_proj blk.0.shortconv.out_proj"),
        ("zaya1", "blk.0.ffn_router_down blk.0.ffn_gate_inp_shexp blk.0.engram_gate", "blk.0.ffn_gate"),
        ("deepseek2", "blk.0.indexer.k_proj blk.0.indexer.q_proj", "blk.0.attn_k_b blk.0.indexer.attn_k"),
        ("glm5-next", "blk.0.attn_k_b blk.0.indexer.attn_k blk.0.hc_attn_fn", "blk.0.attn_k"),
    ],
)
def test_which_matrices_are_left_alone(tmp_path, arch, kept, quantized):
    model = model_of(tmp_path / "m.gguf", [*kept.split(), *quantized.split()], arch)
    assert chosen(model, "Q8_0") == [None] * len(kept.split()) + ["Q8_0"] * len(quantized.split())
