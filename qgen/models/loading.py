"""A transformers model from a GGUF file. It is built without memory, and its layers are then filled or replaced."""

import os
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from qgen.codegen.errors import Error
from qgen.gguf.file import GgufFile
from qgen.models.architectures import EXPERT_ROLES, Architecture, architecture_of
from qgen.models.configuration import config_of, keys_of
from qgen.models.hub import open_model
from qgen.models.positions import rope_gain
from qgen.models.tensors import Stored, Tensors
from qgen.models.vocabulary import Vocabulary
from qgen.runtime.arrays import type_name
from qgen.runtime.devices import open_device
from qgen.runtime.weights import shared_staging
from qgen.torch.dense_output import DenseOutputLayer
from qgen.torch.layers import Embedding, Experts, GatedMlp, Linear, OutputLayer
from qgen.torch.packed import Packed

_ROPE_FACTORS = "rope_freqs.weight"


def load_model(
    path: str | os.PathLike[str],
    device: Any = "cuda",
    dtype: torch.dtype | str | None = None,
    *,
    attn_implementation: str | None = None,
) -> Any:
    """A causal language model whose quantized weights stay packed.

    `path` may also be a name on the hub, and `attn_implementation` means what it means to transformers.
    `dtype` is that of the activations and the other weights. The default is bfloat16 on a GPU that has it, or float32.
    The logits are always float32.
    """
    return build_model(open_model(path), device, dtype, packed=True, attention=attn_implementation)


def build_model(file: GgufFile, device: Any, dtype: Any, *, packed: bool, attention: str | None = None) -> Any:
    """On the device "meta", the model has its layers, shapes and formats, and no weights are read."""
    architecture, vocabulary = architecture_of(file), Vocabulary(file)
    config, device = config_of(file, vocabulary), checked_device(device)
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    dtype = getattr(torch, type_name(dtype or ("bfloat16" if has_bfloat16 else "float32")))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    if attention is not None:
        _set_attention(model, attention)
    with shared_staging():
        _Filler(file, architecture, model, device, dtype, packed).fill()
    eos_first = sorted(vocabulary.stops, key=lambda stop: (stop != config.eos_token_id, stop))  # the first one pads
    model.generation_config.eos_token_id = eos_first or None
    model.generation_config.suppress_tokens = vocabulary.suppressed() or None
    return model.eval()


def _set_attention(model: Any, name: str) -> None:
    try:
        model.set_attn_implementation(name)
    except (ValueError, ImportError) as error:
        raise Error(f"the attention {name!r} cannot be used: {error}") from error


def checked_device(name: Any) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise Error(f'unknown device {name!r}; there are "cpu", "cuda" and "cuda:N"') from None
    if device.type == "vulkan":
        raise Error('models run on "cuda" or "cpu"; Vulkan has single products, on NumPy arrays')
    if device.type == "cuda" and not torch.cuda.is_available():
        raise Error('torch finds no CUDA GPU; the device "cpu" works without one, slowly')
    if device.type == "cuda":
        open_device(device)
    return torch.empty(0, device=device).device


def rotary_of(file: GgufFile, tensors: Tensors, kind: Any, config: Any) -> Any:
    """The module that gives the angles. Llama 3 stretches its frequencies, and its files hold the factors."""
    rotary = kind(config)
    rotary.attention_scaling *= rope_gain(keys_of(file))
    if _ROPE_FACTORS in tensors:
        factors = torch.from_numpy(tensors.take(_ROPE_FACTORS, rotary.inv_freq.shape).values().astype(np.float32))
        rotary.inv_freq, rotary.original_inv_freq = rotary.inv_freq / factors, rotary.inv_freq / factors
    return rotary


def dense_values(stored: Stored, device: torch.device) -> torch.Tensor:
    """Plain numbers keep their type, since torch converts them much faster than NumPy, and on the device."""
    values = stored.values()
    if values.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(values).to(device)


