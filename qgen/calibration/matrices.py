"""Finds a model's weight matrices by their paths.

A linear layer's matrix has the layer's path. The stacked matrices of a module of experts have the module's path and
one of `EXPERT_PARTS`, although transformers keeps the first two in one parameter.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qgen.models.architectures import Architecture
from qgen.torch.mixtures import activation_of, holds_experts

EXPERT_PARTS = "gate_proj", "up_proj", "down_proj"
_RESIDUALS = {"attn_output": "attn_norm", "ffn_down": "ffn_norm"}


class Matrix(NamedTuple):
    module: Any
    part: str  # "weight", or one of `EXPERT_PARTS`

    @property
    def parameter_name(self) -> str:
        return "gate_up_proj" if self.part in EXPERT_PARTS[:2] else self.part

    @property
    def parameter(self) -> Tensor:
        parameter: Tensor = getattr(self.module, self.parameter_name)
        return parameter

    @property
    def weights(self) -> Tensor:
        return self.within(self.parameter.detach())

    @property
    def multiplies_tokens(self) -> bool:
        """False for an embedding, a norm or a router."""
        return isinstance(self.module, nn.Linear | Conv1D) or self.part in EXPERT_PARTS

    def within(self, values: Tensor) -> Tensor:
        """The view [..., rows, columns] of this matrix in a tensor that is laid out like its parameter."""
        if isinstance(self.module, Conv1D) or getattr(self.module, "is_transposed", False):
            values = values.mT
        return values.chunk(2, dim=-2)[EXPERT_PARTS.index(self.part)] if self.part in EXPERT_PARTS[:2] else values


def matrix_at(model: nn.Module, path: str) -> Matrix:
    parent, _, part = path.rpartition(".")
    if part in EXPERT_PARTS and holds_experts(experts := model.get_submodule(parent)):
        return Matrix(experts, part)
    return Matrix(model.get_submodule(path), "weight")


def paths_of(name: str, module: nn.Module) -> list[str]:
    """The matrices of a linear layer or a module of experts."""
    if not holds_experts(module):
        return [name]
    return [f"{name}.{part}" for part in EXPERT_PARTS] if activation_of(module) else []


def residuals_of(layers: Iterable[nn.Module], architecture: Architecture) -> dict[nn.Module, nn.Module]:
    """From each matrix whose output is added to the residual stream, to the norm that has read that stream before."""
    if architecture.scales_residuals:  # its matrices would make up for the stream's error at the wrong scale
        return {}
    paths = [
        (architecture.layer_parts.get(writer), architecture.layer_parts[norm]) for writer, norm in _RESIDUALS.items()
    ]
    parts = [dict(layer.named_modules()) for layer in layers]
    return {own[writer]: own[norm] for own in parts for writer, norm in paths if writer in own and norm in own}
