"""The operators `fused`, `fused_out` and `choose_experts`, which each do several steps of a layer in one call.

The kernels keep no intermediate results, so these operators are composite. When a gradient is needed they call the
plain operators step by step, and autograd records those. Otherwise they call an inner operator, which runs kernels.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from qgen.codegen.errors import Error
from qgen.runtime import routing
from qgen.runtime.signatures import check_eps
from qgen.torch.operators import ops
from qgen.torch.operators.eager import is_eager
from qgen.torch.operators.products import Product, check_floats, normed

# The fields of `Product`, as torch's schemas spell them.
_PRODUCT = (
    "Tensor x, Tensor[] data, str[] formats, int[][] shapes, Tensor? ids=None, Tensor? norm=None, float eps=1e-05, "
    "Tensor? bias=None, Tensor? gate=None, str? gate_format=None, Tensor? gate_bias=None, str activation='silu', "
    "Tensor? mix=None, Tensor? residual=None"
)
_WRITES_PRODUCT = f"(Tensor(a!) out, {_PRODUCT}) -> ()"


def _composite(name: str, schema: str | None = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        torch.library.define(f"qgen::{name}", schema or torch.library.infer_schema(function, mutates_args=()))
        torch.library.impl(f"qgen::{name}", "CompositeImplicitAutograd", function)
        operator: Callable[..., Any] = getattr(torch.ops.qgen, name).default
        return operator

    return register


def _needs_gradient(*arguments: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in arguments)


# ---- Products


@_composite("fused", f"({_PRODUCT}) -> Tensor")
def fused(*arguments: Any) -> Tensor:
    return _result(Product(*arguments), directly=False)


def fused_product(product: Product) -> Tensor:
    """What the layers call in the place of `fused`."""
    y: Tensor = _result(product, directly=True) if is_eager(*product.tensors()) else fused(*product)
    return y


def _result(product: Product, directly: bool) -> Tensor:
    product.checked_shape()
    dtype = _result_dtype(product)
    if _needs_gradient(*product):
        return _with_gradients(product).to(dtype)
    y: Tensor = _in_new_memory(dtype, product) if directly else _new_product(dtype, *product)
    return y


def _in_new_memory(dtype: torch.dtype, product: Product) -> Tensor:
    """Without an `out`, nothing has to be checked for overlaps."""
    return product.run(None if dtype is product.x.dtype else product.x.new_empty(product.checked_shape(), dtype=dtype))


@custom_op("qgen::_new_product", mutates_args=(), schema=f"(ScalarType dtype, {_PRODUCT}) -> Tensor")
def _new_product(dtype: torch.dtype, *arguments: Any) -> Tensor:
    """An operator that writes to an argument would take the dispatcher twice as long."""
    return _in_new_memory(dtype, Product(*arguments))


@_new_product.register_fake
def _fake_product(dtype: torch.dtype, x: Tensor, *arguments: Any) -> Tensor:
    return x.new_empty(Product(x, *arguments).checked_shape(), dtype=dtype)


@_composite("fused_out", _WRITES_PRODUCT)
def fused_out(out: Tensor, *arguments: Any) -> None:
    product = Product(*arguments)
    check_floats("out", out, product.checked_shape())
    if _needs_gradient(out, *product):
        # The backward pass may need an input that `out` overwrites.
        copies = (
            value.clone() if isinstance(value, Tensor) and value.is_floating_point() else value for value in product
        )
        out.copy_(_with_gradients(Product._make(copies)))
    else:
        _run_product(out, *product)


@custom_op("qgen::_run_product", mutates_args=["out"], schema=_WRITES_PRODUCT)
def _run_product(out: Tensor, *arguments: Any) -> None:
    Product(*arguments).run(out)


def _with_gradients(product: Product) -> Tensor:
    return product.step_by_step(lambda x, ids, weights, bias: ops.product(x, *weights, bias, ids))


def _result_dtype(product: Product) -> torch.dtype:
    """Under autocast it is what the separate steps would give, so a float32 residual is not rounded."""
    device = product.x.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return product.x.dtype
    dtype = torch.get_autocast_dtype(device)
    return dtype if product.residual is None else torch.promote_types(dtype, product.residual.dtype)


# ---- The router

# Each weighting's mix, from all logits and the ids of the chosen ones.
_WEIGHTINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "softmax_of_chosen": lambda logits, ids: logits.gather(-1, ids).softmax(dim=-1),
    "softmax": lambda logits, ids: logits.softmax(dim=-1).gather(-1, ids),
    "sigmoid": lambda logits, ids: logits.gather(-1, ids).sigmoid(),
}


@_composite("choose_experts")
def choose_experts(
    x: Tensor,
    router: Tensor,
    top_k: int,
    norm: Tensor | None = None,
    eps: float = 1e-5,
    weighting: str = "softmax_of_chosen",
) -> tuple[Tensor, Tensor]:
    if router.ndim != 2 or not 1 <= top_k <= router.shape[0]:
        raise Error(f"cannot choose {top_k} experts with a router [experts, columns] of {list(router.shape)}")
    if weighting not in _WEIGHTINGS:
        raise Error(f"unknown weighting {weighting!r}; there are {', '.join(_WEIGHTINGS)}")
    check_floats("x", x, (*x.shape[:-1], router.shape[1]))
    check_floats("norm", norm, router.shape[1:])
    check_eps(eps)
    choose = _choose_step_by_step if _needs_gradient(x, router, norm) else _run_router
    return choose(x, router, top_k, norm, eps, weighting)


def _choose_step_by_step(
    x: Tensor, router: Tensor, top_k: int, norm: Tensor | None, eps: float, weighting: str
) -> tuple[Tensor, Tensor]:
    """As in the kernel, the logits are float32, and of equal ones the first wins."""
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        logits = normed(x, norm, eps).float() @ router.float().T
        ids = logits.argsort(dim=-1, descending=True, stable=True)[..., :top_k]
        return ids.int().contiguous(), _WEIGHTINGS[weighting](logits, ids)


@custom_op("qgen::_run_router", mutates_args=())
def _run_router(
    x: Tensor, router: Tensor, top_k: int, norm: Tensor | None, eps: float, weighting: str
) -> tuple[Tensor, Tensor]:
    if not x.is_cuda:
        return _choose_step_by_step(x, router, top_k, norm, eps, weighting)
    return routing.choose_experts(x, router, top_k, norm=norm, eps=eps, weighting=weighting, device=x.device)


@_run_router.register_fake
def _fake_choice(x: Tensor, router: Tensor, top_k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:-1], top_k)
    return x.new_empty(shape, dtype=torch.int32), x.new_empty(shape, dtype=torch.float32)
