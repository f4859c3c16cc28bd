"""The plain operators. Each takes a `Packed`'s `operands()`: its data, its format's key and its shape."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from qgen.torch.operators import backends, prepared
from qgen.torch.operators.backends import ACTIVATIONS, CLAMP, CLAMPED_SLOPE, Stored, in_dtype
from qgen.torch.operators.eager import is_eager
from qgen.torch.operators.logits import float32_logits
from qgen.torch.operators.products import Product


@custom_op("qgen::matmul", mutates_args=())
def matmul(x: Tensor, data: Tensor, format: str, shape: Sequence[int], bias: Tensor | None) -> Tensor:
    return _multiply(x, data, format, shape, bias, None)


@custom_op("qgen::logits", mutates_args=())
def logits(x: Tensor, data: Tensor, format: str, shape: Sequence[int], bias: Tensor | None) -> Tensor:
    return _logits(x, data, format, shape, bias)


@custom_op("qgen::matmul_experts", mutates_args=())
def matmul_experts(
    x: Tensor, data: Tensor, format: str, shape: Sequence[int], bias: Tensor | None, ids: Tensor
) -> Tensor:
    return _multiply(x, data, format, shape, bias, ids)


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
    return backends.multiply_back(gradient, data, format, tuple(shape), ids).to(gradient.dtype).contiguous()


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


def _keep(ctx: Any, x: Tensor, data: Tensor, format: str, shape: Sequence[int], ids: Tensor | None, *more: Any) -> None:
    ctx.description = format, tuple(shape), x.dtype, None if ids is None else x.shape
    ctx.save_for_backward(data, ids, *more)


def _keep_plain(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, data, format, shape, _, *ids = inputs
    _keep(ctx, x, data, format, shape, ids[0] if ids else None)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad  # of x, data, format, shape, bias, and the ids if the operator takes them
    data, ids = ctx.saved_tensors
    x_gradient, bias_gradient = _gradients(ctx, gradient, data, ids, needs[0], needs[4])
    return (x_gradient, None, None, None, bias_gradient, None)[: len(needs)]


def _keep_gated(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, data, format, shape, bias, ids, gate, gate_bias, ctx.activation = inputs
    _keep(ctx, x, data, format, shape, ids, x, bias, gate, gate_bias)


def _gated_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    data, ids, x, bias, gate, gate_bias = ctx.saved_tensors
    format, shape, *_ = ctx.description
    needs_x, _, _, _, needs_bias, _, _, needs_gate_bias, _ = ctx.needs_input_grad
    up, gating = product(x, data, format, shape, bias, ids), product(x, gate, format, shape, gate_bias, ids)
    of_gating, of_up = _activation_back(ctx.activation, gradient, gating, up)
    through_up, bias_gradient = _gradients(ctx, of_up, data, ids, needs_x, needs_bias)
    through_gate, gate_bias_gradient = _gradients(ctx, of_gating, gate, ids, needs_x, needs_gate_bias)
    x_gradient = None if through_up is None or through_gate is None else through_up + through_gate
    return x_gradient, None, None, None, bias_gradient, None, None, gate_bias_gradient, None


def _gradients(
    ctx: Any, gradient: Tensor, data: Tensor, ids: Tensor | None, needs_x: bool, needs_bias: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of x and of the bias, from that of one product."""
    format, shape, x_dtype, x_shape = ctx.description
    bias_gradient = _bias_gradient(gradient.reshape(-1, shape[-2]), ids, shape) if needs_bias else None
    if not needs_x:
        return None, bias_gradient
    gradient = in_dtype(gradient, x_dtype)
    if is_eager(data) if ids is None else is_eager(data, gradient, ids):  # without ids, only `@` reads the gradient
        x_gradient = backends.multiply_back(gradient, data, format, shape, ids)
    else:
        x_gradient = matmul_back(gradient, data, format, shape, ids)
    return x_gradient if ids is None else x_gradient.sum_to_size(x_shape), bias_gradient


