"""Tells when a call may leave out torch's dispatcher, because that would do nothing but autograd and autocast."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

_C: Any = torch._C
_ORDINARY_KEYS = "CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA"


def _other_keys() -> int:
    """The bits that stand for any other dispatch key."""
    keys = _C.DispatchKeySet(_C.DispatchKey.ADInplaceOrView)
    for name in _ORDINARY_KEYS:
        keys = keys.add(getattr(_C.DispatchKey, name))
    return ~int(keys.raw_repr())


_OTHER_KEYS, _ORDINARY_TYPES = _other_keys(), (torch.Tensor, torch.nn.Parameter)
_compilers_callback = _C._dynamo.eval_frame.get_eval_frame_callback


def is_eager(data: torch.Tensor, *inputs: object) -> bool:
    """Whether nothing traces, transforms or watches operators, and the packed data and the inputs are ordinary."""
    if (
        is_dynamo_compiling()
        or _compilers_callback() is not None  # even a function that the compiler skips has its callees compiled
        or _C._is_torch_function_mode_enabled()
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or type(data) is not torch.Tensor
        or data.is_meta
    ):
        return False
    for tensor in inputs:
        if tensor is not None and (
            type(tensor) not in _ORDINARY_TYPES or _C._dispatch_keys(tensor).raw_repr() & _OTHER_KEYS
        ):
            return False
    return True
