"""Tiny random models of many families, and the files that llama.cpp's own converter makes of them."""

import copy
import json
import subprocess
import sys

import torch
import transformers
from models import PARTICULARS, VOCABULARY, llama_cpp_source
from safetensors.torch import load_file, save_file

SIZES = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 96}
SIZES |= {"initializer_range": 0.12, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None, "rms_norm_eps": 1e-6}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24, "rope_theta": 5e3}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
_LONG_ROPE |= {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.5, 2.0, 3.0, 4.0, 5.0, 6.0]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16}
_HYBRID |= {"linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
_HYBRID |= {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}}
_GROUPS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
_GROUPS |= {"routed_scaling_factor": 1.7, "n_group": 4, "topk_group": 2}
_LATENT = {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 64, "head_dim": 8}
_LATENT |= {"num_key_value_heads": 4, "rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}
_GEMMA4 = {"sliding_window": 8, "global_head_dim": 64, "final_logit_softcapping": 30.0}

# By a name for the case: its model type, and settings with which all that is particular to it shows within 40 tokens.
CASES = {
    **{kind: (kind, settings | {"head_dim": 16}) for kind, settings in PARTICULARS.items()},
    "gemma2": (
        "gemma2",
        {
            "sliding_window": 8,
            "query_pre_attn_scalar": 32,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
        },
    ),
    "gemma3": (
        "gemma3_text",
        {
            **{"sliding_window": 8, "query_pre_attn_scalar": 32, "num_hidden_layers": 6},
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 5e3},
            },
        },
    ),
    "gemma4": (
        "gemma4_text",
        {
            **_GEMMA4,
            **{"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
            **{"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
            **{"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 300},
        },
    ),
    "gemma4_moe": (
        "gemma4_text",
        {
            **_GEMMA4,
            **{"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0},
            **{"attention_k_eq_v": True, "num_global_key_value_heads": 1},
            **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
        },
    ),
    "phi3": ("phi3", {"head_dim": 16, "sliding_window": 8, "original_max_position_embeddings": 96}),
    "phi4_mini": (
        "phi3",
        {
            **{"head_dim": 16, "sliding_window": 262144, "tie_word_embeddings": True},
            **{"original_max_position_embeddings": 24, "rope_parameters": _LONG_ROPE},
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        {
            **{"sliding_window": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
            **{"rope_parameters": _YARN | {"truncate": False}},
        },
    ),
    "qwen3_5": ("qwen3_5_text", _HYBRID),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _HYBRID
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        | {"shared_expert_intermediate_size": 64},
    ),
    "deepseek_v2": (
        "deepseek_v2",
        _LATENT | _GROUPS | {"q_lora_rank": None, "n_shared_experts": 2, "topk_method": "group_limited_greedy"},
    ),
    "deepseek_v3": ("deepseek_v3", _LATENT | _GROUPS | {"q_lora_rank": 32, "scoring_func": "sigmoid"}),
    "glm4": ("glm4", {}),
    "glm4_moe": ("glm4_moe", _GROUPS | {"attention_bias": True, "use_qk_norm": True, "num_attention_heads": 6}),
}


# Its imports take most of the time, so one process converts all.
# It knows only real tokenizers, and is given a tiny one.
_CONVERT_EACH = """
import json, pathlib, sys
sys.path[:0] = sys.argv[1], sys.argv[1] + "/gguf-py"
import conversion, gguf
for folder in map(pathlib.Path, sys.argv[2:]):
    kind = conversion.get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0])
    model = kind(folder, gguf.LlamaFileType.ALL_F32, folder.with_suffix(".gguf"), eager=True)
    model = getattr(model, "impl", model)
    def set_vocab(writer=model.gguf_writer):
        for key, value in json.loads((folder / "vocabulary.json").read_text()).items():
            getattr(writer, "add_" + key)(value)
    model.set_vocab = set_vocab
    model.write()
"""


def original(case, **changes):
    """Its norms, biases and other vectors are random too."""
    torch.manual_seed(0)
    kind, settings = CASES[case]
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(SIZES | settings | changes))
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, values in model.state_dict().items():
        if values.ndim == 1 or name.endswith("bias"):
            values += 0.2 * torch.randn_like(values)
        if name.endswith("gate_up_proj_bias"):  # so that the clamps act
            values += 9 * torch.randn_like(values) * (torch.rand_like(values) < 0.1)
    return model


def convert_all(folder):
    """Writes CASE.gguf, in float32, for each case."""
    source = llama_cpp_source()
    for case in CASES:
        original(case).save_pretrained(folder / case)
        (folder / case / "vocabulary.json").write_text(json.dumps(VOCABULARY))
        tokens = {"model": {"vocab": VOCABULARY["token_list"]}, "added_tokens": []}  # Gemma's converter counts them
        (folder / case / "tokenizer.json").write_text(json.dumps(tokens))
        if case.startswith(("qwen3_5", "glm4_moe")):
            _add_draft_layer(folder / case, "mtp.layers.0." if "qwen" in case else "model.layers.2.")
    command = [sys.executable, "-c", _CONVERT_EACH, source, *(folder / case for case in CASES)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def _add_draft_layer(folder, prefix):
    """Published models have a further layer that guesses the token after next. transformers does not build it."""
    tensors = load_file(folder / "model.safetensors")
    last = next(name for name in tensors if "layers.1." in name).partition("layers.1.")[0] + "layers.1."
    tensors |= {name.replace(last, prefix): values.clone() for name, values in tensors.items() if last in name}
    if prefix.startswith("mtp"):
        names = "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"
    else:
        names = f"{prefix}eh_proj", f"{prefix}enorm", f"{prefix}hnorm"
    tensors |= {f"{name}.weight": torch.randn(size) for name, size in zip(names, [(64, 128), 64, 64], strict=True)}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
