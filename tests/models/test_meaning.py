"""A file's keys and tensors mean what they mean to llama.cpp, or the file is refused."""

import numpy as np
import pytest
import torch
from families import CASES
from gguf import GGMLQuantizationType, quantize
from models import assert_agrees_with_llama_cpp, changed_model, english, real_model, tiny_model, write_keys
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import qgen
from qgen.models.architectures import ARCHITECTURES
from qgen.torch import Experts, Linear, load_model, load_tokenizer, quantize_model

IDS = torch.arange(3, 300, 7)[None]
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 24}
Q8_0 = GGMLQuantizationType.Q8_0
NOT_CONVERTED = [family for family in ARCHITECTURES if family.model_type not in dict(CASES.values())]


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(ids.to(model.device)).logits[0].cpu()


def assert_same_logits(model, reference, bar=1e-4):
    assert (logits(model) - logits(reference)).abs().max() < bar


def with_keys(path, arch, keys, edit=lambda tensors: None):
    return changed_model(path, {f"{arch}.{key}": value for key, value in keys.items()}, edit)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    tiny_model(path := tmp_path_factory.mktemp("llama") / "m.gguf", "llama")
    return path


@pytest.mark.parametrize("family", NOT_CONVERTED, ids=lambda family: family.model_type)
def test_each_architecture_agrees_with_llama_cpp(family, tmp_path):
    tiny_model(path := tmp_path / "m.gguf", family.model_type, n_inner=512, intermediate_size=512)
    assert_agrees_with_llama_cpp(path, tmp_path)
    model = load_model(path, "cpu")
    assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    assert isinstance(model.get_submodule(family.outer_parts["output_norm"]), torch.nn.LayerNorm) == (
        family.norm == "layer"
    )


@pytest.mark.parametrize(
    "keys",
    [
        {"rope.scale_linear": 4.0},
        {"rope.scale_linear": 4.0, "rope.scaling.factor": 2.0},
        {"rope.scaling.type": "none", "rope.scaling.factor": 2.0, "rope.freq_base": None},
        {"rope.scaling.attn_factor": 1.3},
        YARN | {"rope.scaling.attn_factor": 0.8},
        YARN | {"rope.scaling.original_context_length": None, "rope.scaling.factor": None, "rope.scale_linear": 3.0},
        YARN | {"rope.scaling.yarn_attn_factor": 0.8782488562869419},
        {"attention.head_count_kv": [2, 2], "feed_forward_length": [512, 512], "attention.key_length": None},
    ],
    ids=lambda keys: ",".join(key.rpartition(".")[2] for key in keys),
)
def test_keys_mean_what_they_mean_to_llama_cpp(keys, llama, tmp_path):
    assert_agrees_with_llama_cpp(with_keys(llama, "llama", keys), tmp_path)


@pytest.mark.parametrize(
    ("setting", "key", "value"),
    [
        ("beta_fast", "yarn_beta_fast", 2.0),
        ("beta_slow", "yarn_beta_slow", 0.1),
        ("attention_factor", "yarn_attn_factor", 1.0),
        ("truncate", "yarn_truncate", False),
    ],
)
def test_yarns_settings_give_the_original_models_logits(setting, key, value, tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 5e3, "original_max_position_embeddings": 64}
    original = tiny_model(path := tmp_path / "m.gguf", "qwen2", rope_parameters=rope | {setting: value})
    assert (logits(load_model(path, "cpu")) - logits(original)).abs().max() > 0.01
    assert_same_logits(load_model(with_keys(path, "qwen2", {f"rope.scaling.{key}": value}), "cpu"), original)


