"""Gives a model that was built without memory its weights from a GGUF file, by filling or replacing its layers."""

import math
from typing import Any, Protocol

import ml_dtypes
import numpy as np
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.gguf.file import GgufFile
from qgen.models.architectures import EXPERT_ROLES, Architecture
from qgen.models.placement import Devices
from qgen.models.rotary import rotary_of
from qgen.models.tensors import Split, Stored, Tensors
from qgen.torch.dense_output import DenseOutputLayer
from qgen.torch.layers import Embedding, Experts, GatedMlp, Linear, OutputLayer, ScaledEmbedding
from qgen.torch.mixtures import expert_shapes, fill_experts, layout_of
from qgen.torch.packed import Packed
from qgen.torch.rearranged import ShuffledLinear, SplitLinear


class HasValues(Protocol):
    def values(self) -> Array: ...


def dense_values(stored: HasValues, device: torch.device) -> torch.Tensor:
    """Plain numbers keep their type, since torch converts them much faster than NumPy, and on the device."""
    values = stored.values()
    if values.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(values).to(device)


class Filler:
    """Gives each part that the architecture names its values from the file."""

    def __init__(
        self,
        file: GgufFile,
        architecture: Architecture,
        model: Any,
        devices: Devices,
        dtype: torch.dtype,
        packed: bool,
    ) -> None:
        self.architecture, self.model, self.config = architecture, model, model.config
        self.devices, self.dtype, self.keeps_packed = devices, dtype, packed
        self.device = torch.device("meta")  # of the part that is being filled
        self.file, self.tensors = file, Tensors(file, architecture, model)

    def fill(self) -> None:
        architecture = self.architecture
        parts, values = list(architecture.parts(self.model)), list(architecture.values(self.model))
        for stem, path in parts:
            self._move_to(path)
            if stem.endswith(EXPERT_ROLES[0]):
                self._fill_experts(stem.rpartition(".")[0], path.rpartition(".")[0])
            elif stem != "output" and not stem.endswith(EXPERT_ROLES):
                self._fill_part(stem, path)
        self._move_to(architecture.outer_parts["output"])
        self._fill_output(architecture.outer_parts["output"])
        for name, path in values:
            self._move_to(path)
            self._fill_value(name, path)
        blocks = {path.removesuffix(".up_proj") for _, path in parts}
        for layer in range(self.config.num_hidden_layers):
            for path in blocks & {f"{architecture.layers}.{layer}.{block}" for block in architecture.gated_mlps}:
                self._fuse_mlp(path)
        if architecture.rotary:
            self._move_to(architecture.rotary)
            self._fill_rotary(architecture.rotary)
        if unused := self.tensors.unused:
            raise Error(f"{self.file.paths[0]} has {min(unused)}, for which a {type(self.model).__name__} has no place")

    def _move_to(self, path: str) -> None:
        """Takes the device of the piece that holds this path."""
        while path not in self.devices:
            path = path.rpartition(".")[0]
        self.device = self.devices[path]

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
        stored, stored_biases = self.tensors.experts(block, expert_shapes(module), module.has_bias)
        biases, activation = list(map(self._dense, stored_biases)), self.architecture.activation
        if all(map(self._stays_packed, stored)):
            gate, up, down = map(self._packed, stored)
            self.model.set_submodule(path, Experts(gate, up, down, activation, biases, layout=layout_of(module)))
        elif any(map(self._stays_packed, stored)):
            raise Error(
                f"{', '.join(f'{block}.{role}.weight' for role in EXPERT_ROLES)} must all be quantized, or none"
            )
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
