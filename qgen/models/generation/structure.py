"""Describes a transformers model to the fused step, if that computes the same as the model's own forward pass."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from qgen.codegen.arguments import MAX_EXPERTS
from qgen.codegen.targets.cuda.step_kernels import MAX_VOCABULARY
from qgen.models.architectures import BY_MODEL_TYPE
from qgen.models.generation.places import Nowhere, Unfit
from qgen.runtime.arrays import type_name
from qgen.runtime.cuda.step import transformer as step
from qgen.torch.dense_output import DenseOutputLayer
from qgen.torch.layers import Embedding, Experts, GatedMlp, Linear, OutputLayer
from qgen.torch.packed import Packed

_OURS = (Packed, Linear, OutputLayer, DenseOutputLayer, Embedding, Experts, GatedMlp)
_TORCHS = (nn.ModuleList, nn.Embedding, nn.Linear, nn.SiLU)
_ATTENTIONS = ("sdpa", "eager", "flex_attention", "flash_attention_2", "flash_attention_3")
_WINDOWED_THROUGHOUT = ("mistral", "mixtral", "qwen3_moe")  # these read `sliding_window` without `layer_types`
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Structure:
    """`transformer` is valid while this object and the model's tensors live. Raises `Unfit`."""

    def __init__(self, model: Any, place: Nowhere) -> None:
        family = BY_MODEL_TYPE.get(model.config.model_type)
        if not family or not family.is_llama_like or not family.rotary:
            raise Unfit(f"its architecture, {model.config.model_type}, is not of Llama's kind")
        self._family, self._config, self._place, self._dtype = family, model.config, place, model.dtype
        self._check_classes(model)
        outer = {role: model.get_submodule(path) for role, path in family.outer_parts.items()}
        layers, rotary = model.get_submodule(family.layers), model.get_submodule(family.rotary)
        self._frequencies, attention = rotary.inv_freq.float(), layers[0].self_attn
        if rotary.rope_type in ("dynamic", "longrope") or 2 * len(self._frequencies) != attention.head_dim:
            raise Unfit("its rotation changes with the length, or leaves part of a head out")
        if self._dtype not in _FLOATS or outer["output"].bias is not None or outer["token_embd"].max_norm:
            raise Unfit("its dtype is too wide, its output layer has a bias, or its embedding has a max_norm")
        if self._config._attn_implementation not in _ATTENTIONS or not getattr(self._config, "is_causal", True):
            raise Unfit("its attention is of another kind")
        if len(layers) != self._config.num_hidden_layers:
            raise Unfit("its configuration has another number of layers")
        self._eps, self._scale = outer["output_norm"].variance_epsilon, attention.scaling
        self.transformer = step.Transformer(
            embedding=self._matrix(outer["token_embd"]),
            layers=tuple(self._layer(number, layer) for number, layer in enumerate(layers)),
            output_norm=self._array(outer["output_norm"].weight),
            output=self._matrix(outer["output"]),
            heads=self._config.num_attention_heads,
            key_heads=self._config.num_key_value_heads,
            head_size=attention.head_dim,
            frequencies=place.array(self._frequencies),
            turn_factor=float(rotary.attention_scaling),
            score_scale=self._scale,
            eps=self._eps,
            dtype=type_name(self._dtype),
        )
        if attention.head_dim > step.MAX_HEAD_SIZE or self.transformer.vocabulary > MAX_VOCABULARY:
            raise Unfit("its heads or its vocabulary are too large")

    def _check_classes(self, model: Any) -> None:
        home = f"transformers.models.{self._config.model_type}."
        for kind in dict.fromkeys(type(module) for module in model.modules()):
            if kind not in (*_OURS, *_TORCHS, SiLUActivation) and not kind.__module__.startswith(home):
                raise Unfit(f"it holds a {kind.__name__}")
            if not inspect.unwrap(kind.forward).__module__.startswith((kind.__module__, "torch.nn.")):
                raise Unfit(f"the forward method of {kind.__name__} has been replaced")
        if any(module.activation != "silu" for module in model.modules() if isinstance(module, Experts | GatedMlp)):
            raise Unfit("its activation is not SiLU")

    def _layer(self, number: int, layer: Any) -> step.Layer:
        paths = self._family.layer_parts
        try:
            parts: dict[str, Any] = {
                role: layer.get_submodule(path) for role, path in paths.items() if "_exps" not in role
            }
        except AttributeError:
            raise Unfit(f"layer {number} is not like its family's") from None
        norms = {role: self._array(parts[role].weight) for role in parts if role.endswith("_norm")}
        if any(parts[role].variance_epsilon != self._eps for role in norms) or layer.self_attn.scaling != self._scale:
            raise Unfit("its norms or its attention scales differ")
        kinds = getattr(self._config, "layer_types", None)
        is_sliding = kinds[number] == "sliding_attention" if kinds else self._config.model_type in _WINDOWED_THROUGHOUT
        return step.Layer(
            attention_norm=norms["attn_norm"],
            q=self._linear(parts["attn_q"]),
            k=self._linear(parts["attn_k"]),
            v=self._linear(parts["attn_v"]),
            out=self._linear(parts["attn_output"]),
            q_norm=norms.get("attn_q_norm"),
            k_norm=norms.get("attn_k_norm"),
            window=self._config.sliding_window if is_sliding else None,
            feed_forward_norm=norms["ffn_norm"],
            feed_forward=None if self._family.experts else self._feed_forward(parts, ""),
            mixtures=tuple(self._mixtures(parts, layer.get_submodule(self._family.experts)))
            if self._family.experts
            else (),
        )

    def _feed_forward(self, parts: dict[str, Any], suffix: str) -> step.FeedForward:
        return step.FeedForward(*(self._linear(parts[f"ffn_{name}{suffix}"]) for name in ("gate", "up", "down")))

    def _mixtures(self, parts: dict[str, Any], experts: Any) -> Iterator[step.Mixture]:
        if type(experts) is not Experts or experts.num_experts > MAX_EXPERTS:
            raise Unfit("its experts are not quantized")
        stacks = (step.Linear(self._place.tiles(packed)) for packed in (experts.gate, experts.up, experts.down))
        weighting = "softmax_of_chosen" if getattr(parts["ffn_gate_inp"], "norm_topk_prob", True) else "softmax"
        router, top_k = self._router(parts["ffn_gate_inp"]), parts["ffn_gate_inp"].top_k
        yield step.Mixture(router, step.FeedForward(*stacks), top_k, weighting)
        if "ffn_gate_inp_shexp" in parts:
            shared = self._feed_forward(parts, "_shexp")
            if any(linear.bias for linear in shared):
                raise Unfit("its shared expert has a bias")
            stacks = (step.Linear(weights._replace(shape=(1, *weights.shape))) for weights, _ in shared)
            yield step.Mixture(self._router(parts["ffn_gate_inp_shexp"]), step.FeedForward(*stacks), 1, "sigmoid")

    def _router(self, module: Any) -> step.Array:
        if isinstance(module, Linear) or getattr(module, "bias", None) is not None:
            raise Unfit("a router is quantized, or has a bias")
        return self._array(module.weight)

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
