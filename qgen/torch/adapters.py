"""Makes PEFT treat packed layers as it treats the dense ones that they stand for, so that adapters fit both."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from qgen.codegen.errors import Error
from qgen.torch.identity import format_of
from qgen.torch.layers import Embedding, Experts, Linear, LowRank
from qgen.torch.packed import Packed, packed_in
from qgen.torch.patching import Method, around
from qgen.torch.stand_in import StandIn
from qgen.torch.unpacking import PackedLayer, dense_layers, restore_ties, swap_layers

# ---- Adding an adapter


@around("peft.tuners.tuners_utils.BaseTuner.inject_adapter")
def _inject_adapter(inject: Method, tuner: object, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with _named_weights(model), ExitStack() as restore:
        for part in model.modules():
            if isinstance(part, PreTrainedModel) and packed_in(part):
                _follow_upcast(part)
                _declare_tie(part, restore)
        return inject(tuner, model, *args, **kwargs)


@around("peft.peft_model.PeftModel._setup_prompt_encoder")
def _add_prompt(add: Method, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """PEFT takes the first parameter with a row for each token to be the embedding."""
    with _named_weights(model):
        return add(model, *args, **kwargs)


def _dense_names(model: nn.Module) -> Iterator[tuple[nn.Module, str, Packed]]:
    """Each packed layer, with the name of each parameter that it stands for."""
    for layer in model.modules():
        if isinstance(layer, Experts):
            yield from ((layer, "gate_up_proj", layer.up), (layer, "down_proj", layer.down))
        elif isinstance(layer, Linear | Embedding):
            yield layer, "weight", layer.packed


@contextmanager
def _named_weights(model: nn.Module) -> Iterator[None]:
    """PEFT finds its targets by the names of parameters, so while it looks, each layer has empty ones."""
    for layer, name, packed in _dense_names(model):
        layer._parameters[name] = nn.Parameter(packed.like.new_empty(packed.shape[0], 0), requires_grad=False)
    try:
        yield
    finally:
        for layer, name, _ in _dense_names(model):  # PEFT may have copied layers meanwhile
            layer._parameters.pop(name, None)


def _follow_upcast(model: nn.Module) -> None:
    """`prepare_model_for_kbit_training` casts only parameters, and the new layers must have their dtype."""
    if {parameter.dtype for parameter in model.parameters() if parameter.numel()} == {torch.float32}:
        for packed in packed_in(model):
            packed.float()


def _declare_tie(model: Any, restore: ExitStack) -> None:
    """A model whose output layer shares the packed embedding calls itself untied, lest transformers tie it again."""
    output = model.get_output_embeddings()
    shared = packed_in(output) if isinstance(output, nn.Module) else set()
    if any(isinstance(layer, Embedding) and layer.packed in shared for layer in model.modules()):
        restore.callback(setattr, model.config, "tie_word_embeddings", model.config.tie_word_embeddings)
        model.config.tie_word_embeddings = True


# ---- Modules that train in full


@around("peft.utils.other.ModulesToSaveWrapper.update")
@around("peft.tuners.ln_tuning.layer.LNTuningLayer.update_layer")
def _copy_for_training(copy: Method, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """These wrappers train a copy of their module, so that copy is made dense."""
    if any(isinstance(layer, Experts) for layer in wrapper.modules()):
        raise Error("packed experts cannot be trained in full; give them a LoRA adapter, or leave them dense")
    copy(wrapper, *args, **kwargs)
    for copies in map(wrapper.get_submodule, wrapper.adapter_layer_names):
        for name, layer in list(copies.named_modules(remove_duplicate=False)):
            if isinstance(layer, Linear | Embedding):
                copies.set_submodule(name, dense := layer.dense())
                dense.register_load_state_dict_pre_hook(decode_stored_copy)  # type: ignore[no-untyped-call]


def decode_stored_copy(layer: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A state dict may hold an adapter's copy of a layer packed. That is decoded, to fit the dense copy."""
    if f"{prefix}packed.data" in state and f"{prefix}packed.format" in state:
        fmt = format_of(state.pop(f"{prefix}packed.format"))
        weights = Packed(fmt, state.pop(f"{prefix}packed.data")).dequantize()
        is_transposed = isinstance(layer, Conv1D) or getattr(layer, "stands_for_conv1d", False)
        state[f"{prefix}weight"] = weights.T if is_transposed else weights


