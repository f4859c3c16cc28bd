"""Puts dense layers in the place of packed ones."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from qgen.codegen.errors import Error
from qgen.torch.hooks import move_hooks
from qgen.torch.layers import Embedding, Experts, Linear
from qgen.torch.mixtures import fill_experts, holds_experts
from qgen.torch.packed import Packed

PackedLayer = Linear | Embedding | Experts


def unpack_model(model: nn.Module) -> nn.Module:
    """Swaps each packed layer for the dense one that it stands for, in place, and returns the model.

    The dense weights are frozen, and have the model's dtype. Layers keep their hooks, and tied layers stay tied.
    """
    dense = dense_layers(model, (layer for layer in model.modules() if isinstance(layer, PackedLayer)))
    shared: dict[Packed, Any] = {}
    for old, new in dense.items():
        if isinstance(old, Linear | Embedding) and not isinstance(new, Conv1D):
            new.weight = shared.setdefault(old.packed, new.weight)
    swap_layers(model, dense)
    restore_ties(model)
    return dense.get(model, model)


def dense_layers(model: nn.Module, layers: Iterable[PackedLayer]) -> dict[nn.Module, nn.Module]:
    """For some of a model's layers. Each gets weights of its own, and the model is left as it is."""
    dense: dict[nn.Module, nn.Module] = {}
    shells: dict[nn.Module, nn.Module] = {}
    for layer in layers:
        if isinstance(layer, Experts):
            shells = shells or _empty_experts(model)
            dense[layer] = _dense_experts(layer, shells.get(layer))
        else:
            dense[layer] = layer.dense()
    return dense


def swap_layers(model: nn.Module, new: dict[nn.Module, nn.Module]) -> None:
    for old, layer in new.items():
        move_hooks(old, layer)
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child is not None and child in new:
                setattr(parent, name, new[child])
                if isinstance(new[child], Conv1D):
                    _tell_of_transposing(parent)


def _tell_of_transposing(parent: Any) -> None:
    """A PEFT adapter took the packed layer for an `nn.Linear`, but a Conv1D has its weights the other way round."""
    for part in parent.modules() if hasattr(parent, "base_layer") else ():
        if hasattr(part, "fan_in_fan_out"):
            part.fan_in_fan_out = True


def _empty_experts(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """Each transformers model is built again without memory, to get the classes that its packed experts replaced."""
    shells: dict[nn.Module, nn.Module] = {}
    for owner in (part for part in model.modules() if isinstance(part, PreTrainedModel)):
        names = {layer: name for name, layer in owner.named_modules() if isinstance(layer, Experts)}
        if names.keys() - shells.keys():
            with torch.device("meta"):
                rebuilt = dict(type(owner)(owner.config).named_modules())
            found = {layer: rebuilt.get(name.replace(".base_layer", "")) for layer, name in names.items()}
            shells |= {layer: shell for layer, shell in found.items() if shell and holds_experts(shell)}
    return shells


def _dense_experts(experts: Experts, shell: Any) -> Any:
    if shell is None:
        raise Error("packed experts can be made dense only within the transformers model whose experts they replace")
    fill_experts(shell, [packed.dequantize() for packed in (experts.gate, experts.up, experts.down)], experts.biases)
    shell.requires_grad_(False)
    return shell.train(experts.training)


def restore_ties(model: nn.Module) -> None:
    """A model whose layers shared packed weights called itself untied. Once they share a parameter, that is wrong."""
    for part in (part for part in model.modules() if isinstance(part, PreTrainedModel)):
        weights = getattr(part.get_output_embeddings(), "weight", None)
        if isinstance(weights, nn.Parameter) and weights is part.get_input_embeddings().weight:
            part.config.tie_word_embeddings = True
            part.all_tied_weights_keys = part.get_expanded_tied_weights_keys(all_submodels=True)
