"""Llama, and the families whose files differ little from its own."""

from dataclasses import replace
from typing import Any

import numpy as np

from qgen.codegen.language.expressions import Array
from qgen.models.architectures import common
from qgen.models.architectures.common import ATTENTION_BIAS, ATTENTION_PARTS, EXPERT_PARTS, MLP_PARTS, PLAIN
from qgen.models.metadata import Metadata
from qgen.models.positions import tempered_rope_parameters


def _interleaved_halves(config: Any, count: int) -> Array:
    """The file has the two halves of each head interleaved."""
    return np.arange(count).reshape(-1, config.head_dim // 2, 2).swapaxes(1, 2).ravel()


def _granites_score_scale(keys: Metadata) -> float:
    """Its variants without rotation, and with inputs from pictures in later layers, are refused here too."""
    keys.expect("rope.scaling.finetuned", True)
    if any(layer >= 0 for layer in keys.items("deepstack_mapping", int)):
        raise keys.refusal("deepstack_mapping", "qgen loads only models of text")
    return keys.amount("attention.scale", common.rotated_head_size(keys) ** -0.5)


LLAMA = replace(  # Mistral's files have this architecture too
    PLAIN,
    name="llama",
    model_type="llama",
    is_llama_like=True,
    row_orders={"attn_q": _interleaved_halves, "attn_k": _interleaved_halves},
    bias_flags=ATTENTION_BIAS | {"mlp_bias": tuple(MLP_PARTS)},
)
_MIXTRAL = replace(
    LLAMA,
    model_type="mixtral",
    settings={
        **LLAMA.settings,
        "num_local_experts": lambda keys: keys.size("expert_count"),
        "num_experts_per_tok": common.used_experts,
    },
    layer_parts=ATTENTION_PARTS | EXPERT_PARTS,
    gated_mlps=(),
    experts="mlp.experts",
    fits=common.has_experts,
    bias_flags={},
)
_MISTRAL3 = replace(
    LLAMA,
    name="mistral3",
    model_type="ministral3",
    rotation=tempered_rope_parameters,
    bias_flags={},
)
_SMOLLM3 = replace(  # every fourth layer has no rotation, which is the default of both programs
    LLAMA, name="smollm3", model_type="smollm3"
)
_GRANITE = replace(
    LLAMA,
    name="granite",
    model_type="granite",
    settings={
        **LLAMA.settings,
        "embedding_multiplier": lambda keys: keys.amount("embedding_scale", 1.0),
        "attention_multiplier": _granites_score_scale,
        "residual_multiplier": lambda keys: keys.amount("residual_scale", 1.0),
        "logits_scaling": lambda keys: keys.amount("logit_scale", 1.0),
    },
    scales_residuals=True,
    step_settings={
        "embedding_scale": "embedding_multiplier",
        "result_scale": "residual_multiplier",
        "logit_divisor": "logits_scaling",
    },
)

FAMILIES = LLAMA, _MIXTRAL, _MISTRAL3, _SMOLLM3, _GRANITE
