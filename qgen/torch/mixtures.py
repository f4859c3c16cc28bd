"""Recognizes the routers and experts of transformers' models, and tells whether `Experts` can stand for the latter."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qgen.torch.layers import DenseLayout
from qgen.torch.operators.backends import ACTIVATIONS

EXPERT_PARTS = "gate_proj", "up_proj", "down_proj"  # transformers keeps the first two in one parameter
_ROUTERS = "router", "gate", "shared_expert_gate"  # their names in a block that has experts


def holds_experts(module: nn.Module) -> bool:
    """Whether a module keeps dense experts in parameters of its own, and not in a layer for each."""
    is_named_so = "Expert" in type(module).__name__ or "gate_up_proj" in module._parameters
    return is_named_so and any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))


def is_in_router(name: str, modules: Mapping[str, nn.Module]) -> bool:
    """Whether the module of that name helps to choose or weigh the experts of its block."""
    parts = name.split(".")
    return any(part in _ROUTERS and _has_experts(modules[".".join(parts[:depth])]) for depth, part in enumerate(parts))


def _has_experts(block: nn.Module) -> bool:
    return any(name == "experts" or holds_experts(child) for name, child in block.named_children())


def activation_of(experts: Any) -> str | None:
    """The activation with which `Experts` computes what this module does, if there is one."""
    if not getattr(experts, "has_gate", False):  # transformers' `use_experts_implementation` sets these flags
        return None
    if getattr(experts, "has_post_expert_norm", False) or getattr(experts, "_is_expert_parallel", False):
        return None
    endings = ("", "_bias") if experts.has_bias else ("",)
    if experts.state_dict().keys() != {name + ending for name in ("gate_up_proj", "down_proj") for ending in endings}:
        return None
    sizes = torch.logspace(-2, 4, 25, dtype=torch.float64, device="cpu")  # large ones show whether the module clamps
    gate, up = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2).T[:, None]
    both = torch.cat([gate, up], dim=-1) if experts.is_concatenated else torch.stack([gate, up], dim=-1).flatten(-2)
    theirs = experts._apply_gate(both)
    return next((name for name, ours in ACTIVATIONS.items() if torch.allclose(ours(gate, up), theirs)), None)


def layout_of(experts: Any) -> DenseLayout:
    return DenseLayout(is_transposed=experts.is_transposed, is_interleaved=not experts.is_concatenated)


def parameter_of(part: str) -> str:
    """The name of the parameter of dense experts that holds one of `EXPERT_PARTS`."""
    return "down_proj" if part == "down_proj" else "gate_up_proj"


def stack_of(experts: Any, part: str, values: Tensor | None = None) -> Tensor:
    """The view [experts, rows, columns] of a part of dense experts, or of `values` laid out like its parameter."""
    values = getattr(experts, parameter_of(part)).detach() if values is None else values
    return _rows_of(experts, part, values.mT if experts.is_transposed else values)


def expert_shapes(experts: Any) -> list[tuple[int, ...]]:
    """[experts, rows, columns] of each of `EXPERT_PARTS`."""
    return [tuple(stack_of(experts, part).shape) for part in EXPERT_PARTS]


def bias_of(experts: Any, part: str) -> Tensor | None:
    """The view [experts, rows] of the bias of a part of dense experts."""
    return (
        _rows_of(experts, part, getattr(experts, f"{parameter_of(part)}_bias").detach()) if experts.has_bias else None
    )


def _rows_of(experts: Any, part: str, values: Tensor) -> Tensor:
    if part == "down_proj":
        return values
    half = EXPERT_PARTS.index(part)
    return values.chunk(2, dim=1)[half] if experts.is_concatenated else values[:, half::2]


def fill_experts(experts: Any, stacks: Sequence[Tensor], biases: Sequence[Tensor]) -> None:
    """Gives dense experts new parameters, from the weights and any biases of `EXPERT_PARTS`."""
    for name, old in list(experts.named_parameters(recurse=False)):
        setattr(experts, name, nn.Parameter(stacks[0].new_empty(old.shape)))
    for index, part in enumerate(EXPERT_PARTS):
        stack_of(experts, part).copy_(stacks[index])
        if (bias := bias_of(experts, part)) is not None:
            bias.copy_(biases[index].detach())


def inner_values(experts: Any, expert: int, x: Tensor, gate_up: Tensor) -> Tensor:
    """What one of the dense experts gives to its "down_proj", if `gate_up` is their other parameter."""
    both = x @ (gate_up[expert] if experts.is_transposed else gate_up[expert].T).to(x.dtype)
    inner: Tensor = experts._apply_gate(both + experts.gate_up_proj_bias[expert] if experts.has_bias else both)
    return inner
