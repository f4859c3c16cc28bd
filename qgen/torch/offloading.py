"""Makes diffusers' ways of offloading move packed weights as they move dense ones.

An offloaded model waits in the CPU's memory, and visits the GPU whole, in groups of layers, or a layer at a time.
Packed weights wait as tiles, so that each visit costs one copy and no repacking.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from qgen.torch.packed import Packed, packed_in
from qgen.torch.patching import Method, around

# ---- Whole models, which move by `.to()`


@around("accelerate.hooks.CpuOffload.init_hook")
def _offload_model(start: Method, hook: object, model: nn.Module) -> Any:
    mark_offloaded(model)
    return start(hook, model)


def mark_offloaded(model: nn.Module) -> None:
    for packed in packed_in(model):
        packed.is_offloaded = True


# ---- Groups of layers, whose tensors are copied one by one


@around("diffusers.hooks.group_offloading._apply_group_offloading")
def _form_groups(form: Method, model: nn.Module, config: Any) -> Any:
    for packed in packed_in(model):
        packed.offload_from(config.onload_device)
    return form(model, config)


@around("diffusers.hooks.group_offloading.ModuleGroup._offload_to_memory")
def _offload_group(offload: Method, group: Any) -> None:
    """A group that keeps copies on the CPU goes back to those of its layers' parameters, but not of their buffers."""
    offload(group)
    for packed in (packed for module in group.modules for packed in packed_in(module)):
        for buffer in packed.buffers():
            buffer.data = group.cpu_param_dict.get(buffer, buffer)


# ---- A layer at a time


@around("diffusers.pipelines.pipeline_utils.DiffusionPipeline.enable_sequential_cpu_offload")
def _offload_layers(enable: Method, pipeline: Any, *args: Any, **kwargs: Any) -> None:
    """accelerate would leave packed weights on the GPU, or wait for their module to be called, which it never is."""
    parts = (part for name, part in pipeline.components.items() if name not in pipeline._exclude_from_cpu_offload)
    with hidden_weights(part for part in parts if isinstance(part, nn.Module)) as layers:
        enable(pipeline, *args, **kwargs)
    for layer in layers:
        import_module("accelerate.hooks").add_hook_to_module(layer, _Visit(pipeline._offload_device), append=True)


@contextmanager
def hidden_weights(models: Iterable[nn.Module]) -> Iterator[list[nn.Module]]:
    """Within it no `Packed` is among these models' modules. It gives the layers that hold one."""
    holders = {layer: own for model in models for layer in model.modules() if (own := _own_weights(layer))}
    for layer, own in holders.items():
        for name in own:
            vars(layer)[name] = layer._modules.pop(name)
    try:
        yield list(holders)
    finally:
        for layer, own in holders.items():
            for name in own:
                layer._modules[name] = vars(layer).pop(name)


def _own_weights(layer: nn.Module) -> dict[str, Packed]:
    return {name: child for name, child in layer._modules.items() if isinstance(child, Packed)}


class _Visit:
    """An accelerate hook that brings a layer's packed weights and its inputs to a device for each call."""

    no_grad = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._waiting: dict[Packed, Tensor] = {}

    def init_hook(self, layer: nn.Module) -> nn.Module:
        for packed in _own_weights(layer).values():
            packed.offload_from(self.device)
            self._waiting[packed] = packed.data
        return layer

    def pre_forward(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for packed, data in self._waiting.items():
            packed.data = data.to(self.device)
        return import_module("accelerate.utils").send_to_device((args, kwargs), self.device)

    def post_forward(self, layer: nn.Module, output: Any) -> Any:
        self.detach_hook(layer)
        return output

    def detach_hook(self, layer: nn.Module) -> nn.Module:
        for packed, data in self._waiting.items():
            packed.data = data
        return layer
