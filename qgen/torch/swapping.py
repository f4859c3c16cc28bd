"""Quantizes the linear layers and the experts of any model."""

import difflib
import math
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from qgen.codegen.errors import Error
from qgen.codegen.format import Format, load_format
from qgen.convert.recipe import matches, substitute
from qgen.convert.side_scales import standing_alone
from qgen.convert.slabs import CPU_WEIGHTS, GPU_WEIGHTS, Converted, Slab, convert, on_gpu
from qgen.torch.adapters import decode_stored_copy
from qgen.torch.dense_output import DenseOutputLayer
from qgen.torch.hooks import check_hooks_can_move, move_hooks
from qgen.torch.layers import Experts, Linear, OutputLayer
from qgen.torch.mixtures import EXPERT_PARTS, activation_of, bias_of, holds_experts, is_in_router, layout_of, stack_of
from qgen.torch.packed import Packed


def quantize_model(
    model: nn.Module,
    format: Format | str | os.PathLike[str],
    *,
    skip: Collection[str] = (),
    importance: Mapping[str, Tensor] | None = None,
    calibration: Iterable[Any] | None = None,
    device: Any = "cpu",
) -> nn.Module:
    """Swaps each `nn.Linear`, GPT-2 `Conv1D` and set of experts for a packed layer, in place, and returns the model.

    It leaves alone the layers whose names match a glob in `skip`, subclasses of those two, routers, adapters, and
    layers whose weights belong to another module too, such as a tied output. Packed layers keep the dense ones' hooks.
    `importance` gives layers, by name, a value for each column. `calibration` is batches of the model's inputs, on
    which the layers are quantized with error feedback. The search runs on `device`. If anything is refused, the model
    is left as it was.
    """
    fmt = standing_alone(format if isinstance(format, Format) else load_format(format))
    modules = dict(model.named_modules(remove_duplicate=False))
    patterns, importance = [skip] if isinstance(skip, str) else list(skip), importance or {}
    _check_names(modules, patterns, importance)
    chosen = layers_to_pack(modules, patterns)
    for name, module in chosen.items():
        check_hooks_can_move(name, module)
    packer = _Packer(fmt, str(device), _importance_by_weights(modules, importance))
    if calibration is not None:
        packer.calibrate(model, chosen, calibration)
    outputs = {part.get_output_embeddings() for part in model.modules() if isinstance(part, PreTrainedModel)}
    layers: dict[nn.Module, nn.Module] = {}
    for name, module in chosen.items():
        if module in layers:
            continue
        kind = OutputLayer if module in outputs else Linear
        if layer := packer.experts(name, module) if holds_experts(module) else packer.linear(name, module, kind):
            layers[module] = layer.train(module.training)
    for note in packer.notes:
        warnings.warn(note, stacklevel=2)
    for dense, packed in layers.items():
        move_hooks(dense, packed)
    for name, module in modules.items():
        if name and name in chosen and module in layers:
            model.set_submodule(name, layers[module])
        elif type(module) is nn.Linear and is_in_router(name, modules):  # a stored state dict may hold it packed
            module.register_load_state_dict_pre_hook(decode_stored_copy)  # type: ignore[no-untyped-call]
    return layers.get(model, model)


def _weights_of(name: str, module: Any) -> dict[str, Tensor]:
    """The weights that could be packed in a module, under the names by which the user knows them."""
    if holds_experts(module):
        return dict(module.named_parameters(prefix=name, recurse=False))
    return {name: module.weight} if isinstance(module, nn.Linear | Conv1D) else {}


def _check_names(modules: Mapping[str, nn.Module], patterns: list[str], importance: Iterable[str]) -> None:
    weights = [key for name, module in modules.items() for key in _weights_of(name, module)]
    names = [*modules, *weights]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise Error(f"skip takes the names of layers, not {type(pattern).__name__}")
        if not any(matches(name, pattern) for name in names):
            endings = {name.split(".", parts)[-1] for name in names for parts in range(name.count(".") + 1)}
            raise Error(f"{pattern!r} in skip matches no layer{_nearest(pattern, endings)}")
    for key in importance:
        if key not in weights:
            raise Error(f"{key!r} in importance names no layer that can be quantized{_nearest(str(key), weights)}")