@around("peft.peft_model.set_peft_model_state_dict")
def _load_adapter(load: Method, model: nn.Module, state: Mapping[str, Tensor], *args: Any, **kwargs: Any) -> Any:
    """PEFT looks a copy's weights up in the adapter's file before the copy's own hook could decode them."""
    decoded = dict(state)
    for name, layer in model.named_modules():
        if ".original_module" in name and isinstance(layer, Linear | Embedding):
            decode_stored_copy(layer, decoded, f"{name.replace('.original_module', '')}.")
    return load(model, decoded, *args, **kwargs)


def _keep_experts_unwrapped(parent: nn.Module, name: str, child: nn.Module | None) -> nn.Module | None:
    """In modules_to_save "gate" means the router, but it also matches a part of `Experts` that dense models lack."""
    original = getattr(child, "original_module", None) if isinstance(parent, Experts) else None
    return original if isinstance(original, Packed) else None


register_module_module_registration_hook(_keep_experts_unwrapped)  # type: ignore[arg-type]


# ---- LoRA on a parameter, which is how PEFT adapts experts


@around("peft.tuners.lora.layer.ParamWrapper.update_layer")
def _add_lora_to_parameter(add: Method, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(wrapper.get_base_layer(), Linear | Embedding) and wrapper.parameter_name == "weight":
        raise Error("a packed layer's weight cannot be among the target_parameters; name the layer in target_modules")
    return add(wrapper, *args, **kwargs)


@around("peft.tuners.lora.layer.ParamWrapper._activate_lora")
def _activate_lora(activate: Method, wrapper: Any, active_adapters: list[str]) -> Any:
    """PEFT would add the adapter to the weights. Packed experts add its product to theirs."""
    experts = wrapper.get_base_layer()
    if not isinstance(experts, Experts):
        return activate(wrapper, active_adapters)
    updates = [
        LowRank(wrapper.parameter_name, wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.scaling[name])
        for name in active_adapters
        if name in wrapper.lora_A
    ]
    return _updated(experts, updates)


@contextmanager
def _updated(experts: Experts, updates: list[LowRank]) -> Iterator[None]:
    before = experts.updates
    experts.updates = (*before, *updates)
    try:
        yield
    finally:
        experts.updates = before


# ---- DoRA, which needs the norms of the weights' rows


@around("peft.tuners.lora.dora.dequantize_module_weight")
def _weights_for_dora(dequantize: Method, layer: nn.Module) -> Any:
    return _with_values(dequantize(layer))


@around("peft.tuners.lora.dora.DoraLinearLayer.get_weight_norm")
def _norms_for_dora(norms: Method, dora: object, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    """An embedding's `.weight` comes here as it is."""
    return norms(dora, _with_values(weight), *args, **kwargs)


def _with_values(weights: Tensor) -> Tensor:
    return weights.decoded() if isinstance(weights, StandIn) else weights


# ---- Merging


@around("peft.tuners.tuners_utils.BaseTuner.merge_adapter")
@around("peft.tuners.tuners_utils.BaseTuner.merge_and_unload")
def _merge(merge: Method, tuner: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The adapted layers become dense, since quantizing them again would round much of a small change away."""
    bases = dict.fromkeys(getattr(part, "base_layer", None) for part in tuner.modules())
    was_packed = bool(packed_in(tuner))
    swap_layers(tuner, dense_layers(tuner, (base for base in bases if isinstance(base, PackedLayer))))
    merged = merge(tuner, *args, **kwargs)
    if was_packed and merged is not None:
        restore_ties(merged)
    return merged
