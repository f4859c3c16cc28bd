"""OpenAI's GPT-2 and gpt-oss."""

from dataclasses import replace
from typing import Any

from qgen.models.architectures import common
from qgen.models.architectures.common import ATTENTION_BIAS, ATTENTION_PARTS, DECODER, EXPERT_PARTS, PLAIN
from qgen.models.architectures.record import Architecture
from qgen.models.metadata import Metadata


def _untruncated_rope_parameters(keys: Metadata) -> dict[str, Any]:
    """gpt-oss does not truncate the ends of YaRN's ramp, but its earlier files do not say so."""
    parameters = common.shared_rope_parameters(keys)
    if parameters["rope_type"] == "yarn":
        parameters["truncate"] = keys.value("rope.scaling.yarn_truncate", False)
    return parameters


_GPT2 = Architecture(
    name="gpt2",
    model_type="gpt2",
    settings={
        "n_positions": lambda keys: keys.size("context_length"),
        "n_embd": lambda keys: keys.size("embedding_length"),
        "n_layer": lambda keys: keys.size("block_count"),
        "n_head": lambda keys: keys.size("attention.head_count"),
        "n_inner": lambda keys: keys.size("feed_forward_length", 4 * keys.size("embedding_length")),
        "layer_norm_epsilon": lambda keys: keys.amount("attention.layer_norm_epsilon"),
    },
    outer_parts={
        "token_embd": "transformer.wte",
        "position_embd": "transformer.wpe",
        "output_norm": "transformer.ln_f",
        "output": "lm_head",
    },
    layers="transformer.h",
    layer_parts={
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
    norm="layer",
)
_GPT_OSS = replace(
    PLAIN,
    name="gpt-oss",
    model_type="gpt_oss",
    settings={
        **DECODER,
        "intermediate_size": common.expert_width,
        "num_local_experts": lambda keys: keys.size("expert_count"),
        "num_experts_per_tok": common.used_experts,
        "sliding_window": lambda keys: keys.size("attention.sliding_window"),
        "layer_types": lambda keys: common.window_kinds(keys, usual_period=2),
    },
    layer_parts=ATTENTION_PARTS | EXPERT_PARTS | {"ffn_gate_inp": "mlp.router"},
    layer_values={"attn_sinks.weight": "self_attn.sinks"},
    rotation=_untruncated_rope_parameters,
    activation="clamped_swiglu",
    gated_mlps=(),
    experts="mlp.experts",
    is_llama_like=True,
    renamed={"ffn_norm": "post_attention_norm"},
    bias_flags=ATTENTION_BIAS,
)

FAMILIES = _GPT2, _GPT_OSS
