"""Gives our layers to the models that diffusers loads from GGUF files."""

import warnings
from collections import defaultdict
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from qgen.codegen.errors import Error, MissingExtra
from qgen.codegen.format import format_with_id
from qgen.runtime.weights import shared_staging
from qgen.torch.hooks import check_hooks_can_move, move_hooks
from qgen.torch.layers import Linear
from qgen.torch.offloading import hidden_weights, mark_offloaded
from qgen.torch.packed import Packed, packed_in
from qgen.torch.patching import Method, around
from qgen.torch.unpacking import unpack_model

_GGUF = "diffusers.quantizers.gguf.utils"
_GROUPS = "diffusers.hooks.group_offloading"
_PIPELINES = "diffusers.pipelines.pipeline_utils", "diffusers.loaders.lora_pipeline"
_PACK_FIRST = "call pack_gguf_layers right after loading the model"


def pack_gguf_layers(model: nn.Module) -> nn.Module:
    """Swaps each `GGUFLinear` of a diffusers model for a packed layer with the same bytes, and returns the model.

    A matrix of plain floats becomes an `nn.Linear`. The layers are swapped in place and one at a time, so the model
    never takes much more memory than before. If anything is refused, the model is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"pack_gguf_layers takes a model, such as pipeline.transformer, not a {type(model).__name__}")
    if not find_spec("diffusers"):
        raise MissingExtra("pack_gguf_layers needs diffusers; install qgen with the extra [diffusers]")
    for module in _PIPELINES:  # their methods are wrapped when a layer is next built, and ours may be the last ones
        import_module(module)
    if import_module(_GROUPS)._is_group_offload_enabled(model):
        raise Error(f"group offloading holds on to the model's present weights; {_PACK_FIRST}")
    places = _places_of_gguf_layers(model)
    if not places and not packed_in(model):
        warnings.warn("the model has no quantized layer from a GGUF file, so nothing was packed", stacklevel=2)
    for names in places:
        _check(names[0], model.get_submodule(names[0]))
    with shared_staging():
        for names in places:
            old = model.get_submodule(names[0])
            move_hooks(old, new := _replacement(old))
            for name in names:
                if not name:
                    return new
                model.set_submodule(name, new)
    if hasattr(model, "_hf_hook"):  # accelerate is moving the model already
        mark_offloaded(model)
    return model


def _places_of_gguf_layers(model: nn.Module) -> list[list[str]]:
    """The names of each layer. Holding the layers themselves would keep their weights alive."""
    names: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, import_module(_GGUF).GGUFLinear):
            names[module].append(name)
    return list(names.values())


def _check(name: str, layer: Any) -> None:
    check_hooks_can_move(name, layer, _PACK_FIRST)
    if type(layer).forward is not import_module(_GGUF).GGUFLinear.forward:
        raise Error(f"layer {name} is a {type(layer).__name__}, whose `forward` a packed layer would lose")
    if not (layer.weight.is_cpu or layer.weight.is_cuda):
        raise Error(f"layer {name} is on the {layer.weight.device} device, and not on the CPU or a CUDA GPU")
    if not _holds_floats(layer) and not format_with_id(layer.weight.quant_type):
        raise Error(f"layer {name} is in {layer.weight.quant_type.name}, which qgen lacks")


def _holds_floats(layer: Any) -> bool:
    return not hasattr(layer.weight, "quant_type") or layer.weight.quant_type in import_module(_GGUF).UNQUANTIZED_TYPES


def _replacement(layer: Any) -> nn.Module:
    if _holds_floats(layer):
        weights = import_module(_GGUF).dequantize_gguf_tensor(layer.weight).to(layer.compute_dtype)
        new = nn.Linear(layer.in_features, layer.out_features, device="meta")
        new.weight = nn.Parameter(weights, requires_grad=False)
        new.bias = layer.bias
        if new.bias is not None:
            new.bias.data = new.bias.to(layer.compute_dtype)
    else:
        fmt = format_with_id(layer.weight.quant_type)
        assert fmt
        new = Linear(Packed(fmt, layer.weight.as_tensor().view(torch.uint8), dtype=layer.compute_dtype), layer.bias)
    return new.train(layer.training)


# ---- Where diffusers reads a layer's weights


@around("diffusers.loaders.lora_pipeline.FluxLoraLoaderMixin._maybe_expand_lora_state_dict")
def _widen_lora(widen: Method, _pipeline: object, transformer: nn.Module, lora_state_dict: Any) -> Any:
    """It looks up the shape of each adapted layer's weights in the state dict."""
    with hidden_weights([transformer]):
        state = transformer.state_dict()
    state |= {f"{name}.weight": part.weight for name, part in transformer.named_modules() if isinstance(part, Linear)}
    with patch.object(transformer, "state_dict", lambda: state):
        return widen(transformer, lora_state_dict)


@around("diffusers.loaders.lora_pipeline._maybe_dequantize_weight_for_expanded_lora")
def _weights_to_widen(dequantize: Method, model: nn.Module, module: nn.Module) -> Any:
    """A layer becomes dense when it gets a LoRA with more columns than it has, as in Flux's control adapters."""
    return module.packed.dequantize() if isinstance(module, Linear) else dequantize(model, module)


@around("diffusers.loaders.peft.PeftAdapterMixin.fuse_lora")
def _fuse_lora(fuse: Method, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Refuses before the first layer is changed."""
    if any(isinstance(getattr(part, "base_layer", None), Linear) for part in model.modules()):
        raise Error("a LoRA cannot be fused into packed weights; leave it unfused, or call qgen.torch.unpack_model")
    return fuse(model, *args, **kwargs)


@around("diffusers.quantizers.gguf.gguf_quantizer.GGUFQuantizer._dequantize")
def _dequantize_model(dequantize: Method, quantizer: object, model: nn.Module) -> Any:
    return dequantize(quantizer, unpack_model(model) if packed_in(model) else model)
