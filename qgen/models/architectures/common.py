"""The settings and parts that many families share."""

from collections.abc import Callable
from typing import Any

from qgen.models.architectures.record import Architecture, Setting
from qgen.models.metadata import Metadata
from qgen.models.positions import rope_parameters

SLIDING, FULL = "sliding_attention", "full_attention"  # transformers' names for the kinds of layers


def layer_count(keys: Metadata) -> int:
    """Without the layers at the end that only guess later tokens."""
    count = keys.size("block_count") - keys.value("nextn_predict_layers", 0)
    if not 0 < count <= keys.size("block_count"):
        raise keys.refusal("nextn_predict_layers", "it must be less than the number of layers")
    return count


def head_size(keys: Metadata) -> int:
    """Keys and values must both have this size."""
    size = keys.size("attention.key_length", keys.size("embedding_length") // keys.size("attention.head_count"))
    keys.expect("attention.value_length", size)
    return size


def rotated_head_size(keys: Metadata) -> int:
    """For a family in which positions rotate the whole of every layer's heads."""
    if (size := head_size(keys)) % 2:
        raise keys.refusal("attention.key_length", f"positions rotate pairs of values, but a head has {size}")
    for key in ("rope.dimension_count", "rope.dimension_count_swa", "attention.key_length_swa"):
        keys.expect(key, size)
    return size


def rotated_share(keys: Metadata) -> dict[str, float]:
    """The item of `rope_parameters` that says how much of each head the positions rotate."""
    size = head_size(keys)
    if (rotated := keys.size("rope.dimension_count", size)) % 2 or rotated > size:
        raise keys.refusal("rope.dimension_count", f"it must be even, and at most a head's size, {size}")
    share = rotated / size
    return {"partial_rotary_factor": share if int(size * share) == rotated else (rotated + 0.5) / size}


def partial_rope_parameters(keys: Metadata) -> dict[str, Any]:
    return rope_parameters(keys) | rotated_share(keys)


def shared_rope_parameters(keys: Metadata) -> dict[str, Any]:
    """For a family whose layers with a sliding window must have the same angles as the others."""
    parameters = rope_parameters(keys)
    keys.expect("rope.freq_base_swa", parameters["rope_theta"])
    return parameters


def key_value_heads(keys: Metadata) -> int:
    heads = keys.size("attention.head_count")
    if heads % (count := keys.size("attention.head_count_kv", heads)):
        raise keys.refusal("attention.head_count_kv", f"it must divide the {heads} heads")
    return count


def marked_layers(keys: Metadata, list_key: str, period: Callable[[], int]) -> list[bool]:
    """A flag for each layer, from a list. Without one, all are set but the last of every `period()` layers."""
    if keys.is_list(list_key):
        return [bool(flag) for flag in keys.for_each_layer(list_key, layer_count(keys))]
    every = period()
    return [not every or (layer + 1) % every != 0 for layer in range(layer_count(keys))]


def window_kinds(keys: Metadata, usual_period: int) -> list[str]:
    """The setting `layer_types`, for a family in which some layers have a sliding window."""
    key = "attention.sliding_window_pattern"
    return [SLIDING if slides else FULL for slides in marked_layers(keys, key, lambda: keys.value(key, usual_period))]


def has_experts(keys: Metadata) -> bool:
    return bool(keys.value("expert_count", 0))


def used_experts(keys: Metadata) -> int:
    if (used := keys.size("expert_used_count")) > keys.size("expert_count"):
        raise keys.refusal("expert_used_count", "the model has fewer experts than that")
    return used


def expert_width(keys: Metadata) -> int:
    if keys.value("expert_feed_forward_length", 0):
        return keys.size("expert_feed_forward_length")
    return keys.size("expert_feed_forward_length", keys.value("feed_forward_length", 0) // used_experts(keys))


DECODER: dict[str, Setting] = {
    "max_position_embeddings": lambda keys: keys.size("context_length"),
    "hidden_size": lambda keys: keys.size("embedding_length"),
    "num_hidden_layers": layer_count,
    "num_attention_heads": lambda keys: keys.size("attention.head_count"),
    "num_key_value_heads": key_value_heads,
    "head_dim": rotated_head_size,
    "rms_norm_eps": lambda keys: keys.amount("attention.layer_norm_rms_epsilon"),
}
DENSE: dict[str, Setting] = {"intermediate_size": lambda keys: keys.size("feed_forward_length")}
MIXTURE: dict[str, Setting] = {
    "num_experts": lambda keys: keys.size("expert_count"),
    "num_experts_per_tok": used_experts,
    "moe_intermediate_size": expert_width,
}

ATTENTION_PARTS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
}
HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
MLP_PARTS = {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
FUSED_MLP_PARTS = {"ffn_gate_up": "mlp.gate_up_proj", "ffn_down": "mlp.down_proj"}
EXPERT_PARTS = {
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.gate_proj",
    "ffn_up_exps": "mlp.experts.up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
}
ATTENTION_BIAS = {"attention_bias": ("attn_q", "attn_k", "attn_v", "attn_output")}

# The plainest decoder, from which most records derive. It is no family itself.
PLAIN = Architecture(
    name="",
    model_type="",
    settings=DECODER | DENSE,
    outer_parts={"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"},
    layers="model.layers",
    layer_parts=ATTENTION_PARTS | MLP_PARTS,
    norm="rms",
    rotary="model.rotary_emb",
    gated_mlps=("mlp",),
)
