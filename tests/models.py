"""Whole models for tests: tiny random ones, and real ones that llama.cpp converts."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from support import ROOT

from qgen.gguf.file import read_gguf
from qgen.runtime.files import replacing

LETTERS = [chr(n) for n in (*range(33, 127), *range(161, 173), *range(174, 324))]  # GPT-2's spelling of bytes
VOCABULARY = {  # by the names of the writer's methods, without "add_"
    "tokenizer_model": "gpt2",
    "tokenizer_pre": "gpt-2",
    "token_list": ["<a>", "<s>", "</s>", *LETTERS, "th", "in", *(f"<{n}>" for n in range(39))],
    "token_merges": ["t h", "i n"],
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def write_model(path, tensors, arch="test", describe=lambda writer: None, **options):
    """With the `gguf` package."""
    writer = gguf.GGUFWriter(path, arch, **options)
    describe(writer)
    for name, values in tensors.items():
        writer.add_tensor(name, *((values,) if isinstance(values, np.ndarray) else (values[0], None, values[1])))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_keys(path, keys, tensors=None, arch="llama"):
    """A file with these metadata, less those that are None."""

    def describe(writer):
        for key, value in keys.items():
            if isinstance(value, list):
                writer.add_array(key, value)
            elif value is not None and key != "general.architecture":
                is_count = type(value) is int and value >= 0
                kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, kind)

    return write_model(path, tensors or {}, keys.get("general.architecture", arch), describe)


def changed_model(path, keys=None, edit=lambda tensors: None, folder=None):
    """A copy of an unquantized model with other metadata, whose dict of tensors `edit` has changed."""
    model = read_gguf(path)
    edit(tensors := {name: tensor.unscaled.dequantize() for name, tensor in model.items()})
    return write_keys((folder or path.parent) / "changed.gguf", model.metadata | (keys or {}), tensors)


def fuse_attention(tensors):
    """An `edit` for `changed_model`, which does to the first layer what the converter's --fuse-qkv does."""
    tensors["blk.0.attn_qkv.weight"] = np.vstack([tensors.pop(f"blk.0.attn_{part}.weight") for part in "qkv"])


def llama_cpp(program, *arguments):
    """Runs one of llama.cpp's programs, and gives what it printed."""
    if not shutil.which(program):
        pytest.skip(f"{program} is not on the PATH")
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout + done.stderr


def assert_agrees_with_llama_cpp(path, folder):
    from qgen.torch import load_model, load_tokenizer

    text = "the first thing in this list is not a number"
    options = ["--save-logits", "--logits-output-dir", folder, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1]
    llama_cpp("llama-debug", "-m", path, "-p", text, *options)
    expected = np.fromfile(folder / f"llamacpp-{path.stem}.bin", np.float32)
    ids = load_tokenizer(path)(text, return_tensors="pt").input_ids
    assert np.abs(load_model(path, "cpu")(ids).logits[0, -1].detach().numpy() - expected).max() < 5e-3