def _activation_back(activation: str, gradient: Tensor, gating: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the gate's product and of the other one."""
    aten = torch.ops.aten
    if activation == "clamped_swiglu":
        clamped = gating.clamp(max=CLAMP)
        of_gating = aten.silu_backward(gradient * (up.clamp(-CLAMP, CLAMP) + 1), CLAMPED_SLOPE * clamped)
        of_up = gradient * clamped * torch.sigmoid(CLAMPED_SLOPE * clamped)
        return of_gating * (gating <= CLAMP), of_up * (up.abs() <= CLAMP)
    of_up = ACTIVATIONS[activation](gating, gradient)
    if activation == "silu":
        return aten.silu_backward(gradient * up, gating), of_up
    return aten.gelu_backward(gradient * up, gating, approximate="tanh" if activation == "gelu_tanh" else "none"), of_up


def _bias_gradient(gradient: Tensor, ids: Tensor | None, shape: Sequence[int]) -> Tensor:
    if ids is None:
        return gradient.sum(dim=0)
    return (torch.arange(shape[0], device=ids.device)[:, None] == ids.reshape(-1)).to(gradient.dtype) @ gradient


for _op in (matmul, logits, matmul_experts):
    _op.register_autograd(_backward, setup_context=_keep_plain)
gated.register_autograd(_gated_backward, setup_context=_keep_gated)


# ---- Autocast. `register_autocast` would fix the dtype; this follows the one that is set.


def _autocast(device: str, function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    dtype = torch.get_autocast_dtype(device)
    with torch._C._DisableAutocast():
        return function(*[in_dtype(v, dtype) if isinstance(v, Tensor) and v.is_floating_point() else v for v in inputs])


_library = torch.library.Library("qgen", "FRAGMENT")  # type: ignore[no-untyped-call]
for _name, _op in {"matmul": matmul, "logits": logits, "matmul_experts": matmul_experts, "gated": gated}.items():
    for _device in ("cpu", "cuda"):
        _kernel = partial(_autocast, _device, _op)
        _library.impl(_name, _kernel, f"Autocast{_device.upper()}")  # type: ignore[no-untyped-call]


# ---- What the layers call. In eager mode they do an operator's work themselves, because the dispatcher takes longer
# than a small product.


def _with_eager_way(operator: Callable[..., Tensor], multiply: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`multiply` does the work of `operator`. Both take the same arguments as the function that is returned."""

    class QgenProduct(torch.autograd.Function):
        backward = staticmethod(_backward)

        @staticmethod
        def forward(ctx: Any, x: Tensor, data: Tensor, format: str, shape: Any, bias: Any, ids: Any) -> Tensor:
            _keep(ctx, x, data, format, shape, ids)
            return multiply(x, data, format, shape, bias, ids)

    # What `Function.apply` adds to this is for functorch, which is not eager mode.
    recorded: Callable[..., Tensor] = super(torch.autograd.Function, QgenProduct).apply

    def call(
        x: Tensor, data: Tensor, format: str, shape: Sequence[int], bias: Tensor | None, ids: Tensor | None = None
    ) -> Tensor:
        if not is_eager(data, x, bias, ids):
            return operator(x, data, format, shape, bias, ids)
        if torch.is_autocast_enabled(device := "cuda" if x.is_cuda else "cpu"):
            return _autocast(device, call, x, data, format, shape, bias, ids)
        if (x.requires_grad or (bias is not None and bias.requires_grad)) and torch.is_grad_enabled():
            return recorded(x, data, format, shape, bias, ids)
        return multiply(x, data, format, shape, bias, ids)

    return call


def _multiply(
    x: Tensor, data: Tensor, format: str, shape: Sequence[int], bias: Tensor | None, ids: Tensor | None
) -> Tensor:
    if ids is None and data.is_cuda:  # the usual case, with the least Python
        return prepared.linear(x, data, format, tuple(shape), bias)
    return backends.multiply(x, ids, Stored(data, format, tuple(shape)), bias)


def _logits(x: Tensor, data: Tensor, format: str, shape: Sequence[int], bias: Tensor | None, _: None = None) -> Tensor:
    return float32_logits(x, Stored(data, format, tuple(shape)), bias)


product = _with_eager_way(
    lambda *inputs: matmul(*inputs[:-1]) if inputs[-1] is None else matmul_experts(*inputs), _multiply
)
output_product = _with_eager_way(lambda *inputs: logits(*inputs[:-1]), _logits)


def look_up(ids: Tensor, data: Tensor, format: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if is_eager(data, ids):
        return Stored(data, format, tuple(shape)).rows(ids, dtype)
    rows: Tensor = embedding(ids, data, format, shape, dtype)
    return rows
