"""What users and libraries hang on a layer: finds it, and moves it to the packed layer that takes its place."""

from importlib import import_module
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

from qgen.codegen.errors import Error

_CALL_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_THEIR_OPTIONS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_is_full_backward_hook",
)
_STATE_HOOKS = "_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"


def is_watched(layer: nn.Module) -> bool:
    """Whether calling a layer does more than its class's `forward`. accelerate and diffusers replace that method."""
    has_hooks = any(getattr(layer, hooks) for hooks in _CALL_HOOKS)
    return has_hooks or "forward" in layer.__dict__ or bool(_has_any_global_hook())  # type: ignore[no-untyped-call]


def check_hooks_can_move(name: str, layer: nn.Module, advice: str = "undo that, or name the layer in skip") -> None:
    """A replaced `forward` is bound to the dense layer, and hooks on the state dict expect the dense weights."""
    forward = layer.__dict__.get("_old_forward" if _accelerates_hook(layer) else "forward")
    if forward is not None and getattr(forward, "__func__", None) is not type(layer).forward:
        attached = "a `forward` of its own"
    elif any(getattr(layer, hooks) for hooks in _STATE_HOOKS):
        attached = "hooks on its state dict"
    elif isinstance(getattr(layer, "weight", None), Tensor) and "weight" not in layer._parameters:
        attached = "weights that a hook computes, as after pruning"
    else:
        return
    raise Error(f"layer {name} has {attached}, which a packed layer would lose; {advice}")


def move_hooks(dense: nn.Module, packed: nn.Module) -> None:
    """The two layers then share their dictionaries of hooks, so a hook's handle still removes it."""
    for name in (*_CALL_HOOKS, *_THEIR_OPTIONS):
        setattr(packed, name, getattr(dense, name))
    if hook := _accelerates_hook(dense):
        import_module("accelerate.hooks").add_hook_to_module(packed, hook)


def _accelerates_hook(layer: nn.Module) -> Any:
    return getattr(layer, "_hf_hook", None)