def llama_cpp_source():
    if not (source := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("LLAMA_CPP_SOURCE does not name llama.cpp's source folder, with its converter and vocabularies")
    return Path(source)


def real_model(name, kind="F16"):
    """A model from the hub, converted and quantized by llama.cpp, and kept between runs."""
    path = ROOT / ".pytest_cache" / "models" / f"{name.partition('/')[2]}-{kind}.gguf"
    if path.exists():
        return path
    source = llama_cpp_source()
    with replacing(path) as draft:
        if kind != "F16":
            llama_cpp("llama-quantize", real_model(name), draft, kind)
            return path
        transformers = pytest.importorskip("transformers")
        for loader in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
            loader.from_pretrained(name).save_pretrained(draft.parent / "model")
        converter = [sys.executable, source / "convert_hf_to_gguf.py", draft.parent / "model"]
        subprocess.run([*converter, "--outtype", "f16", "--outfile", draft], check=True, capture_output=True)
    return path


def english(characters):
    """Some of Python's own manual."""
    from pydoc_data.topics import topics

    text = " ".join(topics[name] for name in ("objects", "naming", "exceptions", "import"))
    return " ".join(text.split())[:characters]


PARTICULARS = {  # so that all that is particular to a family shows within a few tokens
    "mixtral": {"num_local_experts": 4, "head_dim": 64},
    "smollm3": {"num_hidden_layers": 5, "pad_token_id": None, "head_dim": 64},
    "granite": {
        **{"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5},
        **{"logits_scaling": 2.0, "head_dim": 64},
    },
    "ministral3": {
        "head_dim": 32,
        "pad_token_id": None,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 12.0, "llama_4_scaling_beta": 0.4}
        | {"original_max_position_embeddings": 8, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
}


def tiny_model(path, arch, **changes):
    """Writes a random transformers model as llama.cpp's converter would, in float32, and returns the model."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    settings = {"vocab_size": 300, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    settings |= {"max_position_embeddings": 96, "initializer_range": 0.06, "bos_token_id": 1, "eos_token_id": 2}
    if arch != "gpt2":
        settings |= {"num_key_value_heads": 2, "intermediate_size": 512, "rms_norm_eps": 1e-5}
    if "moe" in arch:
        settings |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
        settings |= {"norm_topk_prob": True} if arch == "qwen3_moe" else {"shared_expert_intermediate_size": 288}
    settings |= PARTICULARS.get(arch, {})
    config = transformers.AutoConfig.for_model(arch, **settings | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    name = {"mistral": "llama", "mixtral": "llama", "ministral3": "mistral3"}.get(arch, arch.replace("_", ""))
    write_model(path, _tensors(model, name), name, lambda writer: _describe(writer, config))
    return model


def _tensors(model, arch):
    config, state, tensors = model.config, model.state_dict(), {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[arch.upper()], config.num_hidden_layers)
    for name in [name for name in state if name.endswith("gate_up_proj")]:
        stem = name.removesuffix("gate_up_proj")
        state[f"{stem}gate_proj.weight"], state[f"{stem}up_proj.weight"] = state.pop(name).chunk(2, dim=1)
        state[f"{stem}down_proj.weight"] = state.pop(f"{stem}down_proj")
    for name, values in state.items():
        if arch == "gpt2" and ".c_" in name:
            values = values.t()
        if arch in ("llama", "mistral3", "smollm3", "granite") and ("q_proj" in name or "k_proj" in name):
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if not (name == "lm_head.weight" and config.tie_word_embeddings):
            tensors[names.get_name(name, (".weight", ".bias"))] = values.contiguous().numpy()
    if getattr(config, "rope_parameters", {}).get("rope_type") == "llama3":
        plain = model.model.rotary_emb.compute_default_rope_parameters(config)[0]
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy()
    return tensors


def _describe(writer, config):
    for method, name in {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "head_count": "num_attention_heads",
        "head_count_kv": "num_key_value_heads",
        "key_length": "head_dim",
        "value_length": "head_dim",
        "layer_norm_rms_eps": "rms_norm_eps",
        "layer_norm_eps": "layer_norm_epsilon",
        "expert_count": "num_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
        "embedding_scale": "embedding_multiplier",
        "attention_scale": "attention_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
        "bos_token_id": "bos_token_id",
        "eos_token_id": "eos_token_id",
    }.items():
        if value := getattr(config, name, None):
            getattr(writer, f"add_{method}")(value)
    if rope := getattr(config, "rope_parameters", None):
        writer.add_rope_freq_base(rope["rope_theta"])
    if rope and rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope.get("original_max_position_embeddings", 96))
    if rope and "llama_4_scaling_beta" in rope:
        writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])
        writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])
    for method, value in VOCABULARY.items():
        if not method.endswith("_id"):
            getattr(writer, f"add_{method}")(value)
