"""Gives the model that vLLM built for one rank its weights from a GGUF file."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform

from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.gguf.file import GgufFile, read_gguf
from qgen.models.architectures import EXPERT_ROLES, architecture_of
from qgen.models.filling import dense_values
from qgen.models.rotary import rotary_of
from qgen.models.tensors import Stored, Tensors
from qgen.runtime.weights import shared_staging
from qgen.torch.layers import Experts
from qgen.torch.packed import Packed
from qgen.vllm import NAME
from qgen.vllm.cutting import Part
from qgen.vllm.folder import empty_model, stored_experts
from qgen.vllm.methods import ExpertsMethod, MatrixMethod
from qgen.vllm.products import Dense, Gated, Shuffled, SideBySide, Vocabulary
from qgen.vllm.recording import Recording


def fill(model: Any, model_config: Any) -> None:
    if model_config.quantization != NAME:
        raise Error(f"qgen's loader takes a GGUF file with the quantization {NAME!r}, and not {model_config.model}")
    file = read_gguf(model_config.hf_config.quantization_config["file"])
    with shared_staging():
        _Filler(file, model, model_config.dtype).fill()


class _Filler:
    def __init__(self, file: GgufFile, model: Any, dtype: torch.dtype) -> None:
        self.file, self.model, self.dtype = file, model, dtype
        self.device = torch.empty(0, device=current_platform.device_type).device
        self.architecture, self.original = architecture_of(file), empty_model(file)
        self.tensors = Tensors(file, self.architecture, self.original)
        self.layers = {path: layer for path, layer in model.named_modules() if _holds_matrices(layer)}
        self.recording = Recording(layer.weight for layer in self.layers.values())

    def fill(self) -> None:
        sources, experts = dict(self._sources()), stored_experts(self.file, self.tensors, self.original)
        if self.architecture.rotary:  # its factors are in the configuration
            kind = type(self.original.get_submodule(self.architecture.rotary))
            rotary_of(self.file, self.tensors, kind, self.original.config)
        checkpoint = revert_weight_conversion(self.original, sources)  # which gives them the names that vLLM knows
        with self.recording:
            self.model.load_weights(iter(checkpoint.items()))
        if unused := [*self.tensors.unused, *self.recording.passed_over()]:
            raise Error(f"{self.file.paths[0]} has {min(unused)}, for which vLLM's model has no place")
        mixtures = [layer for layer in self.model.modules() if isinstance(layer, RoutedExperts)]
        stacks = {layer: experts[extract_layer_index(layer.layer_name)] for layer in mixtures}
        for layer in [layer for layer in mixtures if not isinstance(layer.quant_method, ExpertsMethod)]:
            with self.recording:
                _load_dense_experts(layer, stacks.pop(layer)[0])
        self._complete()
        self._pack_matrices()
        for layer, (weights, biases) in stacks.items():
            layer.packed = self._experts(layer, weights, biases)

    def _sources(self) -> Iterator[tuple[str, Tensor]]:
        """Stand-ins for all but the experts, by transformers' names."""
        tensors, stand_in = self.tensors, self.recording.stand_in
        for stem, path in self.architecture.parts(self.original):
            if stem.endswith(EXPERT_ROLES) or (stem == "output" and self.original.config.tie_word_embeddings):
                continue
            module = self.original.get_submodule(path)
            shapes = {kind: tuple(values.shape) for kind, values in module.named_parameters(recurse=False)}
            if is_conv := isinstance(module, Conv1D):
                shapes["weight"] = shapes["weight"][::-1]
            elif isinstance(module, nn.Linear):  # it has a bias if the file has one
                shapes.pop("bias", None)
                shapes |= {"bias": (module.out_features,)} if f"{stem}.bias" in tensors else {}
            for kind, shape in shapes.items():
                name = f"{stem}.{kind}"
                values = stand_in(name, tensors.weights(stem, shape) if kind == "weight" else tensors.take(name, shape))
                yield f"{path}.{kind}", values.t() if is_conv else values
        for name, path in self.architecture.values(self.original):
            owner, _, attribute = path.rpartition(".")
            shape = getattr(self.original.get_submodule(owner), attribute).shape
            yield path, stand_in(name, tensors.value(name, shape)).view(shape)

    def _complete(self) -> None:
        """A bias that the file lacks is zero."""
        for name, parameter in self.model.named_parameters():
            if not self.recording.has_written(parameter):
                if not name.endswith(".bias"):
                    raise Error(f"vLLM's model has {name}, for which {self.file.paths[0]} has no tensor")
                parameter.data.zero_()

    def _pack_matrices(self) -> None:
        made: dict[Tensor, nn.Module] = {}  # tied layers have the same weight
        for path, layer in self.layers.items():
            if layer.weight not in made:
                made[layer.weight] = self._product(path, layer)
            layer.packed, layer.quant_method = made[layer.weight], MatrixMethod()
            layer.weight = nn.Parameter(torch.empty(0, dtype=self.dtype, device=self.device), requires_grad=False)

    def _product(self, path: str, layer: Any) -> nn.Module:
        parts = self.recording.parts_of(layer.weight)
        if isinstance(layer, VocabParallelEmbedding):
            (part,) = parts
            padded = range(part.rows.start, part.rows.start + len(layer.weight))
            return Vocabulary(self._matrix(part._replace(rows=padded)))
        if sum(len(part.rows) for part in parts) != len(layer.weight):
            raise Error(f"{self.file.paths[0]} fills only some rows of vLLM's {path}")
        is_packed, (block, _, name) = all(part.stored.format for part in parts), path.rpartition(".")
        if name == "gate_up_proj" and is_packed and (halves := self._take_over_activation(block, layer, parts)):
            gate, up = map(self._packed, halves)
            return Gated(gate, up, self.architecture.activation)
        matrices = [self._matrix(part) for part in parts]
        if (inputs := parts[0].packed_inputs()) is not None:
            return Shuffled(matrices, torch.from_numpy(inputs).to(self.device))
        return SideBySide(matrices)

    def _take_over_activation(self, path: str, layer: Any, parts: list[Part]) -> list[Part] | None:
        """Removes it from the block, and gives the parts of gate and up. A block of an unknown kind keeps it."""
        block = self.model.get_submodule(path)
        activations = [name for name, module in block.named_modules() if isinstance(module, SiluAndMul | GeluAndMul)]
        match parts, activations:
            case [_, _], [name]:
                block.set_submodule(name, nn.Identity())
                return parts
            case [both], [] if layer.bias is None and self.architecture.role(both.stored.tensor.name) == "ffn_gate_up":
                # This is transformers' own block, which gathers the ranks' results. Each now gives some inner values.
                self.model.set_submodule(
                    path, nn.Sequential(OrderedDict(gate_up_proj=layer, down_proj=block.down_proj))
                )
                firsts = both.rows.start // 2, (both.rows.start + both.stored.shape[0]) // 2
                return [both._replace(rows=range(first, first + len(both.rows) // 2)) for first in firsts]
        return None

    def _matrix(self, part: Part) -> Packed | Dense:
        return self._packed(part) if part.stored.format else Dense(dense_values(part, self.device).to(self.dtype))

    def _packed(self, part: Part, experts: slice | Array = np.s_[:]) -> Packed:
        assert part.stored.format
        return Packed(part.stored.format, part.packed()[experts], self.device, self.dtype)

    def _experts(self, layer: Any, weights: list[Stored], biases: list[Stored]) -> Experts:
        """A rank has some of the inner values of each of its experts. The first one adds down's bias."""
        rank, size = layer.moe_config.moe_parallel_config.tp_rank, layer.intermediate_size_per_partition
        inner, outer = range(rank * size, (rank + 1) * size), range(layer.hidden_size)
        own = np.s_[:] if layer.expert_map is None else np.flatnonzero(layer.expert_map.cpu() >= 0)
        gate, up, down = (
            self._packed(Part(stored, *cut), own)
            for stored, cut in zip(weights, [(inner, outer), (inner, outer), (outer, inner)], strict=True)
        )
        values = [dense_values(bias, self.device).to(self.dtype)[own] for bias in biases]
        if values:
            values = [bias[:, inner.start : inner.stop] for bias in values[:2]] + [values[2] * (rank == 0)]
        return Experts(gate, up, down, self.architecture.activation, values).requires_grad_(False)


def _load_dense_experts(layer: Any, weights: list[Stored]) -> None:
    """vLLM's names for gate, up and down are w1, w3 and w2. It takes its rank's share of each expert."""
    for shard, name, stored in zip(("w1", "w3", "w2"), ("w13_weight", "w13_weight", "w2_weight"), weights, strict=True):
        for expert, values in enumerate(dense_values(stored, torch.device("cpu"))):
            layer.weight_loader(getattr(layer, name), values, name, shard, expert)


def _holds_matrices(layer: Any) -> bool:
    """Some of vLLM's models build their embedding without asking the quantization."""
    return isinstance(layer, VocabParallelEmbedding) or isinstance(getattr(layer, "quant_method", None), MatrixMethod)
