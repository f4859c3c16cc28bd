"""Tells when a call may leave out torch's dispatcher, because that would do nothing but autograd and autocast."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

_C: Any = torch._C
_ORDINARY_KEYS = "CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView"


def _other_keys() -> int:
    """The bits that stand for any other dispatch key."""
    keys = _C.DispatchKeySet(_C.DispatchKey.BackendSelect)
    for name in _ORDINARY_KEYS:
        keys = keys.add(getattr(_C.DispatchKey, name))
    return ~int(keys.raw_repr())


_OTHER_KEYS, _ORDINARY_TYPES = _other_keys(), (torch.Tensor, torch.nn.Parameter)
_compilers_callback = _C._dynamo.eval_frame.get_eval_frame_callback


def is_eager(*tensors: object) -> bool:
    """Whether nothing compiles, traces, transforms or watches operators, and all but None are ordinary tensors."""
    # Within `torch.compile`, even a function that is not being compiled would have the ones that it calls compiled.
    if is_dynamo_compiling() or _compilers_callback() is not None or _C._is_torch_function_mode_enabled():
        return False
    keys = _C._dispatch_tls_local_include_set().raw_repr()  # dispatch modes, functorch and the tracer each add one
    for tensor in tensors:
        if tensor is not None:
            if type(tensor) not in _ORDINARY_TYPES:
                return False
            keys |= _C._dispatch_keys(tensor).raw_repr()
    return not keys & _OTHER_KEYS