def _nearest(wrong: str, names: Iterable[str]) -> str:
    close = difflib.get_close_matches(wrong, [name for name in names if name], n=1, cutoff=0)
    return f"; the nearest name is {close[0]!r}" if close else ""


def layers_to_pack(modules: Mapping[str, nn.Module], patterns: list[str]) -> dict[str, nn.Module]:
    adapters = tuple(
        f"{name}.{part}.".removeprefix(".")
        for name, module in modules.items()
        for part in getattr(type(module), "adapter_layer_names", ())  # PEFT's layers list their own parts
    )
    wanted = {
        name: module
        for name, module in modules.items()
        if (type(module) in (nn.Linear, Conv1D, DenseOutputLayer) or holds_experts(module))
        and not name.startswith(adapters)
        and not is_in_router(name, modules)
        and not any(matches(key, pattern) for key in _weights_of(name, module) for pattern in patterns)
    }
    kept = {id(p) for name, module in modules.items() if name not in wanted for p in module.parameters(recurse=False)}
    return {
        name: module for name, module in wanted.items() if kept.isdisjoint(map(id, _weights_of(name, module).values()))
    }


def _importance_by_weights(modules: Mapping[str, nn.Module], importance: Mapping[str, Tensor]) -> dict[int, Tensor]:
    """By the `id` of the weights. Those that serve under several names get the sum."""
    sums: dict[int, Tensor] = {}
    for name, module in modules.items():
        for key, weights in _weights_of(name, module).items():
            if key in importance:
                sums[id(weights)] = torch.as_tensor(importance[key]).detach().float().cpu() + sums.get(id(weights), 0)
    return sums


def _check_has_values(name: str, weights: Tensor) -> None:
    if weights.is_meta:
        raise Error(f"layer {name} is on the meta device, and has no weights")


def _by_matrix(name: str, importance: Tensor | None, weights: Tensor) -> Tensor | None:
    """[matrices, columns]"""
    if importance is None:
        return None
    shape = math.prod(weights.shape[:-2]), weights.shape[-1]
    if importance.shape not in (shape, shape[1:]) or not (importance.isfinite() & (importance >= 0)).all():
        raise Error(f"the importance of {name} needs one finite value, not negative, for each of {shape[1]} columns")
    return importance.expand(shape)


