"""Qwen2, Qwen3 and Qwen3.5, each with and without experts."""

from dataclasses import replace
from typing import Any

import numpy as np

from qgen.codegen.language.expressions import Array
from qgen.models.architectures import common
from qgen.models.architectures.common import (
    ATTENTION_BIAS,
    ATTENTION_PARTS,
    DECODER,
    DENSE,
    EXPERT_PARTS,
    FULL,
    HEAD_NORMS,
    MIXTURE,
    MLP_PARTS,
    PLAIN,
)
from qgen.models.architectures.record import Setting
from qgen.models.metadata import Metadata

_UNUSED_WIDTH: dict[str, Setting] = {  # no layer is dense, but the configuration has this setting
    "intermediate_size": lambda keys: keys.size("feed_forward_length", common.expert_width(keys))
}
_SHARED_EXPERT: dict[str, Setting] = {
    "shared_expert_intermediate_size": lambda keys: keys.size(
        "expert_shared_feed_forward_length", keys.get("feed_forward_length", int)
    )
}
_SHARED_EXPERT_PARTS = {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}

_QWEN2 = replace(PLAIN, name="qwen2", model_type="qwen2", is_llama_like=True)
_QWEN3 = replace(
    _QWEN2,
    name="qwen3",
    model_type="qwen3",
    layer_parts=ATTENTION_PARTS | HEAD_NORMS | MLP_PARTS,
    bias_flags=ATTENTION_BIAS,
)
_QWEN2_MOE = replace(
    _QWEN2,
    name="qwen2moe",
    model_type="qwen2_moe",
    settings=DECODER | MIXTURE | _UNUSED_WIDTH | _SHARED_EXPERT | {"norm_topk_prob": lambda keys: False},
    layer_parts=ATTENTION_PARTS | EXPERT_PARTS | _SHARED_EXPERT_PARTS,
    gated_mlps=("mlp.shared_expert",),
    experts="mlp.experts",
)
_QWEN3_MOE = replace(
    _QWEN3,
    name="qwen3moe",
    model_type="qwen3_moe",
    settings=DECODER | MIXTURE | _UNUSED_WIDTH | {"norm_topk_prob": lambda keys: True},
    layer_parts=ATTENTION_PARTS | HEAD_NORMS | EXPERT_PARTS,
    gated_mlps=(),
    experts="mlp.experts",
)


# ---- Qwen3.5, most of whose layers have linear attention: they keep a state of fixed size in the place of a cache.


def _layer_kinds(keys: Metadata) -> list[str]:
    key = "attention.recurrent_layers"
    if key in keys and not keys.is_list(key):
        raise keys.refusal(key, "it must be a list")
    flags = common.marked_layers(keys, key, lambda: keys.size("full_attention_interval", 4))
    return ["linear_attention" if is_linear else FULL for is_linear in flags]


def _value_heads(keys: Metadata) -> int:
    if (count := keys.size("ssm.time_step_rank")) % keys.size("ssm.group_count"):
        raise keys.refusal("ssm.group_count", f"it must divide the {count} heads of values")
    keys.expect("ssm.inner_size", count * keys.size("ssm.state_size"))
    return count


def _tiled_heads(config: Any, count: int) -> Array:
    """transformers has the value heads of one key head side by side. The file goes round the key heads instead."""
    key_heads = config.linear_num_key_heads
    return np.arange(count).reshape(config.linear_num_value_heads // key_heads, key_heads, -1).swapaxes(0, 1).ravel()


def _tiled_heads_after_keys(config: Any, count: int) -> Array:
    first = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    return np.concatenate([np.arange(first), first + _tiled_heads(config, count - first)])


_HYBRID: dict[str, Setting] = {
    **DECODER,
    "head_dim": common.head_size,
    "layer_types": _layer_kinds,
    "linear_conv_kernel_dim": lambda keys: keys.size("ssm.conv_kernel"),
    "linear_key_head_dim": lambda keys: keys.size("ssm.state_size"),
    "linear_value_head_dim": lambda keys: keys.size("ssm.state_size"),
    "linear_num_key_heads": lambda keys: keys.size("ssm.group_count"),
    "linear_num_value_heads": _value_heads,
}
_HYBRID_PARTS = {
    **ATTENTION_PARTS,  # "attn_q" also has the rows of a gate for each head's output
    **HEAD_NORMS,
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_QWEN3_5 = replace(
    PLAIN,
    name="qwen35",
    runs_in_older_vllm=False,  # which has only the model that also reads pictures
    model_type="qwen3_5_text",
    settings=_HYBRID | DENSE,
    layer_parts=_HYBRID_PARTS | MLP_PARTS,
    layer_values={
        "ssm_conv1d.weight": "linear_attn.conv1d.weight",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_a": "linear_attn.A_log",
    },
    rotation=common.partial_rope_parameters,  # its sections for pictures all have the same position in a text
    renamed={"ffn_norm": "post_attention_norm"},
    gains_less_one=("output_norm", "attn_norm", "ffn_norm", *HEAD_NORMS),
    row_orders={
        **dict.fromkeys(("attn_qkv", "ssm_conv1d"), _tiled_heads_after_keys),
        **dict.fromkeys(("attn_gate", "ssm_beta", "ssm_alpha", "ssm_dt", "ssm_a"), _tiled_heads),
    },
    column_orders={"ssm_out": _tiled_heads},
    conversions={"ssm_a": lambda stored: np.log(-stored)},
    bias_flags=ATTENTION_BIAS,
    has_draft_layers=True,
)
_QWEN3_5_MOE = replace(
    _QWEN3_5,
    name="qwen35moe",
    model_type="qwen3_5_moe_text",
    settings=_HYBRID | MIXTURE | _SHARED_EXPERT,
    layer_parts=_HYBRID_PARTS | EXPERT_PARTS | _SHARED_EXPERT_PARTS,
    gated_mlps=("mlp.shared_expert",),
    experts="mlp.experts",
)

FAMILIES = _QWEN2, _QWEN3, _QWEN2_MOE, _QWEN3_MOE, _QWEN3_5, _QWEN3_5_MOE
