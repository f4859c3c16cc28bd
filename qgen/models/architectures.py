"""The families of models that qgen loads. One record holds all that is particular to a family."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gguf import Keys

from qgen.codegen.errors import Error
from qgen.gguf.file import GgufFile
from qgen.models.metadata import Metadata
from qgen.models.positions import rope_parameters, tempered_rope_parameters

# Reads one setting of a transformers configuration from the keys that start with the architecture's name.
Setting = Callable[[Metadata], Any]


@dataclass(frozen=True)
class Architecture:
    """A part of a model is known by its role, which is llama.cpp's name for its tensors, such as "attn_q".

    A layer has a part exactly if `layer_parts` has its role.
    """

    name: str  # the value of `general.architecture`
    model_type: str  # transformers' name for the family
    settings: Mapping[str, Setting]  # by their names in transformers' configuration

    outer_parts: Mapping[str, str]  # from a role outside the layers to the path of its module in the model
    layers: str  # the path of the list of layers
    layer_parts: Mapping[str, str]  # from a role to the path of its module in a layer
    norm: Literal["rms", "layer"]
    rotary: str | None = None  # the path of the module that gives the angles, if positions rotate q and k
    rotation: Setting = rope_parameters  # reads the setting of that name, if they do
    scales_residuals: bool = False  # whether a block's output gets a factor before it is added to the layer's input
    gated_mlps: tuple[str, ...] = ()  # the paths in a layer of blocks with `gate_proj`, `up_proj` and `down_proj`
    experts: str | None = None  # the path in a layer of the module that holds the parts `EXPERT_ROLES`
    is_llama_like: bool = False  # whether a layer computes what runtime/cuda/step/passes.py does with these parts

    interleaved: tuple[str, ...] = ()  # roles whose rows llama.cpp stores with the two halves of each head interleaved
    bias_flags: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # settings that say if roles have biases

    def parts(self, layer_count: int) -> Iterator[tuple[str, str]]:
        """Each part's stem, which is the name of its tensors without `.weight` or `.bias`, and its module's path."""
        yield from self.outer_parts.items()
        for layer in range(layer_count):
            for role, path in self.layer_parts.items():
                yield f"blk.{layer}.{role}", f"{self.layers}.{layer}.{path}"


EXPERT_ROLES = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


def _head_size(keys: Metadata) -> int:
    """Keys, values and the part of a head that positions rotate must all have this size."""
    size = keys.size("attention.key_length", keys.size("embedding_length") // keys.size("attention.head_count"))
    if size % 2:
        raise keys.refusal("attention.key_length", f"positions rotate pairs of values, but a head has {size}")
    keys.expect("attention.value_length", size)
    keys.expect("rope.dimension_count", size)
    return size


def _key_value_heads(keys: Metadata) -> int:
    heads = keys.size("attention.head_count")
    if heads % (count := keys.size("attention.head_count_kv", heads)):
        raise keys.refusal("attention.head_count_kv", f"it must divide the {heads} heads")
    return count


def _used_experts(keys: Metadata) -> int:
    if (used := keys.size("expert_used_count")) > keys.size("expert_count"):
        raise keys.refusal("expert_used_count", "the model has fewer experts than that")
    return used


def _expert_width(keys: Metadata) -> int:
    shared_out = keys.value("feed_forward_length", 0) // _used_experts(keys)
    return keys.size("expert_feed_forward_length", shared_out)


def _granites_score_scale(keys: Metadata) -> float:
    """Its variants without rotation, and with inputs from pictures in later layers, are refused here too."""
    keys.expect("rope.scaling.finetuned", True)
    if any(layer >= 0 for layer in keys.items("deepstack_mapping", int)):
        raise keys.refusal("deepstack_mapping", "qgen loads only models of text")
    return keys.amount("attention.scale", _head_size(keys) ** -0.5)


_DECODER: dict[str, Setting] = {
    "max_position_embeddings": lambda keys: keys.size("context_length"),
    "hidden_size": lambda keys: keys.size("embedding_length"),
    "num_hidden_layers": lambda keys: keys.size("block_count"),
    "num_attention_heads": lambda keys: keys.size("attention.head_count"),
    "num_key_value_heads": _key_value_heads,
    "head_dim": _head_size,
    "rms_norm_eps": lambda keys: keys.amount("attention.layer_norm_rms_epsilon"),
}
_MIXTURE: dict[str, Setting] = {
    "intermediate_size": lambda keys: keys.size("feed_forward_length", _expert_width(keys)),
    "num_experts": lambda keys: keys.size("expert_count"),
    "num_experts_per_tok": _used_experts,
    "moe_intermediate_size": _expert_width,
}

_ATTENTION_PARTS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_MLP_PARTS = {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
_EXPERT_PARTS = {
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.gate_proj",
    "ffn_up_exps": "mlp.experts.up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
}
_SHARED_EXPERT_PARTS = {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_ATTENTION_BIAS = {"attention_bias": ("attn_q", "attn_k", "attn_v", "attn_output")}

_QWEN2 = Architecture(
    name="qwen2",
    model_type="qwen2",
    settings=_DECODER | {"intermediate_size": lambda keys: keys.size("feed_forward_length")},
    outer_parts={"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"},
    layers="model.layers",
    layer_parts=_ATTENTION_PARTS | _MLP_PARTS,
    norm="rms",
    rotary="model.rotary_emb",
    gated_mlps=("mlp",),
    is_llama_like=True,
)
_LLAMA = replace(  # Mistral's files have this architecture too
    _QWEN2,
    name="llama",
    model_type="llama",
    interleaved=("attn_q", "attn_k"),
    bias_flags=_ATTENTION_BIAS | {"mlp_bias": tuple(_MLP_PARTS)},
)
_MIXTRAL = replace(
    _LLAMA,
    model_type="mixtral",
    settings={
        **_LLAMA.settings,
        "num_local_experts": lambda keys: keys.size("expert_count"),
        "num_experts_per_tok": _used_experts,
    },
    layer_parts=_ATTENTION_PARTS | _EXPERT_PARTS,
    gated_mlps=(),
    experts="mlp.experts",
    bias_flags={},
)
_MISTRAL3 = replace(
    _LLAMA,
    name="mistral3",
    model_type="ministral3",
    rotation=tempered_rope_parameters,
    is_llama_like=False,
    bias_flags={},
)
_SMOLLM3 = replace(  # every fourth layer has no rotation, which is the default of both programs
    _LLAMA, name="smollm3", model_type="smollm3", is_llama_like=False
)
_GRANITE = replace(
    _LLAMA,
    name="granite",
    model_type="granite",
    settings={
        **_LLAMA.settings,
        "embedding_multiplier": lambda keys: keys.amount("embedding_scale", 1.0),
        "attention_multiplier": _granites_score_scale,
        "residual_multiplier": lambda keys: keys.amount("residual_scale", 1.0),
        "logits_scaling": lambda keys: keys.amount("logit_scale", 1.0),
    },
    scales_residuals=True,
    is_llama_like=False,
)
_QWEN3 = replace(
    _QWEN2,
    name="qwen3",
    model_type="qwen3",
    layer_parts=_ATTENTION_PARTS | _HEAD_NORMS | _MLP_PARTS,
    bias_flags=_ATTENTION_BIAS,
)
_QWEN2_MOE = replace(
    _QWEN2,
    name="qwen2moe",
    model_type="qwen2_moe",
    settings={
        **_DECODER,
        **_MIXTURE,
        "norm_topk_prob": lambda keys: False,
        "shared_expert_intermediate_size": lambda keys: keys.size(
            "expert_shared_feed_forward_length", keys.get("feed_forward_length", int)
        ),
    },
    layer_parts=_ATTENTION_PARTS | _EXPERT_PARTS | _SHARED_EXPERT_PARTS,
    gated_mlps=("mlp.shared_expert",),
    experts="mlp.experts",
)
_QWEN3_MOE = replace(
    _QWEN3,
    name="qwen3moe",
    model_type="qwen3_moe",
    settings=_DECODER | _MIXTURE | {"norm_topk_prob": lambda keys: True},
    layer_parts=_ATTENTION_PARTS | _HEAD_NORMS | _EXPERT_PARTS,
    gated_mlps=(),
    experts="mlp.experts",
)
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

ARCHITECTURES = (_LLAMA, _MIXTRAL, _MISTRAL3, _SMOLLM3, _GRANITE, _QWEN2, _QWEN3, _QWEN2_MOE, _QWEN3_MOE, _GPT2)
# transformers has a class of its own for Mistral's older models, which `quantize_model` may be given.
BY_MODEL_TYPE = {family.model_type: family for family in ARCHITECTURES} | {"mistral": _LLAMA}


def architecture_of(file: GgufFile) -> Architecture:
    """Two records may have the same name, if just one of them has experts."""
    keys = Metadata(file)
    name = keys.get(Keys.General.ARCHITECTURE, str)
    if not (named := [family for family in ARCHITECTURES if family.name == name]):
        names = ", ".join(dict.fromkeys(family.name for family in ARCHITECTURES))
        raise Error(f"{file.paths[0]} has the architecture {name!r}; qgen loads {names}")
    has_experts = bool(keys.value(f"{name}.expert_count", 0))
    return next((family for family in named if bool(family.experts) == has_experts), named[0])
