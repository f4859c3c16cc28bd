"""The text models of Gemma 2, 3 and 4."""

from dataclasses import replace
from typing import Any

import numpy as np

from qgen.codegen.errors import Error
from qgen.models.architectures import common
from qgen.models.architectures.common import (
    ATTENTION_BIAS,
    ATTENTION_PARTS,
    FULL,
    HEAD_NORMS,
    MLP_PARTS,
    PLAIN,
    SLIDING,
)
from qgen.models.metadata import Metadata
from qgen.models.positions import ROPE_FACTORS, rope_parameters

_WINDOW = "attention.sliding_window"
_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def _score_divisor(keys: Metadata, layers_of_27b: int) -> int:
    """Scores are divided by its root. No file states it, and llama.cpp too knows the 27B models by their layers."""
    if common.layer_count(keys) == layers_of_27b:
        return keys.size("embedding_length") // keys.size("attention.head_count")
    return common.head_size(keys)


def _cap(keys: Metadata, key: str, default: float) -> float | None:
    """Zero means that there is none."""
    return (keys.amount(key) if key in keys else default) or None


def _rope_parameters_by_kind(keys: Metadata) -> dict[str, Any]:
    """Layers with a sliding window have a base of their own, and are never scaled."""
    keys.expect("rope.scaling.attn_factor", 1)
    sliding = {"rope_type": "default", "rope_theta": keys.amount("rope.freq_base_swa", 1e4)}
    return {FULL: rope_parameters(keys), SLIDING: sliding}


def _gemma3s_layer_kinds(keys: Metadata) -> list[str]:
    return common.window_kinds(keys, usual_period=6) if keys.value(_WINDOW, 0) else [FULL] * common.layer_count(keys)


_GEMMA2 = replace(
    PLAIN,
    name="gemma2",
    model_type="gemma2",
    settings={
        **PLAIN.settings,
        "query_pre_attn_scalar": lambda keys: _score_divisor(keys, layers_of_27b=46),
        "sliding_window": lambda keys: keys.size(_WINDOW, 4096),
        "layer_types": lambda keys: common.window_kinds(keys, usual_period=2),
        "attn_logit_softcapping": lambda keys: _cap(keys, "attn_logit_softcapping", 50.0),
        "final_logit_softcapping": lambda keys: _cap(keys, "final_logit_softcapping", 30.0),
    },
    layer_parts=ATTENTION_PARTS | _NORMS | MLP_PARTS,
    rotation=common.shared_rope_parameters,
    activation="gelu_tanh",
    scales_embedding=True,
    is_llama_like=True,
    step_settings={"score_cap": "attn_logit_softcapping", "logit_cap": "final_logit_softcapping"},
    gains_less_one=("output_norm", "attn_norm", *_NORMS),
    bias_flags=ATTENTION_BIAS,
)
_GEMMA3 = replace(
    _GEMMA2,
    name="gemma3",
    model_type="gemma3_text",
    settings={
        **PLAIN.settings,
        "query_pre_attn_scalar": lambda keys: _score_divisor(keys, layers_of_27b=62),
        "sliding_window": lambda keys: keys.size(_WINDOW, keys.size("context_length")),
        "layer_types": _gemma3s_layer_kinds,
        "final_logit_softcapping": lambda keys: _cap(keys, "final_logit_softcapping", 0.0),
    },
    layer_parts=ATTENTION_PARTS | HEAD_NORMS | _NORMS | MLP_PARTS,
    rotation=_rope_parameters_by_kind,
    step_settings={"logit_cap": "final_logit_softcapping"},
    gains_less_one=(*_GEMMA2.gains_less_one, *HEAD_NORMS),
)


# ---- Gemma 4, whose two kinds of layers differ in their heads. Its last layers may use earlier ones' keys and values.


def _gemma4s_layer_kinds(keys: Metadata) -> list[str]:
    kinds = common.window_kinds(keys, usual_period=6)
    if set(kinds) != {SLIDING, FULL} or kinds[-1] != FULL:
        raise keys.refusal(f"{_WINDOW}_pattern", "some layers must have a sliding window, and the last one none")
    return kinds


def _sharing_layers(keys: Metadata) -> int:
    """llama.cpp takes their keys from the two layers before them, and transformers from the last of the same kind."""
    count, kinds = keys.value("attention.shared_kv_layers", 0), _gemma4s_layer_kinds(keys)
    if count and (count < 0 or kinds[:-count][-2:] != [SLIDING, FULL]):
        raise keys.refusal("attention.shared_kv_layers", "a layer with a window and one without must precede them")
    return count


