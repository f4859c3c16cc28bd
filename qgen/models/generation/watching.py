"""Notices changes to a model between calls, quickly enough to be asked on every call."""

from itertools import chain
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook


class Watch:
    """It reads the dictionaries that hold the modules' parts, and so keeps no tensor alive that a module lets go."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._attributes = [vars(module) for module in modules[1:]]  # the model's own may refer to the model
        self._children = [module._modules for module in modules if module._modules]
        self._tensors = [held for module in modules for held in (module._parameters, module._buffers) if held]
        self._hooks = [held for module in modules for held in (module._forward_hooks, module._forward_pre_hooks)]
        self._modules, self._marks = _values(self._children), self._tensor_marks()

    def has_changed(self) -> bool:
        """Whether a module, or the memory of a tensor, is another one."""
        return _values(self._children) != self._modules or self._tensor_marks() != self._marks

    def has_hooks(self, model: nn.Module) -> bool:
        """Whether someone must see the modules called. transformers leaves idle hooks of its own behind."""
        hooks = _values(list(filter(None, self._hooks)))
        is_users = any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
        is_wrapped = "forward" in vars(model) or any(["forward" in own for own in self._attributes])
        return is_users or is_wrapped or bool(_has_any_global_hook())  # type: ignore[no-untyped-call]

    def _tensor_marks(self) -> tuple[list[object], ...]:
        tensors = [tensor for tensor in _values(self._tensors) if tensor is not None]
        return list(map(Tensor.data_ptr, tensors)), list(map(attrgetter("dtype"), tensors))


def _values(dictionaries: list[Any]) -> list[Any]:
    return list(chain.from_iterable([held.values() for held in dictionaries]))
