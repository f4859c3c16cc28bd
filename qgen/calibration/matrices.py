"""Finds a model's weight matrices by their paths.

A linear layer's matrix has the layer's path. The stacked matrices of a module of experts have the module's path and
one of `EXPERT_PARTS`, although transformers keeps the first two in one parameter.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qgen.models.architectures import Architecture
from qgen.torch.mixtures import EXPERT_PARTS, activation_of, bias_of, holds_experts, parameter_of, stack_of

# For each role that ends a block: the norm before that block, and the one that some families have after it.
_BLOCK_ENDS = {
    "attn_output": ("attn_norm", "post_attention_norm"),
    "ssm_out": ("attn_norm", "post_attention_norm"),
    "ffn_down": ("ffn_norm", "post_ffw_norm"),
}


class Matrix(NamedTuple):
    module: Any
    part: str  # "weight", or one of `EXPERT_PARTS`

    @property
    def parameter_name(self) -> str:
        return parameter_of(self.part) if self.part in EXPERT_PARTS else self.part

    @property
    def parameter(self) -> Tensor:
        parameter: Tensor = getattr(self.module, self.parameter_name)
        return parameter

    @property
    def weights(self) -> Tensor:
        return self.within(self.parameter.detach())

    @property
    def bias(self) -> Tensor | None:
        if self.part in EXPERT_PARTS:
            return bias_of(self.module, self.part)
        bias: Tensor | None = getattr(self.module, "bias", None)
        return None if bias is None else bias.detach()

    @property
    def multiplies_tokens(self) -> bool:
        """False for an embedding, a norm or a router."""
        return isinstance(self.module, nn.Linear | Conv1D) or self.part in EXPERT_PARTS

    def within(self, values: Tensor) -> Tensor:
        """The view [..., rows, columns] of this matrix in a tensor that is laid out like its parameter."""
        if self.part in EXPERT_PARTS:
            return stack_of(self.module, self.part, values)
        return values.mT if isinstance(self.module, Conv1D) else values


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
    roles = architecture.layer_parts
    paths = [
        (roles.get(writer), roles[before]) for writer, (before, after) in _BLOCK_ENDS.items() if after not in roles
    ]
    parts = [dict(layer.named_modules()) for layer in layers]
    return {own[writer]: own[norm] for own in parts for writer, norm in paths if writer in own and norm in own}
