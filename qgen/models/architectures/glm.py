"""GLM-4, and GLM-4.5 and its successors, which have experts."""

from dataclasses import replace
from typing import Any

from qgen.models.architectures import common, deepseek
from qgen.models.architectures.common import (
    ATTENTION_BIAS,
    ATTENTION_PARTS,
    DECODER,
    FUSED_MLP_PARTS,
    HEAD_NORMS,
    PLAIN,
)
from qgen.models.metadata import Metadata


def _rope_parameters(keys: Metadata) -> dict[str, Any]:
    """The files of its models for pictures have sections, and the rows of q and k in another order."""
    if any(keys.items("rope.dimension_sections", int)):
        raise keys.refusal("rope.dimension_sections", "qgen loads only models of text")
    return common.partial_rope_parameters(keys)


_GLM4 = replace(
    PLAIN,
    name="glm4",
    model_type="glm4",
    settings={**PLAIN.settings, "head_dim": common.head_size},
    layer_parts={
        **ATTENTION_PARTS,
        **FUSED_MLP_PARTS,
        "post_attention_norm": "post_self_attn_layernorm",
        "post_ffw_norm": "post_mlp_layernorm",
    },
    rotation=_rope_parameters,
    gated_mlps=(),
    renamed={"ffn_gate_up": "ffn_up"},
    bias_flags=ATTENTION_BIAS,
    has_draft_layers=True,
)
_GLM4_MOE = replace(
    _GLM4,
    name="glm4moe",
    model_type="glm4_moe",
    settings={
        **DECODER,
        **deepseek.GROUPED_MIXTURE,
        "head_dim": common.head_size,
        "norm_topk_prob": deepseek.normalizes_sigmoids,
        "use_qk_norm": lambda keys: "blk.0.attn_q_norm.weight" in keys.file,
    },
    layer_parts=ATTENTION_PARTS | HEAD_NORMS | deepseek.GROUPED_MIXTURE_PARTS,
    layer_values=deepseek.CHOICE_BIAS,
    rotation=common.partial_rope_parameters,  # any sections for pictures all have the same position in a text
    gated_mlps=("mlp", "mlp.shared_experts"),
    experts="mlp.experts",
    renamed={"ffn_norm": "post_attention_norm"},
)

FAMILIES = _GLM4, _GLM4_MOE
