"""Says on which device each piece of a model lies, and makes a model that spans devices pass its values on."""

from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from qgen.codegen.errors import Error, MissingExtra
from qgen.models.architectures import Architecture
from qgen.runtime.devices import open_device

Devices = dict[str, torch.device]  # by the paths of a model's pieces, which are its layers and the parts outside them


def checked_device(name: Any) -> torch.device:
    """An integer is the number of a GPU."""
    try:
        device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
    except (RuntimeError, TypeError):
        raise Error(f'unknown device {name!r}; there are "cpu", "cuda" and "cuda:N"') from None
    if device.type == "vulkan":
        raise Error('models run on "cuda" or "cpu"; Vulkan has single products, on NumPy arrays')
    if device.type == "cuda" and not torch.cuda.is_available():
        raise Error('torch finds no CUDA GPU; the device "cpu" works without one, slowly')
    if device.type == "cuda":
        open_device(device)
    return torch.empty(0, device=device).device


def checked_map(device_map: Any) -> Devices:
    """From one device, or from a dict whose keys are the paths of modules."""
    given = device_map if isinstance(device_map, Mapping) else {"": device_map}
    return {path: checked_device(name) for path, name in given.items()}


def balanced_map(sized: Any, architecture: Architecture, max_memory: Mapping[int, int | str] | None) -> dict[str, Any]:
    """Spreads a model evenly over the GPUs. `sized` is that model on the meta device, with its packed sizes."""
    utils = _accelerate("utils")
    room = {key: size for key, size in utils.get_max_memory(max_memory and dict(max_memory)).items() if key != "cpu"}
    if not room:
        checked_device("cuda")
        raise Error("max_memory must give room on a GPU, by the GPU's number")
    whole = list({type(sized.get_submodule(path)).__name__ for path in _pieces(sized, architecture)})
    room = utils.get_balanced_memory(sized, room, no_split_module_classes=whole)
    found: dict[str, Any] = utils.infer_auto_device_map(sized, room, whole, offload_buffers=True)
    if left := [path or "the model" for path, device in found.items() if device in ("cpu", "disk")]:
        raise Error(f"the model does not fit on the GPUs: there is no room for {left[0]}")
    return found


def devices_of(model: Any, architecture: Architecture, device_map: Devices) -> Devices:
    """Each piece gets the device of the longest path that holds it. A tied output layer lies with the embedding."""
    pieces, outer = _pieces(model, architecture), architecture.outer_parts
    for path in device_map:
        if not any(_holds(path, piece) for piece in pieces) and not _has_no_tensors(model, path):
            raise Error(
                f"{path!r} in device_map is neither a whole layer, nor a part outside them, nor a list of those"
            )
    devices: Devices = {}
    for piece in pieces:
        is_tied = piece == outer["output"] and model.config.tie_word_embeddings
        holders = [path for path in device_map if _holds(path, piece)]
        if is_tied or (piece == architecture.rotary and not holders):
            devices[piece] = devices[outer["token_embd"]]
        elif holders:
            devices[piece] = device_map[max(holders, key=len)]
        else:
            raise Error(f"device_map gives no device for {piece}")
    return devices


def connect(model: Any, architecture: Architecture, devices: Devices) -> None:
    """Makes each piece fetch its inputs from other devices.

    accelerate's `dispatch_model` would add the same hooks, but it asks for the state dict again and again, and each
    time all packed weights would be copied to the host.
    """
    if len(set(devices.values())) == 1:
        return
    hooks, kept = _accelerate("hooks"), list(model._skip_keys_device_placement)
    for path, device in devices.items():
        is_layer = _holds(architecture.layers, path)  # the other pieces' results are combined by their caller
        hook = hooks.AlignDevicesHook(device, io_same_device=not is_layer, skip_keys=kept)
        hooks.add_hook_to_module(model.get_submodule(path), hook)
    model.hf_device_map = {path: dev.index if dev.type == "cuda" else dev.type for path, dev in devices.items()}


def _pieces(model: Any, architecture: Architecture) -> list[str]:
    """The embedding comes first."""
    outer = [path for role, path in architecture.parts(model) if role in architecture.outer_parts]
    layers = [f"{architecture.layers}.{number}" for number in range(model.config.num_hidden_layers)]
    return [*outer, *layers, *filter(None, [architecture.rotary])]


def _holds(path: str, piece: str) -> bool:
    return not path or f"{piece}.".startswith(f"{path}.")


def _has_no_tensors(model: Any, path: str) -> bool:
    """As with a dropout, which accelerate's maps name too."""
    module = dict(model.named_modules()).get(path)
    return module is not None and not [*module.parameters(), *module.buffers()]


def _accelerate(module: str) -> Any:
    if not find_spec("accelerate"):
        raise MissingExtra("a device_map for several devices needs accelerate; install qgen with the extra [torch]")
    return import_module(f"accelerate.{module}")
