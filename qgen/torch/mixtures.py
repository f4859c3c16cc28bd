"""Recognizes the routers and experts of transformers' models, and tells whether `Experts` can stand for the latter."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from qgen.torch.operators.backends import ACTIVATIONS

# What transformers' `use_experts_implementation` says of a module that `Experts` can stand for.
_PLAIN = {"has_gate": True, "has_bias": False, "is_concatenated": True}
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
    if any(getattr(experts, flag, None) is not wanted for flag, wanted in _PLAIN.items()):
        return None
    if getattr(experts, "has_post_expert_norm", False) or getattr(experts, "_is_expert_parallel", False):
        return None
    if experts.state_dict().keys() != {"gate_up_proj", "down_proj"}:
        return None
    sizes = torch.logspace(-2, 4, 25, dtype=torch.float64, device="cpu")  # large ones show whether the module clamps
    gate, up = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2).T[:, None]
    theirs = experts._apply_gate(torch.cat([gate, up], dim=-1))
    return next((name for name, ours in ACTIVATIONS.items() if torch.allclose(ours(gate) * up, theirs)), None)
