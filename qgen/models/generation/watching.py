"""Notices changes to a model between calls, quickly enough to be asked on every call."""

import copy
from collections.abc import Callable
from itertools import chain
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook


class Watch:
    """It reads the dictionaries that hold the modules' parts, and so keeps no tensor alive that a module lets go."""

    def __init__(self, model: Any) -> None:
        modules = list(model.modules())
        self._classes = list({type(module) for module in modules})
        self._attributes = [vars(module) for module in modules[1:]]  # the model's own change with every call
        self._children = [module._modules for module in modules if module._modules]
        self._tensors = [held for module in modules for held in (module._parameters, module._buffers) if held]
        self._hooks = [held for module in modules for held in (module._forward_hooks, module._forward_pre_hooks)]
        self._is_wrapped = any("forward" in attributes for attributes in self._attributes)
        self._addresses, self.had_hooks = self._read(Tensor.data_ptr), False
        self._before = copy.deepcopy(vars(model.config)), list(map(dict, self._attributes)), self._marks()

    def has_moved(self) -> bool:
        """The quick part of `has_changed`. If not, the addresses that the model had can still be read."""
        return self._read(Tensor.data_ptr) != self._addresses

    def has_changed(self, model: Any) -> bool:
        """Whether a setting, a module, its code or the memory of a tensor is another one."""
        try:
            return self.has_moved() or (vars(model.config), self._attributes, self._marks()) != self._before
        except (RuntimeError, ValueError):  # an attribute is another array, and comparing those gives no truth value
            return True

    def has_hooks(self, model: nn.Module) -> bool:
        """Whether someone must see the modules called, or their inputs made. transformers leaves idle hooks behind."""
        hooks = _values(list(filter(None, self._hooks)))
        is_users = any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
        is_own = all(_is_the_classes(model, name) for name in ("forward", "prepare_inputs_for_generation"))
        is_global = bool(_has_any_global_hook())  # type: ignore[no-untyped-call]
        self.had_hooks = is_users or self._is_wrapped or not is_own or is_global
        return self.had_hooks

    def _marks(self) -> list[list[object]]:
        return [_values(self._children), [kind.forward for kind in self._classes], self._read(attrgetter("dtype"))]

    def _read(self, read: Callable[[Tensor], object]) -> list[object]:
        return [read(tensor) for held in self._tensors for tensor in held.values() if tensor is not None]


def _is_the_classes(model: nn.Module, method: str) -> bool:
    """PEFT's prompt tuning replaces one during a call, and leaves the original bound to the model."""
    return getattr(getattr(model, method), "__func__", None) is getattr(type(model), method)


def _values(dictionaries: list[Any]) -> list[Any]:
    return list(chain.from_iterable([held.values() for held in dictionaries]))
