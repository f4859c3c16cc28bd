"""A transformers model from a GGUF file. It is built without memory, and its layers are then filled or replaced."""

import math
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
from qgen.models.positions import ROPE_FACTORS, rope_gain
from qgen.models.tensors import Split, Stored, Tensors
from qgen.models.vocabulary import Vocabulary
from qgen.runtime.arrays import type_name
from qgen.runtime.devices import open_device
from qgen.runtime.weights import shared_staging
from qgen.torch.dense_output import DenseOutputLayer
from qgen.torch.layers import Embedding, Experts, GatedMlp, Linear, OutputLayer, ScaledEmbedding
from qgen.torch.mixtures import EXPERT_PARTS, fill_experts, stack_of
from qgen.torch.packed import Packed
from qgen.torch.rearranged import ShuffledLinear, SplitLinear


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
    """On the device "meta", the model has its layers, shapes and formats, and no weights are read.

    A model that is not `packed` is for measuring the file's tensors, so its matrices keep the file's order of columns.
    """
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
    if not isinstance(rotary.rope_type, str) or rotary.rope_type == "longrope":  # the configuration has said it all
        return rotary
    rotary.attention_scaling *= rope_gain(keys_of(file))
    if ROPE_FACTORS in tensors:
        factors = torch.from_numpy(tensors.take(ROPE_FACTORS, rotary.inv_freq.shape).values().astype(np.float32))
        rotary.inv_freq, rotary.original_inv_freq = rotary.inv_freq / factors, rotary.inv_freq / factors
    return rotary