def _heads(keys: Metadata, kind: str) -> dict[str, int]:
    """The settings that depend on the kind of a layer."""
    suffix, kinds = "_swa" if kind == SLIDING else "", _gemma4s_layer_kinds(keys)
    if (size := keys.size(f"attention.key_length{suffix}")) % 2:
        raise keys.refusal(f"attention.key_length{suffix}", "positions rotate pairs of values")
    keys.expect(f"attention.value_length{suffix}", size)
    keys.expect(f"rope.dimension_count{suffix}", size)
    listed = keys.for_each_layer("attention.head_count_kv", len(kinds))
    count, *others = {count for count, own in zip(listed, kinds, strict=True) if own == kind}
    if others or count < 1 or keys.size("attention.head_count") % count:
        raise keys.refusal("attention.head_count_kv", "it must divide the heads, and be the same in layers of one kind")
    return {"head_dim": size, "num_key_value_heads": count}


def _heads_of_full_layers(keys: Metadata) -> dict[int, dict[str, int]]:
    return {layer: _heads(keys, FULL) for layer, kind in enumerate(_gemma4s_layer_kinds(keys)) if kind == FULL}


def _widths(keys: Metadata) -> list[int]:
    """Of the feed-forward blocks."""
    count, sharing = common.layer_count(keys), _sharing_layers(keys)
    widths = keys.for_each_layer("feed_forward_length", count)
    allowed = [[widths[0]] * (count - sharing) + [factor * widths[0]] * sharing for factor in (1, 2)]
    if widths[0] < 1 or widths not in allowed:
        raise keys.refusal("feed_forward_length", "only the layers that share keys may differ, by being twice as wide")
    return widths


def _values_are_keys(keys: Metadata) -> bool:
    """Whether the layers without a window have one matrix for both."""
    layer = f"blk.{_gemma4s_layer_kinds(keys).index(FULL)}"
    return f"{layer}.attn_k.weight" in keys.file and f"{layer}.attn_v.weight" not in keys.file


def _gemma4s_rope_parameters(keys: Metadata) -> dict[str, Any]:
    """Layers without a window rotate only their first pairs. The file stops the others with huge factors."""
    keys.expect("rope.scaling.type", "linear", "none")
    parameters, pairs = _rope_parameters_by_kind(keys), _heads(keys, FULL)["head_dim"] // 2
    factors = keys.tensor(ROPE_FACTORS, pairs)
    rotated = int(np.count_nonzero(factors == 1))
    if not (factors[rotated:] > 1e20).all():
        raise Error(f"{keys.path} has {ROPE_FACTORS} that slow some angles down; qgen can only keep or stop them")
    parameters[FULL] |= {"rope_type": "proportional", "partial_rotary_factor": min((rotated + 0.25) / pairs, 1.0)}
    return parameters


_GEMMA4 = replace(
    _GEMMA3,
    name="gemma4",
    model_type="gemma4_text",
    runs_in_older_vllm=False,  # which cannot read the heads' sizes from transformers' configuration
    settings={
        **PLAIN.settings,
        "layer_types": _gemma4s_layer_kinds,
        "sliding_window": lambda keys: keys.size(_WINDOW),
        "head_dim": lambda keys: _heads(keys, SLIDING)["head_dim"],
        "num_key_value_heads": lambda keys: _heads(keys, SLIDING)["num_key_value_heads"],
        "per_layer_config": _heads_of_full_layers,
        "attention_k_eq_v": _values_are_keys,
        "num_kv_shared_layers": _sharing_layers,
        "intermediate_size": lambda keys: _widths(keys)[0],
        "use_double_wide_mlp": lambda keys: len(set(_widths(keys))) > 1,
        "hidden_size_per_layer_input": lambda keys: max(keys.value("embedding_length_per_layer_input", 0), 0),
        "vocab_size_per_layer_input": lambda keys: keys.file["token_embd.weight"].shape[0],
        "final_logit_softcapping": lambda keys: _cap(keys, "final_logit_softcapping", 30.0),
        "enable_moe_block": common.has_experts,
        "num_experts": lambda keys: keys.size("expert_count") if common.has_experts(keys) else None,
        **dict.fromkeys(  # the second is its name in all other families, under which qgen reads it
            ("top_k_experts", "num_experts_per_tok"),
            lambda keys: common.used_experts(keys) if common.has_experts(keys) else None,
        ),
        "moe_intermediate_size": lambda keys: common.expert_width(keys) if common.has_experts(keys) else None,
    },
    outer_parts={
        **PLAIN.outer_parts,
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
    layer_parts={
        **_GEMMA3.layer_parts,
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_exps": "experts.gate_proj",
        "ffn_up_exps": "experts.up_proj",
        "ffn_down_exps": "experts.down_proj",
    },
    layer_values={
        "layer_output_scale.weight": "layer_scalar",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
    },
    rotation=_gemma4s_rope_parameters,
    experts="experts",
    is_llama_like=False,
    side_inputs=("num_kv_shared_layers", "hidden_size_per_layer_input"),
    gains_less_one=(),
    spare=(ROPE_FACTORS, "blk.*.attn_[kv].weight", "blk.*.attn_k_norm.weight"),
)

FAMILIES = _GEMMA2, _GEMMA3, _GEMMA4