@pytest.mark.parametrize(
    "keys",
    [
        {"rope.scaling.type": "longrope"},
        {"rope.dimension_count": 32},
        {"rope.scaling.factor": -2.0},
        {"rope.freq_base": float("nan")},
        YARN | {"rope.scaling.yarn_ext_factor": 0.5},
        YARN | {"rope.scaling.yarn_log_multiplier": 0.1},
        {"attention.value_length": 32},
        {"attention.causal": False},
        {"attention.head_count_kv": [2, 4]},
        {"attention.head_count_kv": 3},
        {"attention.head_count": 0},
        {"attention.layer_norm_rms_epsilon": None},
        {"context_length": "long"},
        {"nextn_predict_layers": 1},
        {"expert_group_count": 2},
    ],
    ids=lambda keys: [*keys][-1],
)
def test_what_is_not_supported_is_refused_by_its_key(keys, llama):
    with pytest.raises(qgen.Error, match=f"has (no )?llama.{[*keys][-1]}"):
        load_model(with_keys(llama, "llama", keys), "cpu")


def test_rotated_weights_are_refused(llama):
    with pytest.raises(qgen.Error, match=r"prism\.hadamard\.version"):
        load_model(changed_model(llama, {"prism.hadamard.version": 1}), "cpu")


def test_a_width_need_not_be_a_multiple_of_the_heads(tmp_path):
    heads = {"num_attention_heads": 6, "head_dim": 32}
    tiny_model(path := tmp_path / "m.gguf", "mistral", sliding_window=None, **heads)
    assert_agrees_with_llama_cpp(path, tmp_path)
    assert load_model(path, "cpu").generate(IDS, max_new_tokens=2, min_new_tokens=2).shape[1] == IDS.shape[1] + 2


@pytest.mark.parametrize(
    ("arch", "biased"),
    [
        ("llama", ["blk.0.attn_q", "blk.0.attn_k", "blk.0.attn_v", "blk.1.attn_q", "blk.1.attn_k", "blk.1.attn_v"]),
        ("llama", ["blk.1.attn_output", "blk.1.ffn_down"]),
        ("qwen2", ["output"]),
    ],
)
def test_a_layer_has_a_bias_if_the_file_has_one(arch, biased, tmp_path):
    def edit(tensors):
        for name in [name for name in tensors if name.endswith(".bias")]:
            del tensors[name]
        for stem in biased:
            tensors[f"{stem}.bias"] = np.random.default_rng(0).normal(size=len(tensors[f"{stem}.weight"])).astype("f4")

    tiny_model(path := tmp_path / "m.gguf", arch)
    assert_agrees_with_llama_cpp(changed_model(path, edit=edit), tmp_path)


def fuse(tensors):
    """As the converter's --fuse-qkv and --fuse-gate-up-exps do."""
    for fused, roles in {
        "attn_qkv": ["attn_q", "attn_k", "attn_v"],
        "ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"],
    }.items():
        for name in [name for name in tensors if f".{roles[0]}." in name]:
            parts = [tensors.pop(name.replace(roles[0], role)) for role in roles]
            tensors[name.replace(roles[0], fused)] = np.concatenate(parts, axis=max(parts[0].ndim - 2, 0))


def pack(tensors):
    for name, values in tensors.items():
        if name.startswith("blk") and values.ndim > 1 and "_inp" not in name:
            tensors[name] = (quantize(values, Q8_0), Q8_0)


@pytest.mark.parametrize("finish", [lambda tensors: None, pack], ids=["dense", "packed"])
@pytest.mark.parametrize("arch", ["llama", "qwen3_moe"])
def test_fused_tensors_give_the_same_logits(arch, finish, tmp_path, place):
    tiny_model(path := tmp_path / "m.gguf", arch, attention_bias=True, head_dim=32)
    apart = load_model(changed_model(path, edit=finish), place, torch.float32)
    fused = changed_model(path, edit=lambda tensors: (fuse(tensors), finish(tensors)))
    assert "blk.1.attn_qkv.bias" in qgen.read_gguf(fused)
    assert torch.equal(logits(load_model(fused, place, torch.float32)), logits(apart))


