"""Wraps methods of the libraries that hold our layers, so that they take packed weights into account.

transformers, diffusers and PEFT find weights through `parameters()`, where packed ones are not. A layer cannot know
which model holds it, so the wrappers go on the libraries' classes. They change nothing for a model that is all dense.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

from torch.nn.modules.module import register_module_module_registration_hook

Method = Callable[..., Any]


class _Patch(NamedTuple):
    module: str
    owner: str
    method: str
    wrapper: Method


_waiting: list[_Patch] = []


def around(path: str) -> Callable[[Method], Method]:
    """Makes a function the wrapper of "module.Class.method", or of "package.module.function".

    The wrapper is called with the original, and then with the original's arguments.
    """

    def register(wrapper: Method) -> Method:
        module, owner, method = path.rsplit(".", 2)
        _waiting.append(_Patch(module, owner, method, wrapper))
        _patch_imported_classes()
        return wrapper

    return register


def _patch_imported_classes(*_: object) -> None:
    for patch in list(_waiting):
        owner = getattr(sys.modules.get(patch.module), patch.owner, None)
        if original := getattr(owner, patch.method, None):
            _waiting.remove(patch)
            setattr(owner, patch.method, _wrapped(original, patch.wrapper))


def _wrapped(original: Method, wrapper: Method) -> Method:
    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return method


# Importing these libraries takes seconds. One that the user imports later is patched when it first builds a module.
register_module_module_registration_hook(_patch_imported_classes)
