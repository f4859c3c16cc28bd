"""Quantizes the linear layers of any model."""

import os
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qgen.codegen.errors import Error
from qgen.codegen.format import Format, load_format
from qgen.runtime.convert.recipe import matches, substitute
from qgen.runtime.convert.slabs import Slab, convert, on_gpu
from qgen.torch.layers import Linear
from qgen.torch.packed import Packed
from qgen.torch.saving import forbid_save_pretrained


def quantize_model(
    model: nn.Module,
    format: Format | str | os.PathLike[str],
    *,
    skip: Collection[str] = (),
    importance: Mapping[str, Tensor] | None = None,
    device: Any = "cpu",
) -> nn.Module:
    """Swaps each `nn.Linear` and GPT-2 `Conv1D` for a packed layer, in place, and returns the model.

    It leaves alone the layers whose names match a glob in `skip`, subclasses of those two, and layers whose weights
    belong to another module too, such as a tied output. `importance` gives layers, by name, a value for each column.
    The search runs on `device`. If a layer is refused, the model is left as it was.
    """
    fmt = format if isinstance(format, Format) else load_format(format)
    named = list(model.named_modules(remove_duplicate=False))
    patterns = [skip] if isinstance(skip, str) else skip
    chosen = {
        name: module
        for name, module in named
        if type(module) in (nn.Linear, Conv1D) and not any(matches(name, pattern) for pattern in patterns)
    }
    kept = {id(p) for name, module in named if name not in chosen for p in module.parameters(recurse=False)}
    packed: dict[int, Packed | None] = {}
    for name, module in chosen.items():
        if id(module.weight) not in kept and id(module.weight) not in packed:
            packed[id(module.weight)] = _packed(name, module, fmt, (importance or {}).get(name), device)
    layers = {
        module: Linear(p, module.bias).train(module.training)
        for module in chosen.values()
        if (p := packed.get(id(module.weight)))
    }
    for name, module in chosen.items():
        if name and module in layers:
            model.set_submodule(name, layers[module])
    forbid_save_pretrained(model)
    return layers.get(model, model)


def _packed(name: str, module: Any, wish: Format, importance: Tensor | None, device: Any) -> Packed | None:
    weight = module.weight.detach().t() if isinstance(module, Conv1D) else module.weight.detach()
    if weight.is_meta:
        raise Error(f"layer {name} is on the meta device, and has no weights")
    fmt = substitute(wish, weight.shape[1]) if weight.shape[1] % wish.block else wish
    if fmt is not wish:
        outcome = f"get {fmt.name}" if fmt else "stay as they are"
        warnings.warn(f"layers of {weight.shape[1]} columns do not fit {wish.name}, and {outcome}", stacklevel=3)
    if not fmt or not weight.numel():
        return None
    columns = None if importance is None else importance.detach().float().cpu().numpy()
    slab = Slab(name, weight.float().cpu().numpy(), columns, fmt)
    (converted,) = [convert(slab)] if str(device) == "cpu" else on_gpu([slab], str(device))
    return Packed(fmt, converted.packed, weight.device, weight.dtype)