@pytest.mark.parametrize("finish", [lambda tensors: None, pack], ids=["dense", "packed"])
@pytest.mark.parametrize("arch", ["llama", "qwen3_moe"])
def test_side_scales_apply(arch, finish, tmp_path, place):
    def scale(tensors):
        """By powers of two, so that quantizing rounds the values as it does without scales."""
        for name, values in list(tensors.items()):
            if values.ndim > 1 and name != "token_embd.weight" and "_inp" not in name:
                factors = 2 ** -np.arange(1, 1 + np.prod(values.shape[:-2]), dtype=np.float32)
                tensors[name] = values / factors.reshape(*values.shape[:-2], 1, 1)
                tensors[name.replace("weight", "scale")] = factors
                tensors[name.replace("weight", "input_scale")] = 3 * factors
        finish(tensors)

    tiny_model(path := tmp_path / "m.gguf", arch, head_dim=32)
    plain = load_model(changed_model(path, edit=finish), place, torch.float32)
    scaled = load_model(changed_model(path, edit=scale), place, torch.float32)
    assert_same_logits(scaled, plain, 1e-3 if place == "cpu" else 0.1)
    kinds = {type(module) for module in scaled.modules()}
    assert (Linear in kinds, Experts in kinds) == (finish is pack, finish is pack and "moe" in arch)


def test_a_model_stops_at_every_stop_token_and_never_writes_a_suppressed_one(llama):
    model, tokens = load_model(llama, "cpu"), qgen.read_gguf(llama).metadata["tokenizer.ggml.tokens"]
    best, second = logits(model)[-1].topk(2).indices.tolist()
    tokens[best] = "<|endoftext|>"
    stopping = changed_model(llama, {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.padding_token_id": 999})
    assert load_model(stopping, "cpu").generate(IDS, max_new_tokens=4)[0, IDS.shape[1] :].tolist() == [best]
    suppressing = changed_model(llama, {"tokenizer.ggml.suppress_tokens": [best, 999]})
    assert load_model(suppressing, "cpu").generate(IDS, max_new_tokens=1)[0, -1] == second


def test_a_dense_output_layer_can_still_be_quantized(llama):
    model = quantize_model(load_model(llama, "cpu"), "Q8_0", skip=["*layers*"])
    assert isinstance(model.lm_head, Linear)


def test_a_model_that_is_not_quantized_can_be_saved(tmp_path):
    tiny_model(path := tmp_path / "m.gguf", "llama", num_hidden_layers=1, tie_word_embeddings=True, mlp_bias=True)
    (model := load_model(path, "cpu")).save_pretrained(tmp_path / "saved")
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), model)


def test_a_model_without_a_tokenizer_loads(llama, tmp_path):
    file = qgen.read_gguf(llama)
    keys = {key: value for key, value in file.metadata.items() if not key.startswith("tokenizer") or "_id" in key}
    path = write_keys(tmp_path / "bare.gguf", keys, {name: tensor.dequantize() for name, tensor in file.items()})
    assert load_model(path, "cpu").generation_config.eos_token_id == [2]


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_dense_output_layer_gives_float32_logits_and_trains(is_tied, tmp_path, place):
    tiny_model(path := tmp_path / "m.gguf", "llama", num_hidden_layers=1, tie_word_embeddings=is_tied)
    model, ids = load_model(path, place, torch.bfloat16), IDS.to(place)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
    values = logits(model)
    assert values.dtype == torch.float32 and (values != values.bfloat16()).float().mean() > 0.9
    (output := model(ids, labels=ids)).loss.backward()
    assert (output.logits[0].cpu() - values).abs().max() < 1e-2 and model.lm_head.weight.grad.any()


def test_bfloat16_keeps_a_real_models_predictions(place):
    path = real_model("distilbert/distilgpt2")
    ids = load_tokenizer(path)(english(500), return_tensors="pt").input_ids
    reference, model = (load_model(path, place, dtype) for dtype in ("float32", "bfloat16"))
    for layer in model.modules():
        if isinstance(layer, Conv1D):  # some CPUs multiply bfloat16 far faster with the same values in this order
            layer.weight.data = layer.weight.data.t().contiguous().t()
    exact, logs = (logits(each, ids).log_softmax(-1) for each in (reference, model))
    assert (exact.exp() * (exact - logs)).sum(-1).mean() < 0.002
