"""Describes a transformers model to the fused step, if that computes the same as the model's own forward pass."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import starmap, zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh, SiLUActivation

from qgen.codegen.arguments import MAX_EXPERTS
from qgen.codegen.lowering.tile import TILE_ROWS
from qgen.codegen.targets.cuda.step_kernels import MAX_VOCABULARY
from qgen.models.architectures import BY_MODEL_TYPE, EXPERT_ROLES
from qgen.models.generation.places import Nowhere, Unfit
from qgen.models.generation.rotations import Rotations
from qgen.runtime.arrays import type_name
from qgen.runtime.cuda.step import transformer as step
from qgen.torch.dense_output import DenseOutputLayer
from qgen.torch.layers import Embedding, Experts, GatedMlp, Linear, OutputLayer, ScaledEmbedding
from qgen.torch.packed import Packed

_OURS = (Packed, Linear, OutputLayer, DenseOutputLayer, Embedding, ScaledEmbedding, Experts, GatedMlp)
_TORCHS = (nn.ModuleList, nn.Embedding, nn.Linear, nn.Dropout)
_ACTIVATIONS: dict[type, str] = {nn.SiLU: "silu", SiLUActivation: "silu", GELUTanh: "gelu_tanh"}
_ATTENTIONS = ("sdpa", "eager", "flex_attention", "flash_attention_2", "flash_attention_3")
_WINDOWED_THROUGHOUT = ("mistral", "ministral3", "mixtral", "phi3", "qwen3_moe")  # these have no `layer_types`
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Structure:
    """`transformer` is valid while this object and the model's tensors live. Raises `Unfit`.

    A text of more than `most_short_positions`, if that is set, needs `long_transformer` from its start.
    """

    def __init__(self, model: Any, place: Nowhere) -> None:
        family = BY_MODEL_TYPE.get(model.config.model_type)
        if not family or not family.is_llama_like or not family.rotary:
            raise Unfit(f"its architecture, {model.config.model_type}, is not of Llama's kind")
        self._family, self._config, self._place, self._dtype = family, model.config, place, model.dtype
        self._check_classes(model)
        outer = {role: model.get_submodule(path) for role, path in family.outer_parts.items()}
        layers = model.get_submodule(family.layers)
        self._check_settings(outer, layers)
        self._rotations, attention = Rotations(model.get_submodule(family.rotary), place), layers[0].self_attn
        self._eps, self._scale = _eps_of(outer["output_norm"]), attention.scaling
        numbers = {name: getattr(self._config, setting) or 0 for name, setting in family.step_settings.items()}
        if family.scales_embedding:
            numbers["embedding_scale"] = float(outer["token_embd"].embed_scale)
        self.transformer = self.long_transformer = step.Transformer(
            embedding=self._matrix(outer["token_embd"]),
            layers=tuple(self._layer(number, layer) for number, layer in enumerate(layers)),
            output_norm=self._array(outer["output_norm"].weight),
            output=self._matrix(outer["output"]),
            heads=self._config.num_attention_heads,
            key_heads=self._config.num_key_value_heads,
            head_size=attention.head_dim,
            score_scale=self._scale,
            eps=self._eps,
            dtype=type_name(self._dtype),
            gain_offset=bool(family.gains_less_one),
            **numbers,
        )
        if attention.head_dim > step.MAX_HEAD_SIZE or self.transformer.vocabulary > MAX_VOCABULARY:
            raise Unfit("its heads or its vocabulary are too large")
        self.most_short_positions = self._rotations.most_short_positions
        if self.most_short_positions:
            rotation = self._rotations.of(attention, None, is_long=True)
            long_layers = tuple(replace(layer, rotation=rotation) for layer in self.transformer.layers)
            self.long_transformer = replace(self.transformer, layers=long_layers)

    def _check_classes(self, model: Any) -> None:
        home = type(self._config).__module__.rpartition(".")[0] + "."
        for kind in dict.fromkeys(type(module) for module in model.modules()):
            is_the_familys = home.startswith("transformers.models.") and kind.__module__.startswith(home)
            if kind not in (*_OURS, *_TORCHS, *_ACTIVATIONS) and not is_the_familys:
                raise Unfit(f"it holds a {kind.__name__}")
            if not inspect.unwrap(kind.forward).__module__.startswith((kind.__module__, "torch.nn.")):
                raise Unfit(f"the forward method of {kind.__name__} has been replaced")

    def _check_settings(self, outer: dict[str, Any], layers: Any) -> None:
        if self._dtype not in _FLOATS or outer["output"].bias is not None or outer["token_embd"].max_norm:
            raise Unfit("its dtype is too wide, its output layer has a bias, or its embedding has a max_norm")
        is_causal = getattr(self._config, "is_causal", True) and all(layer.self_attn.is_causal for layer in layers)
        if self._config._attn_implementation not in _ATTENTIONS or not is_causal:
            raise Unfit("its attention is of another kind")
        if len(layers) != self._config.num_hidden_layers:
            raise Unfit("its configuration has another number of layers")

    def _layer(self, number: int, layer: Any) -> step.Layer:
        family = self._family
        try:
            paths = {role: path for role, path in family.layer_parts.items() if role not in EXPERT_ROLES}
            parts: dict[str, Any] = {role: layer.get_submodule(path) for role, path in paths.items()}
        except AttributeError:
            raise Unfit(f"layer {number} is not like its family's") from None
        norms = {role: self._array(parts[role].weight) for role in parts if role.endswith("_norm")}
        if any(_eps_of(parts[role]) != self._eps for role in norms) or layer.self_attn.scaling != self._scale:
            raise Unfit("its norms or its attention scales differ")
        kind = kinds[number] if (kinds := getattr(self._config, "layer_types", None)) else None
        is_sliding = kind == "sliding_attention" if kind else self._config.model_type in _WINDOWED_THROUGHOUT
        heads = self._config.num_attention_heads, *[self._config.num_key_value_heads] * 2
        q, k, v = self._linears(parts, "attn_qkv", ("attn_q", "attn_k", "attn_v"), shares=heads)
        sinks = family.layer_values.get("attn_sinks.weight")
        return step.Layer(
            attention_norm=norms["attn_norm"],
            q=q,
            k=k,
            v=v,
            out=self._linear(parts["attn_output"]),
            q_norm=norms.get("attn_q_norm"),
            k_norm=norms.get("attn_k_norm"),
            rotation=self._rotations.of(layer.self_attn, kind, is_long=False),
            window=self._config.sliding_window if is_sliding else None,
            sinks=self._array(layer.get_parameter(sinks)) if sinks else None,
            attention_result_norm=norms.get("post_attention_norm"),
            feed_forward_norm=norms["ffn_norm"],
            feed_forward=None if family.experts else self._feed_forward(layer, parts, ""),
            feed_forward_result_norm=norms.get("post_ffw_norm"),
            mixtures=tuple(self._mixtures(layer, parts)) if family.experts else (),
        )

    def _feed_forward(self, layer: Any, parts: dict[str, Any], suffix: str) -> step.FeedForward:
        block = layer.get_submodule(self._family.layer_parts[f"ffn_down{suffix}"].rpartition(".")[0])
        gate, up = self._linears(parts, f"ffn_gate_up{suffix}", (f"ffn_gate{suffix}", f"ffn_up{suffix}"), shares=(1, 1))
        activations = [_ACTIVATIONS[type(child)] for child in block.children() if type(child) in _ACTIVATIONS]
        if not (activation := block.activation if isinstance(block, GatedMlp) else next(iter(activations), None)):
            raise Unfit("its activation is of another kind")
        return step.FeedForward(gate, up, self._linear(parts[f"ffn_down{suffix}"]), activation)

    def _mixtures(self, layer: Any, parts: dict[str, Any]) -> Iterator[step.Mixture]:
        experts, router = layer.get_submodule(self._family.experts), parts["ffn_gate_inp"]
        if type(experts) is not Experts or experts.num_experts > MAX_EXPERTS:
            raise Unfit("its experts are not quantized")
        stacks = (self._place.tiles(packed) for packed in (experts.gate, experts.up, experts.down))
        gate, up, down = starmap(step.Linear, zip_longest(stacks, map(self._array, experts.biases)))
        weighting = "softmax_of_chosen" if getattr(router, "norm_topk_prob", True) else "softmax"
        yield self._mixture(router, step.FeedForward(gate, up, down, experts.activation), router.top_k, weighting)
        if "ffn_gate_inp_shexp" in parts:
            shared = self._feed_forward(layer, parts, "_shexp")
            if any(linear.bias for linear in shared[:3]):
                raise Unfit("its shared expert has a bias")
            gate, up, down = (step.Linear(weights._replace(shape=(1, *weights.shape))) for weights, _ in shared[:3])
            yield self._mixture(parts["ffn_gate_inp_shexp"], shared._replace(gate=gate, up=up, down=down), 1, "sigmoid")

    def _mixture(self, router: Any, experts: step.FeedForward, top_k: int, weighting: str) -> step.Mixture:
        if isinstance(router, Linear):
            raise Unfit("a router is quantized")
        bias = None if getattr(router, "bias", None) is None else self._array(router.bias)
        return step.Mixture(self._array(router.weight), experts, top_k, weighting, bias)

    def _linears(
        self, parts: dict[str, Any], joined: str, roles: Sequence[str], shares: Sequence[int]
    ) -> list[step.Linear]:
        """Those of the roles. A family may have them as one matrix instead, with their rows in these proportions."""
        if joined not in parts:
            return [self._linear(parts[role]) for role in roles]
        weights, bias = self._linear(parts[joined])
        rows = [weights.shape[0] * share // sum(shares) for share in shares]
        if bias or any(count % TILE_ROWS for count in rows):
            raise Unfit(f"a joined matrix has a bias, or a part whose rows are no multiple of {TILE_ROWS}")
        return [step.Linear(part) for part in weights.cut(rows)]

    def _linear(self, module: Any) -> step.Linear:
        if type(module) is not Linear:
            raise Unfit("a matrix of its layers is not quantized")
        return step.Linear(self._place.tiles(module.packed), None if module.bias is None else self._array(module.bias))

    def _matrix(self, module: Any) -> step.Tiles | step.Array:
        return (
            self._place.tiles(module.packed) if isinstance(module, Linear | Embedding) else self._array(module.weight)
        )

    def _array(self, tensor: Tensor) -> step.Array:
        if tensor.dtype != self._dtype:
            raise Unfit("its parameters have several dtypes")
        return self._place.array(tensor)


def _eps_of(norm: Any) -> float:
    """transformers has two names for it."""
    return float(norm.eps if "eps" in vars(norm) else norm.variance_epsilon)
