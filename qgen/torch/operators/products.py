"""A product with the steps around it, which the kernels run as one and torch runs one by one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qgen.codegen.errors import Error
from qgen.runtime import operations
from qgen.runtime.signatures import MAX_SEGMENTS, check_eps
from qgen.torch.operators import backends
from qgen.torch.operators.backends import ACTIVATIONS, Stored, widened

Multiply = Callable[[Tensor, Tensor | None, Stored, Tensor | None], Tensor]  # of x, ids, weights and bias


def normed(x: Tensor, gains: Tensor | None, eps: float) -> Tensor:
    return x if gains is None else functional.rms_norm(widened(x), x.shape[-1:], eps=eps) * gains


def check_floats(name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
    """torch would broadcast what the kernels refuse."""
    if tensor is not None and (tuple(tensor.shape) != tuple(shape) or not tensor.is_floating_point()):
        raise Error(f"{name} must be floats {list(shape)}, not {tensor.dtype} {list(tensor.shape)}")


class Product(NamedTuple):
    """The arguments of the operator `fused`, in their order. They mean what they mean to `qgen.matmul_experts`."""

    x: Tensor
    data: Sequence[Tensor]
    formats: Sequence[str]
    shapes: Sequence[Sequence[int]]
    ids: Tensor | None = None
    norm: Tensor | None = None
    eps: float = 1e-5
    bias: Tensor | None = None
    gate: Tensor | None = None
    gate_format: str | None = None
    gate_bias: Tensor | None = None
    activation: str = "silu"
    mix: Tensor | None = None
    residual: Tensor | None = None

    @property
    def matrices(self) -> list[Stored]:
        return [Stored(*own) for own in zip(self.data, self.formats, map(tuple, self.shapes), strict=True)]

    @property
    def gate_matrix(self) -> Stored | None:
        if self.gate is None or self.gate_format is None:
            return None
        return Stored(self.gate, self.gate_format, tuple(self.shapes[0]))

    def tensors(self) -> list[Any]:
        """The packed data comes first, and absent ones are None. torch 2.10 could not trace this as a property."""
        return [*self.data, self.x, self.ids, self.norm, self.bias, self.gate, self.gate_bias, self.mix, self.residual]

    def checked_shape(self) -> tuple[int, ...]:
        """The result's shape, if the arguments fit each other."""
        self._check_options()
        x, ids, (*experts, _, columns) = self.x, self.ids, self.shapes[0]
        if ids is not None and (not ids.ndim or x.shape[:-1] not in (ids.shape, (*ids.shape[:-1], 1))):
            raise Error(f"x is [..., 1 or k, columns] and ids [..., k], not {list(x.shape)} and {list(ids.shape)}")
        rows, products = sum(shape[-2] for shape in self.shapes), x.shape[:-1] if ids is None else ids.shape
        shape = (*(products if self.mix is None else products[:-1]), rows)
        check_floats("x", x, (*x.shape[:-1], columns))
        check_floats("norm", self.norm, (columns,))
        check_floats("bias", self.bias, (*experts, rows))
        check_floats("gate_bias", self.gate_bias, (*experts, rows))
        check_floats("mix", self.mix, products)
        check_floats("residual", self.residual, shape)
        return shape

    def _check_options(self) -> None:
        has_experts, has_gate = self.ids is not None, self.gate is not None
        most = 1 if has_experts or has_gate else MAX_SEGMENTS
        if not 1 <= len(self.data) == len(self.formats) == len(self.shapes) <= most:
            raise Error(f"this product takes the data, formats and shapes of at least 1 and at most {most} matrices")
        if any(len(shape) != 2 + has_experts or shape[-1] != self.shapes[0][-1] for shape in self.shapes):
            raise Error(f"a product takes matrices of equal columns, or experts with ids, not the shapes {self.shapes}")
        if has_gate != (self.gate_format is not None) or (self.gate_bias is not None and not has_gate):
            raise Error("a gated product needs both `gate` and `gate_format`")
        if self.mix is not None and not has_experts:
            raise Error("mix needs experts and their ids")
        if self.activation not in ACTIVATIONS:
            raise Error(f"unknown activation {self.activation!r}; there are {', '.join(ACTIVATIONS)}")
        check_eps(self.eps)

    def step_by_step(self, multiply: Multiply) -> Tensor:
        """The result from plain products, in whichever dtype torch gives the last step."""
        x, matrices = normed(self.x, self.norm, self.eps).to(self.x.dtype), self.matrices
        rows = [matrix.shape[-2] for matrix in matrices]
        biases = [None] * len(rows) if self.bias is None else torch.split(self.bias, rows, dim=-1)
        parts = [multiply(x, self.ids, matrix, bias) for matrix, bias in zip(matrices, biases, strict=True)]
        y = torch.cat(parts, dim=-1) if len(parts) > 1 else parts[0]
        if gate := self.gate_matrix:
            y = ACTIVATIONS[self.activation](multiply(x, self.ids, gate, self.gate_bias), y)
        if self.mix is not None:
            y = (y * self.mix.unsqueeze(-1)).sum(dim=-2)
        return y if self.residual is None else y + self.residual

    def run(self, out: Tensor | None = None) -> Tensor:
        """Records no gradients. Without `out`, the result has x's dtype."""
        matrices, gate = self.matrices, self.gate_matrix
        if not matrices[0].runs_kernels:
            with torch.autocast("cpu", enabled=False):
                y = self._replace(x=widened(self.x)).step_by_step(backends.multiply)
            return y.to(self.x.dtype).contiguous() if out is None else out.copy_(y)
        names = "norm", "eps", "bias", "gate_bias", "activation", "residual"
        options: dict[str, Any] = {name: getattr(self, name) for name in names}
        options |= {"gate": gate and gate.weights(), "out": out}
        if self.ids is None:
            return operations.matmul(self.x, [matrix.weights() for matrix in matrices], **options)
        return operations.matmul_experts(self.x, matrices[0].weights(), self.ids, mix=self.mix, **options)
