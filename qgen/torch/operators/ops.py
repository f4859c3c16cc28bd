"""The plain operators. Each takes a `Packed`'s `operands()`: its data, its format's key and its shape."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.library import custom_op

from qgen.torch.operators import backends
from qgen.torch.operators.backends import ACTIVATIONS, Stored
from qgen.torch.operators.logits import float32_logits
from qgen.torch.operators.products import Product


@custom_op("qgen::matmul", mutates_args=())
def matmul(x: Tensor, data: Tensor, format: str, shape: Sequence[int], bias: Tensor | None) -> Tensor:
    return backends.multiply(x, None, Stored(data, format, tuple(shape)), bias)


@custom_op("qgen::logits", mutates_args=())
def logits(x: Tensor, data: Tensor, format: str, shape: Sequence[int], bias: Tensor | None) -> Tensor:
    return float32_logits(x, Stored(data, format, tuple(shape)), bias)


@custom_op("qgen::matmul_experts", mutates_args=())
def matmul_experts(
    x: Tensor, data: Tensor, format: str, shape: Sequence[int], bias: Tensor | None, ids: Tensor
) -> Tensor:
    return backends.multiply(x, ids, Stored(data, format, tuple(shape)), bias)


@custom_op("qgen::gated", mutates_args=())
def gated(
    x: Tensor,
    data: Tensor,
    format: str,
    shape: Sequence[int],
    bias: Tensor | None,
    ids: Tensor | None,
    gate: Tensor,
    gate_bias: Tensor | None,
    activation: str,
) -> Tensor:
    product = Product(x, [data], [format], [shape], ids=ids, bias=bias, activation=activation)
    return product._replace(gate=gate, gate_format=format, gate_bias=gate_bias).run()


@custom_op("qgen::embedding", mutates_args=())
def embedding(ids: Tensor, data: Tensor, format: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return Stored(data, format, tuple(shape)).rows(ids, dtype)


@custom_op("qgen::matmul_back", mutates_args=())
def matmul_back(gradient: Tensor, data: Tensor, format: str, shape: Sequence[int], ids: Tensor | None) -> Tensor:
    return backends.multiply_back(gradient, ids, Stored(data, format, tuple(shape)))


def product(
    x: Tensor, data: Tensor, format: str, shape: Sequence[int], bias: Tensor | None, ids: Tensor | None
) -> Tensor:
    y: Tensor = (
        matmul(x, data, format, shape, bias) if ids is None else matmul_experts(x, data, format, shape, bias, ids)
    )
    return y


# ---- Shapes, for tracing


def _fake_product(
    x: Tensor, data: Any, format: Any, shape: Any, bias: Any, ids: Tensor | None = None, *_: Any
) -> Tensor:
    return x.new_empty(*(x.shape[:-1] if ids is None else ids.shape), shape[-2])


for _op in (matmul, matmul_experts, gated):
    _op.register_fake(_fake_product)
logits.register_fake(lambda x, data, format, shape, bias: x.new_empty(*x.shape[:-1], shape[0], dtype=torch.float32))
embedding.register_fake(lambda ids, data, format, shape, dtype: ids.new_empty(*ids.shape, shape[-1], dtype=dtype))
matmul_back.register_fake(
    lambda gradient, data, format, shape, ids: gradient.new_empty(*gradient.shape[:-1], shape[-1])
)


# ---- Gradients. A product keeps only its packed weights and ids; a gated one also keeps its inputs, and runs again.


class _Inputs(NamedTuple):
    """The arguments of `gated`. Those of every other product are the first few of them."""

    x: Any
    data: Any
    format: Any
    shape: Any
    bias: Any
    ids: Any = None
    gate: Any = None
    gate_bias: Any = None
    activation: Any = None


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    given = _Inputs(*inputs)
    ctx.format, ctx.shape, ctx.activation = given.format, given.shape, given.activation
    ctx.x_shape, ctx.x_dtype = given.x.shape, given.x.dtype
    to_run_again = () if given.gate is None else (given.x, given.bias, given.gate, given.gate_bias)
    ctx.save_for_backward(given.data, given.ids, *to_run_again)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    data, ids, *kept = ctx.saved_tensors
    needs = _Inputs(*ctx.needs_input_grad)
    branches = {"bias": (data, gradient)}  # by the name of a bias: its weights, and the gradient of their product
    if kept:
        x, bias, gate, gate_bias = kept
        up, gating = (product(x, w, ctx.format, ctx.shape, b, ids) for w, b in ((data, bias), (gate, gate_bias)))
        branches = {
            "bias": (data, gradient * ACTIVATIONS[ctx.activation](gating)),
            "gate_bias": (gate, _activation_back(ctx.activation, gradient * up, gating)),
        }
    found = {
        name: _bias_gradient(part.reshape(-1, ctx.shape[-2]), ids, ctx.shape)
        for name, (_, part) in branches.items()
        if getattr(needs, name)
    }
    if needs.x:
        first, *others = (
            matmul_back(part.to(ctx.x_dtype), w, ctx.format, ctx.shape, ids) for w, part in branches.values()
        )
        found["x"] = sum(others, first).sum_to_size(ctx.x_shape)
    return tuple(found.get(name) for name in _Inputs._fields[: len(ctx.needs_input_grad)])


def _activation_back(activation: str, gradient: Tensor, gating: Tensor) -> Any:
    if activation == "silu":
        return torch.ops.aten.silu_backward(gradient, gating)
    return torch.ops.aten.gelu_backward(gradient, gating, approximate="tanh" if activation == "gelu_tanh" else "none")


def _bias_gradient(gradient: Tensor, ids: Tensor | None, shape: Sequence[int]) -> Tensor:
    if ids is None:
        return gradient.sum(dim=0)
    return (torch.arange(shape[0], device=ids.device)[:, None] == ids.reshape(-1)).to(gradient.dtype) @ gradient


# ---- Autocast. `register_autocast` would fix the dtype; this follows the one that is set.


def _autocasting(op: Any, device: str) -> Any:
    def call(*inputs: Any) -> Any:
        dtype = torch.get_autocast_dtype(device)
        with torch.autocast(device, enabled=False):
            return op(*(v.to(dtype) if isinstance(v, Tensor) and v.is_floating_point() else v for v in inputs))

    return call


_library = torch.library.Library("qgen", "FRAGMENT")  # type: ignore[no-untyped-call]
for _name, _op in {"matmul": matmul, "logits": logits, "matmul_experts": matmul_experts, "gated": gated}.items():
    _op.register_autograd(_backward, setup_context=_keep)
    for _device in ("cpu", "cuda"):
        _library.impl(_name, _autocasting(_op, _device), f"Autocast{_device.upper()}")  # type: ignore[no-untyped-call]