def dense_values(stored: Stored | Split, device: torch.device) -> torch.Tensor:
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
        self.file, self.tensors = file, Tensors(file, architecture, model)

    def fill(self) -> None:
        architecture = self.architecture
        parts, values = list(architecture.parts(self.model)), list(architecture.values(self.model))
        for stem, path in parts:
            if stem.endswith(EXPERT_ROLES[0]):
                self._fill_experts(stem.rpartition(".")[0], path.rpartition(".")[0])
            elif stem != "output" and not stem.endswith(EXPERT_ROLES):
                self._fill_part(stem, path)
        self._fill_output(architecture.outer_parts["output"])
        for name, path in values:
            self._fill_value(name, path)
        blocks = {path.removesuffix(".up_proj") for _, path in parts}
        for layer in range(self.config.num_hidden_layers):
            for path in blocks & {f"{architecture.layers}.{layer}.{block}" for block in architecture.gated_mlps}:
                self._fuse_mlp(path)
        if architecture.rotary:
            self._fill_rotary(architecture.rotary)
        if unused := self.tensors.unused:
            raise Error(f"{self.file.paths[0]} has {min(unused)}, for which a {type(self.model).__name__} has no place")

    def _fill_part(self, stem: str, path: str) -> None:
        module = self.model.get_submodule(path)
        if isinstance(module, nn.Linear | Conv1D):
            self.model.set_submodule(path, self._linear(stem, module))
            return
        is_embedding = isinstance(module, nn.Embedding)
        is_scaled = is_embedding and self.architecture.scales_embedding
        for kind, parameter in list(module.named_parameters(recurse=False)):
            stored = self.tensors.take(f"{stem}.{kind}", parameter.shape)
            if not is_embedding or not self._stays_packed(stored):
                setattr(module, kind, nn.Parameter(self._dense(stored, parameter.dtype)))
            elif is_scaled:
                packed = self._packed(stored)
                self.model.set_submodule(path, ScaledEmbedding(packed, module.scalar_embed_scale, type(module)))
            else:
                self.model.set_submodule(path, Embedding(self._packed(stored)))
        if is_scaled:
            module.embed_scale = torch.tensor(module.scalar_embed_scale, device=self.device)

    def _fill_value(self, name: str, path: str) -> None:
        owner, _, attribute = path.rpartition(".")
        empty = getattr(module := self.model.get_submodule(owner), attribute)
        values = self._dense(self.tensors.value(name, empty.shape), empty.dtype).reshape(empty.shape)
        setattr(module, attribute, nn.Parameter(values) if isinstance(empty, nn.Parameter) else values)

    def _linear(self, stem: str, module: Any) -> Any:
        """A linear layer has a bias if the file has one. GPT-2's Conv1D needs one, and has its weights transposed."""
        is_conv = isinstance(module, Conv1D)
        rows, columns = reversed(module.weight.shape) if is_conv else module.weight.shape
        weight = self.tensors.weights(stem, (rows, columns))
        if isinstance(weight, Split):
            return self._split_linear(weight, module)
        bias = self._bias(stem, rows, required=is_conv)
        if self._stays_packed(weight) and weight.columns is not None:
            return ShuffledLinear(self._packed(weight), torch.from_numpy(weight.columns), bias)
        if self._stays_packed(weight):
            return Linear(self._packed(weight), bias, stands_for_conv1d=is_conv)
        if weight.columns is not None and not self.keeps_packed:
            inputs, weight = torch.from_numpy(weight.columns.argsort()), weight._replace(columns=None)
            module.register_forward_pre_hook(lambda _, arguments: arguments[0][..., inputs])
        values = self._dense(weight)
        module.weight, module.bias = nn.Parameter(values.t().contiguous() if is_conv else values), bias
        return module

    def _split_linear(self, split: Split, module: Any) -> Any:
        if all(map(self._stays_packed, split)):
            return SplitLinear(*(self._packed(stack, as_one_matrix=True) for stack in split))
        module.weight = nn.Parameter(self._dense(split))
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
        stems, activation = [f"{block}.{role}" for role in EXPERT_ROLES], self.architecture.activation
        shapes = {stem: tuple(stack_of(module, part).shape) for stem, part in zip(stems, EXPERT_PARTS, strict=True)}
        stored = [self.tensors.take(f"{stem}.weight", shapes[stem]) for stem in stems]
        biased = stems if module.has_bias else []
        biases = [self._dense(self.tensors.take(f"{stem}.bias", shapes[stem][:2])) for stem in biased]
        if all(map(self._stays_packed, stored)):
            gate, up, down = map(self._packed, stored)
            experts = Experts(gate, up, down, activation, biases, is_interleaved=not module.is_concatenated)
            self.model.set_submodule(path, experts)
        elif any(map(self._stays_packed, stored)):
            raise Error(f"{', '.join(f'{stem}.weight' for stem in stems)} must all be quantized, or none")
        else:
            fill_experts(module, list(map(self._dense, stored)), biases)

    def _fuse_mlp(self, path: str) -> None:
        mlp = self.model.get_submodule(path)
        if isinstance(mlp.up_proj, Linear):
            fused = GatedMlp(mlp.gate_proj, mlp.up_proj, mlp.down_proj, self.architecture.activation)
            self.model.set_submodule(path, fused)

    def _fill_rotary(self, path: str) -> None:
        rotary = rotary_of(self.file, self.tensors, type(self.model.get_submodule(path)), self.config)
        self.model.set_submodule(path, rotary.to(self.device))

    def _stays_packed(self, stored: Stored) -> bool:
        return self.keeps_packed and stored.format is not None

    def _packed(self, stored: Stored, as_one_matrix: bool = False) -> Packed:
        assert stored.format
        shape = (math.prod(stored.shape[:-1]), stored.shape[-1]) if as_one_matrix else stored.shape
        if self.device.type != "meta":
            return Packed(stored.format, stored.packed().reshape(*shape[:-1], -1), self.device, self.dtype)
        one_row = torch.zeros(1, stored.format.row_bytes(shape[-1]), dtype=torch.uint8)
        packed = Packed(stored.format, one_row, dtype=self.dtype)
        packed.shape = shape  # the move makes its data anew, in this shape
        return packed.to(self.device)

    def _dense(self, stored: Stored | Split, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The `dtype` is the model's, but for some routers, which transformers keeps in float32."""
        if self.device.type == "meta":
            return torch.empty(stored.shape, dtype=dtype or self.dtype, device=self.device)
        return dense_values(stored, self.device).to(dtype or self.dtype)
