"""Phi-3, whose architecture the files of Phi-3.5 and Phi-4 have too."""

from dataclasses import replace

from qgen.models.architectures import common
from qgen.models.architectures.common import FUSED_MLP_PARTS, PLAIN
from qgen.models.metadata import Metadata
from qgen.models.positions import LONG_ROPE_FACTORS, long_rope_parameters, original_context


def _window(keys: Metadata) -> int | None:
    """It holds for every layer. Many files give one that is longer than the context."""
    context = keys.size("context_length")
    return window if (window := keys.size("attention.sliding_window", context)) < context else None


_PHI3 = replace(
    PLAIN,
    name="phi3",
    model_type="phi3",
    settings={
        **PLAIN.settings,
        "head_dim": common.head_size,
        "sliding_window": _window,
        "original_max_position_embeddings": original_context,
    },
    layer_parts={
        "attn_norm": "input_layernorm",
        "attn_qkv": "self_attn.qkv_proj",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        **FUSED_MLP_PARTS,
    },
    rotation=lambda keys: (
        long_rope_parameters(keys, keys.size("rope.dimension_count", common.head_size(keys)))
        | common.rotated_share(keys)
    ),
    gated_mlps=(),
    is_llama_like=True,
    renamed={"ffn_gate_up": "ffn_up"},
    spare=tuple(LONG_ROPE_FACTORS.values()),
)

FAMILIES = (_PHI3,)
