"""DeepSeek V2 and V3, which share one architecture in GGUF. Their keys and values come from one short vector."""

from dataclasses import replace
from typing import Any

from gguf import ExpertGatingFuncType

from qgen.models.architectures import common
from qgen.models.architectures.common import DECODER, DENSE, EXPERT_PARTS, MLP_PARTS, PLAIN
from qgen.models.architectures.record import Setting
from qgen.models.metadata import Metadata
from qgen.models.positions import damped_rope_parameters

# ---- The experts, which GLM-4 has too. The first layers are dense, and the others also have a shared expert.


def _groups(keys: Metadata) -> int:
    count, experts = keys.size("expert_group_count", 1), keys.size("expert_count")
    if experts % count or experts < 2 * count:
        raise keys.refusal("expert_group_count", f"it must divide the {experts} experts into groups of two or more")
    return count


def _used_groups(keys: Metadata) -> int:
    if (count := _groups(keys)) == 1:
        return 1
    used = keys.size("expert_group_used_count")
    if used > count or used * keys.size("expert_count") // count < common.used_experts(keys):
        raise keys.refusal("expert_group_used_count", "so many groups must exist, and hold a token's experts")
    return used


def normalizes_sigmoids(keys: Metadata) -> bool:
    keys.expect("expert_gating_func", ExpertGatingFuncType.SIGMOID.value, 0)
    return keys.value("expert_weights_norm", False)


GROUPED_MIXTURE: dict[str, Setting] = {
    **DENSE,
    "first_k_dense_replace": lambda keys: keys.value("leading_dense_block_count", 0),
    "n_routed_experts": lambda keys: keys.size("expert_count"),
    "n_shared_experts": lambda keys: keys.size("expert_shared_count"),
    "num_experts_per_tok": common.used_experts,
    "moe_intermediate_size": common.expert_width,
    "routed_scaling_factor": lambda keys: keys.amount("expert_weights_scale", 1.0),
    "n_group": _groups,
    "topk_group": _used_groups,
}
GROUPED_MIXTURE_PARTS = {
    **MLP_PARTS,
    **EXPERT_PARTS,
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_experts.down_proj",
}
CHOICE_BIAS = {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"}


# ---- The attention


def _head_size(keys: Metadata, kind: str) -> int:
    """Earlier files have no key that ends in `_mla`. In later ones, the plain key is the size of the short vector."""
    return keys.size(f"attention.{kind}_length_mla", keys.get(f"attention.{kind}_length", int))


def _rotated_size(keys: Metadata) -> int:
    if (size := keys.size("rope.dimension_count")) % 2 or size >= _head_size(keys, "key"):
        raise keys.refusal("rope.dimension_count", "it must be even, and less than the size of a head's keys")
    return size


def _rope_parameters(keys: Metadata) -> dict[str, Any]:
    keys.expect("attention.temperature_scale", 0)
    keys.expect("rope.scaling.attn_factor", 1)
    return damped_rope_parameters(keys)


def _softmax_choice(keys: Metadata) -> str:
    keys.expect("expert_gating_func", ExpertGatingFuncType.SOFTMAX.value, 0)
    keys.expect("expert_weights_norm", False)
    return "greedy" if _groups(keys) == 1 else "group_limited_greedy"


def _has_sigmoids(keys: Metadata) -> bool:
    """Some files do not say, but only such routers have a bias."""
    if function := keys.value("expert_gating_func", 0):
        return function == ExpertGatingFuncType.SIGMOID
    return any(name.endswith(tuple(CHOICE_BIAS)) for name in keys.file)


_SETTINGS: dict[str, Setting] = {
    **DECODER,
    **GROUPED_MIXTURE,
    "num_key_value_heads": DECODER["num_attention_heads"],
    "q_lora_rank": lambda keys: keys.size("attention.q_lora_rank") if keys.value("attention.q_lora_rank", 0) else None,
    "kv_lora_rank": lambda keys: keys.size("attention.kv_lora_rank"),
    "head_dim": _rotated_size,
    "qk_rope_head_dim": _rotated_size,
    "qk_nope_head_dim": lambda keys: _head_size(keys, "key") - _rotated_size(keys),
    "v_head_dim": lambda keys: _head_size(keys, "value"),
}
_V2 = replace(
    PLAIN,
    name="deepseek2",
    runs_in_older_vllm=False,  # which has latent attention only on a GPU, where that has not been checked
    model_type="deepseek_v2",
    settings=_SETTINGS | {"topk_method": _softmax_choice},
    layer_parts={
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_q_a": "self_attn.q_a_proj",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_kv_b": "self_attn.kv_b_proj",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        **GROUPED_MIXTURE_PARTS,
    },
    rotation=_rope_parameters,
    gated_mlps=("mlp", "mlp.shared_experts"),
    experts="mlp.experts",
    has_draft_layers=True,
)
_V3 = replace(
    _V2,
    model_type="deepseek_v3",
    settings=_SETTINGS | {"norm_topk_prob": normalizes_sigmoids},
    layer_values=CHOICE_BIAS,
    vllm_settings={"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    fits=_has_sigmoids,
)

FAMILIES = _V2, _V3