class _Packer:
    """Makes packed layers, and gathers warnings about those that it cannot make as wished."""

    def __init__(self, wish: Format, device: str, importance: Mapping[int, Tensor]) -> None:
        self.wish, self.device, self.importance = wish, device, importance
        self.notes: dict[str, None] = {}  # a set that keeps its order
        self._done: dict[int, Packed] = {}
        self._calibrated: dict[str, Converted] | None = None  # by the paths of calibration/matrices.py

    def calibrate(self, model: nn.Module, chosen: Mapping[str, nn.Module], batches: Iterable[Any]) -> None:
        """Weights that serve under several names are calibrated under the first, under which they are packed."""
        from qgen.calibration.matrices import matrix_at, paths_of  # these build on this package
        from qgen.calibration.modules import calibrated
        from qgen.calibration.rounding import Rounder
        from qgen.calibration.sequence import Target

        targets: dict[tuple[int, str], Target] = {}
        for name, module in chosen.items():
            matrices = {path: matrix_at(model, path) for path in paths_of(name, module)}
            if not all(matrix.weights.numel() and self._format_for(matrix.weights) for matrix in matrices.values()):
                continue
            for path, matrix in matrices.items():
                _check_has_values(name, weights := matrix.weights)
                fmt, importance = self._format_for(weights), self.importance.get(key := id(matrix.parameter))
                assert fmt
                targets.setdefault((key, matrix.part), Target(path, fmt, _by_matrix(path, importance, weights)))
        rounder = Rounder(self.device, torch.get_num_threads())
        self._calibrated = calibrated(model, {target.name: target for target in targets.values()}, batches, rounder)

    def linear(self, name: str, module: Any, kind: type[Linear]) -> Linear | None:
        key, is_conv1d = id(module.weight), isinstance(module, Conv1D)
        weights = module.weight.t() if is_conv1d else module.weight
        if not weights.numel() or not (fmt := self._format_for(weights)):
            return None
        if key not in self._done:
            self._done[key] = self._pack(name, name, fmt, weights, self.importance.get(key))
        return kind(self._done[key], module.bias, stands_for_conv1d=is_conv1d)

    def experts(self, name: str, module: Any) -> Experts | None:
        if not (activation := activation_of(module)):
            self.notes[f"{type(module).__name__} does not compute what qgen's Experts does, and stays dense"] = None
            return None
        gate, up, down = (stack_of(module, part) for part in EXPERT_PARTS)
        inner_format, outer_format = self._format_for(up), self._format_for(down)
        if not inner_format or not outer_format:
            return None
        given = (self.importance.get(id(stack)) for stack in (module.gate_up_proj, module.down_proj))
        inner, outer = (values[:, None] if values is not None and values.ndim == 2 else values for values in given)
        return Experts(
            self._pack(f"{name}.gate_up_proj", f"{name}.gate_proj", inner_format, gate, inner),
            self._pack(f"{name}.gate_up_proj", f"{name}.up_proj", inner_format, up, inner),
            self._pack(f"{name}.down_proj", f"{name}.down_proj", outer_format, down, outer),
            activation,
            [bias.clone() for part in EXPERT_PARTS if (bias := bias_of(module, part)) is not None],
            layout=layout_of(module),
        )

    def _format_for(self, weights: Tensor) -> Format | None:
        columns = weights.shape[-1]
        if not columns % self.wish.block:
            return self.wish
        fmt = substitute(self.wish, columns)
        outcome = f"get {fmt.name}" if fmt else "stay as they are"
        self.notes[f"layers of {columns} columns do not fit {self.wish.name}, and {outcome}"] = None
        return fmt

    def _pack(self, name: str, path: str, fmt: Format, weights: Tensor, importance: Tensor | None) -> Packed:
        _check_has_values(name, weights)
        if self._calibrated is not None:
            if path in self._calibrated:
                return Packed(fmt, self._calibrated.pop(path).packed, weights.device, weights.dtype)
            self.notes[f"no batch of the calibration reaches {name}, which is quantized without it"] = None
        slabs = self._slabs(name, fmt, weights.detach(), importance)
        converted = map(convert, slabs) if self.device == "cpu" else on_gpu(slabs, self.device)
        packed = np.concatenate([slab.packed for slab in converted]).reshape(*weights.shape[:-1], -1)
        return Packed(fmt, packed, weights.device, weights.dtype)

    def _slabs(self, name: str, fmt: Format, weights: Tensor, importance: Tensor | None) -> Iterator[Slab]:
        """Runs of rows, so that no layer is ever copied whole."""
        *experts, rows, columns = weights.shape
        try:
            spread = None if importance is None else np.broadcast_to(importance.numpy(), weights.shape)
        except ValueError:
            raise Error(f"the importance of {name} needs one value for each of {columns} columns") from None
        step = math.ceil((CPU_WEIGHTS if self.device == "cpu" else GPU_WEIGHTS) / columns)
        for expert in np.ndindex(*experts):
            for first in range(0, rows, step):
                place = (*expert, slice(first, first + step))
                yield Slab(name, weights[place].float().cpu().numpy(), None if spread is None else spread[place], fmt)
