"""What the operators do: run the kernels on a GPU, or decode a slab of rows at a time on the CPU."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.codegen.lowering.tile import TILE_ROWS
from qgen.runtime import operations
from qgen.runtime.weights import MAX_LENGTH, Weights
from qgen.torch.operators import prepared
from qgen.torch.operators.keys import FORMATS

CLAMP, CLAMPED_SLOPE = 7.0, 1.702  # of "clamped_swiglu"


def _clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=CLAMP)
    return (up.clamp(-CLAMP, CLAMP) + 1) * gate * torch.sigmoid(CLAMPED_SLOPE * gate)


# Each gives the result of a gated product, from the gate's product and the other one.
ACTIVATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu": lambda gate, up: functional.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "clamped_swiglu": _clamped_swiglu,
}
_SLAB_WEIGHTS = {"cpu": 1 << 22, "cuda": 1 << 25}


class Stored(NamedTuple):
    """On the CPU, `data` holds GGUF's rows; on a GPU it is flat, and holds tiles."""

    data: Tensor
    format: str
    shape: tuple[int, ...]

    @property
    def runs_kernels(self) -> bool:
        return self.data.is_cuda

    def weights(self) -> Weights:
        return prepared.weights_in(*self)

    def slabs(self, expert: int, dtype: torch.dtype, most_rows: int = MAX_LENGTH) -> Iterator[tuple[slice, Tensor]]:
        """Decodes one matrix, some whole strips at a time."""
        rows, columns = self.shape[-2:]
        most_rows = min(most_rows, _SLAB_WEIGHTS["cuda" if self.data.is_cuda else "cpu"] // columns)
        step = TILE_ROWS * max(1, most_rows // TILE_ROWS)
        for first in range(0, rows, step):
            own, run = slice(first, first + step), range(first, min(first + step, rows))
            if self.data.is_cuda:
                yield own, prepared.decoded(*self, expert, run, dtype)
            else:
                yield own, self._decoded_on_cpu(expert, own, dtype)

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        if self.data.is_cuda:
            return operations.embedding(ids, self.weights(), dtype=dtype)
        return self._decoded_on_cpu(0, operations.checked_ids(_on_cpu(ids).numpy(), 0, self.shape[-2], "row"), dtype)

    def _decoded_on_cpu(self, expert: int, rows: slice | Array, dtype: torch.dtype) -> Tensor:
        packed = self.data.numpy().reshape(math.prod(self.shape[:-2]), self.shape[-2], -1)[expert, rows]
        return torch.from_numpy(FORMATS[self.format].dequantize(packed)).to(dtype)


def _on_cpu(tensor: Tensor) -> Tensor:
    if tensor.device.type != "cpu":
        raise Error(f"the input is on {tensor.device}, but the weights are on the CPU")
    return tensor


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def in_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` takes a microsecond even if it has nothing to do."""
    return x if x.dtype is dtype else x.to(dtype)


def multiply(x: Tensor, ids: Tensor | None, weights: Stored, bias: Tensor | None) -> Tensor:
    if not weights.runs_kernels:
        return _on_the_cpu(x, ids, weights, bias).to(x.dtype)
    if ids is None:
        return operations.matmul(x, weights.weights(), bias=bias)
    return operations.matmul_experts(x, weights.weights(), ids, bias=bias)


def _on_the_cpu(x: Tensor, ids: Tensor | None, weights: Stored, bias: Tensor | None) -> Tensor:
    *experts, rows, columns = weights.shape
    if x.shape[-1:] != (columns,):
        raise Error(f"the weights have {columns} columns, but x has the shape {list(x.shape)}")
    x = widened(_on_cpu(x))

    def product(tokens: Tensor, expert: int) -> Tensor:
        y = torch.cat([tokens @ slab.T for _, slab in weights.slabs(expert, x.dtype)], dim=-1)
        return y if bias is None else y + bias.reshape(-1, rows)[expert]

    if ids is None:
        return product(x, 0)
    operations.checked_ids(_on_cpu(ids).numpy(), -1, experts[0], "expert")
    y, inputs = x.new_zeros(*ids.shape, rows), x.expand(*ids.shape, columns)
    for expert in torch.unique(ids[ids >= 0]).tolist():
        y[ids == expert] = product(inputs[ids == expert], expert)
    return y


def multiply_back(gradient: Tensor, data: Tensor, format: str, shape: tuple[int, ...], ids: Tensor | None) -> Tensor:
    """gradient @ W. With experts it waits for the GPU, to learn which are in use."""
    if ids is None and data.is_cuda and shape[0] * shape[1] <= _SLAB_WEIGHTS["cuda"]:  # usual, so with the least Python
        return gradient.matmul(prepared.decoded(data, format, shape, 0, range(shape[0]), gradient.dtype))
    return _multiply_back_by_slabs(gradient, ids, Stored(data, format, shape))


def _multiply_back_by_slabs(gradient: Tensor, ids: Tensor | None, weights: Stored) -> Tensor:
    def product(tokens: Tensor, expert: int) -> Tensor:
        total: Any = None
        for index, (rows, slab) in enumerate(weights.slabs(expert, gradient.dtype)):
            part = tokens.narrow(-1, rows.start, len(slab)) @ slab
            # The parts are added up in float32, in which torch makes a single addition by itself.
            total = part if index == 0 else (total if index == 1 else widened(total)) + part
        return in_dtype(total, gradient.dtype)

    if ids is None:
        return product(gradient, 0)
    result = gradient.new_zeros(*ids.shape, weights.shape[-1])
    for expert in torch.unique(ids[(ids >= 0) & (ids < weights.shape[0])]).tolist():
        result[ids == expert] = product(gradient[ids == expert], expert)
    return result