class _Filler:
    """Gives each part that the architecture names its values from the file."""

    def __init__(
        self,
        file: GgufFile,
        architecture: Architecture,
        model: Any,
        device: torch.device,
        dtype: torch.dtype,
        packed: bool,
    ) -> None:
        self.architecture, self.model, self.config = architecture, model, model.config
        self.device, self.dtype, self.keeps_packed = device, dtype, packed
        self.file, self.tensors = file, Tensors(file, architecture, model.config)

    def fill(self) -> None:
        architecture, layer_count = self.architecture, self.config.num_hidden_layers
        for stem, path in architecture.parts(layer_count):
            if stem != "output" and not stem.endswith(EXPERT_ROLES):
                self._fill_part(stem, path)
        self._fill_output(architecture.outer_parts["output"])
        for layer in range(layer_count):
            if architecture.experts:
                self._fill_experts(f"blk.{layer}", f"{architecture.layers}.{layer}.{architecture.experts}")
            for path in architecture.gated_mlps:
                self._fuse_mlp(f"{architecture.layers}.{layer}.{path}")
        if architecture.rotary:
            self._fill_rotary(architecture.rotary)
        if unused := self.tensors.unused:
            raise Error(f"{self.file.paths[0]} has {min(unused)}, for which a {type(self.model).__name__} has no place")

    def _fill_part(self, stem: str, path: str) -> None:
        module = self.model.get_submodule(path)
        if isinstance(module, nn.Linear | Conv1D):
            self.model.set_submodule(path, self._linear(stem, module))
            return
        for kind, parameter in list(module.named_parameters(recurse=False)):
            stored = self.tensors.take(f"{stem}.{kind}", parameter.shape)
            if isinstance(module, nn.Embedding) and self._stays_packed(stored):
                self.model.set_submodule(path, Embedding(self._packed(stored)))
            else:
                setattr(module, kind, nn.Parameter(self._dense(stored)))

    def _linear(self, stem: str, module: Any) -> Any:
        """A linear layer has a bias if the file has one. GPT-2's Conv1D needs one, and has its weights transposed."""
        is_conv = isinstance(module, Conv1D)
        rows, columns = reversed(module.weight.shape) if is_conv else module.weight.shape
        weight, bias = self.tensors.take(f"{stem}.weight", (rows, columns)), self._bias(stem, rows, required=is_conv)
        if self._stays_packed(weight):
            return Linear(self._packed(weight), bias, stands_for_conv1d=is_conv)
        values = self._dense(weight)
        module.weight, module.bias = nn.Parameter(values.t().contiguous() if is_conv else values), bias
        return module

    def _bias(self, stem: str, rows: int, required: bool = False) -> nn.Parameter | None:
        if not required and f"{stem}.bias" not in self.tensors:
            return None
        return nn.Parameter(self._dense(self.tensors.take(f"{stem}.bias", (rows,))))

    def _fill_output(self, path: str) -> None:
        model, is_tied = self.model, self.config.tie_word_embeddings
        source = model.get_input_embeddings() if is_tied else self._linear("output", model.get_submodule(path))
        bias = self._bias("output", self.config.vocab_size) if is_tied else source.bias
        if not isinstance(source, Embedding | Linear):
            model.set_submodule(path, DenseOutputLayer(source.weight, bias))
            return
        model.set_submodule(path, OutputLayer(source.packed, bias))
        # Tied layers now share a module, not a parameter, so transformers must not tie them again.
        self.config.tie_word_embeddings, model.all_tied_weights_keys = False, {}

    def _fill_experts(self, block: str, path: str) -> None:
        module = self.model.get_submodule(path)
        experts, width, inner = module.down_proj.shape
        names = [f"{block}.{role}.weight" for role in EXPERT_ROLES]
        shapes = [(experts, inner, width), (experts, inner, width), (experts, width, inner)]
        stored = list(map(self.tensors.take, names, shapes))
        if all(map(self._stays_packed, stored)):
            gate, up, down = map(self._packed, stored)
            self.model.set_submodule(path, Experts(gate, up, down, self.config.hidden_act))
        elif any(map(self._stays_packed, stored)):
            raise Error(f"{', '.join(names)} must all be quantized, or none")
        else:
            *halves, last = map(self._dense, stored)
            module.gate_up_proj, module.down_proj = nn.Parameter(torch.cat(halves, dim=1)), nn.Parameter(last)

    def _fuse_mlp(self, path: str) -> None:
        mlp = self.model.get_submodule(path)
        if isinstance(mlp.up_proj, Linear):
            self.model.set_submodule(path, GatedMlp(mlp.gate_proj, mlp.up_proj, mlp.down_proj, self.config.hidden_act))

    def _fill_rotary(self, path: str) -> None:
        rotary = rotary_of(self.file, self.tensors, type(self.model.get_submodule(path)), self.config)
        self.model.set_submodule(path, rotary.to(self.device))

    def _stays_packed(self, stored: Stored) -> bool:
        return self.keeps_packed and stored.format is not None

    def _packed(self, stored: Stored) -> Packed:
        assert stored.format
        if self.device.type != "meta":
            return Packed(stored.format, stored.packed(), self.device, self.dtype)
        one_row = torch.zeros(1, stored.format.row_bytes(stored.shape[-1]), dtype=torch.uint8)
        packed = Packed(stored.format, one_row, dtype=self.dtype)
        packed.shape = stored.shape  # the move makes its data anew, in this shape
        return packed.to(self.device)

    def _dense(self, stored: Stored) -> torch.Tensor:
        if self.device.type == "meta":
            return torch.empty(stored.shape, dtype=self.dtype, device=self.device)
        return dense_values(stored, self.device).to(self.dtype)
