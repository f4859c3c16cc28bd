"""A transformers model from a GGUF file. It is built without memory, and then filled."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from qgen.codegen.errors import Error
from qgen.gguf.file import GgufFile
from qgen.models import placement
from qgen.models.architectures import architecture_of
from qgen.models.configuration import config_of
from qgen.models.filling import Filler
from qgen.models.hub import open_model
from qgen.models.vocabulary import Vocabulary
from qgen.runtime.arrays import type_name
from qgen.runtime.cuda.gpus import BFLOAT16_CAPABILITY
from qgen.runtime.weights import shared_staging


def load_model(
    path: str | os.PathLike[str],
    device: Any = "cuda",
    dtype: torch.dtype | str | None = None,
    *,
    attn_implementation: str | None = None,
    device_map: Any = None,
    max_memory: Mapping[int, int | str] | None = None,
) -> Any:
    """A causal language model whose quantized weights stay packed.

    `path` may also be a name on the hub, and `attn_implementation` means what it means to transformers.
    `device_map` takes the place of `device`. It is a device, a dict from the paths of modules to devices, or "auto",
    which spreads the layers over all GPUs, or over those of `max_memory`.
    `dtype` is that of the activations and the other weights. The default is bfloat16 on a GPU that has it, or float32.
    The logits are always float32.
    """
    is_auto = isinstance(device_map, str) and device_map == "auto"
    if device_map is not None and device != "cuda":
        raise Error("give either a device or a device_map")
    if max_memory is not None and not is_auto:
        raise Error('max_memory needs device_map="auto"')
    file = open_model(path)
    if is_auto:
        sized = build_model(file, "meta", dtype or "bfloat16", packed=True)
        device_map = placement.balanced_map(sized, architecture_of(file), max_memory)
    place = device if device_map is None else device_map
    return build_model(file, place, dtype, packed=True, attention=attn_implementation)


def build_model(file: GgufFile, device: Any, dtype: Any, *, packed: bool, attention: str | None = None) -> Any:
    """`device` may be a dict, as for `device_map`. On "meta" a model has its shapes and formats, and no weights.

    A model that is not `packed` is for measuring the file's tensors, so its matrices keep the file's order of columns.
    """
    architecture, vocabulary = architecture_of(file), Vocabulary(file)
    config, device_map = config_of(file, vocabulary), placement.checked_map(device)
    gpus = [device for device in device_map.values() if device.type == "cuda"]
    has_bfloat16 = gpus and all(
        torch.cuda.get_device_capability(gpu) >= divmod(BFLOAT16_CAPABILITY, 10) for gpu in gpus
    )
    dtype = getattr(torch, type_name(dtype or ("bfloat16" if has_bfloat16 else "float32")))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    if attention is not None:
        _set_attention(model, attention)
    devices = placement.devices_of(model, architecture, device_map)
    with shared_staging():
        Filler(file, architecture, model, devices, dtype, packed).fill()
    placement.connect(model, architecture, devices)
    eos_first = sorted(vocabulary.stops, key=lambda stop: (stop != config.eos_token_id, stop))  # the first one pads
    model.generation_config.eos_token_id = eos_first or None
    model.generation_config.suppress_tokens = vocabulary.suppressed() or None
    return model.eval()


def _set_attention(model: Any, name: str) -> None:
    try:
        model.set_attn_implementation(name)
    except (ValueError, ImportError) as error:
        raise Error(f"the attention {name!r} cannot be used: {error}") from error
