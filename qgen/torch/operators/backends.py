"""What the operators do: run the kernels on a GPU, or decode a slab of rows at a time on the CPU."""

import hashlib
import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.codegen.lowering.tile import TILE_ROWS
from qgen.runtime import operations
from qgen.runtime.device import Buffer
from qgen.runtime.problem import round_up
from qgen.runtime.weights import Weights

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
_SLAB_WEIGHTS = {"cpu": 1 << 22, "cuda": 1 << 25}
_formats: dict[str, Format] = {}


def format_key(fmt: Format) -> str:
    """Operators take no Python objects, so they know a format by this."""
    key = f"{fmt.name}-{hashlib.sha256(repr(fmt.source).encode()).hexdigest()[:16]}"
    _formats[key] = fmt
    return key


class Stored(NamedTuple):
    """On the CPU, `data` holds GGUF's rows; on a GPU it is flat, and holds tiles."""

    data: Tensor
    format: str
    shape: tuple[int, ...]

    @property
    def runs_kernels(self) -> bool:
        return self.data.is_cuda

    def weights(self) -> Weights:
        return _weights(self.data.data_ptr(), self.data.shape, self.data.get_device(), self.format, self.shape)

    def slabs(self, expert: int, dtype: torch.dtype, most_rows: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        rows, columns = self.shape[-2:]
        step = max(1, min(most_rows or rows, _SLAB_WEIGHTS[self.data.device.type] // columns))
        for first in range(0, rows, step):
            ids = torch.arange(first, min(first + step, rows), device=self.data.device)
            yield slice(first, first + step), self.rows(ids, dtype, expert)

    def rows(self, ids: Tensor, dtype: torch.dtype, expert: int = 0) -> Tensor:
        *experts, rows, columns = self.shape
        if self.data.is_cuda and not experts:
            return operations.embedding(ids, self.weights(), dtype=dtype)
        if self.data.is_cuda:  # as tiles, a stack is one matrix in which each expert has whole strips
            flat = self._replace(shape=(experts[0] * round_up(rows, TILE_ROWS), columns))
            return flat.rows(ids + expert * round_up(rows, TILE_ROWS), dtype)
        chosen = operations.checked_ids(_on_cpu(ids).numpy(), 0, rows, "row")
        packed = self.data.numpy().reshape(math.prod(experts), rows, -1)[expert, chosen]
        return torch.from_numpy(_formats[self.format].dequantize(packed)).to(dtype)


@lru_cache(maxsize=8192)
def _weights(pointer: int, size: tuple[int, ...], ordinal: int, key: str, shape: tuple[int, ...]) -> Weights:
    """It owns no memory, so it is harmless once its tensor is gone."""
    if len(size) != 1:
        raise Error("the weights are on a GPU, but were not moved there by their layer's .to()")
    return Weights.in_buffer(_formats[key], shape, f"cuda:{ordinal}", Buffer(pointer, size[0]))


def _on_cpu(tensor: Tensor) -> Tensor:
    if tensor.device.type != "cpu":
        raise Error(f"the input is on {tensor.device}, but the weights are on the CPU")
    return tensor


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
    x = _on_cpu(x).to(torch.promote_types(x.dtype, torch.float32))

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


def multiply_back(gradient: Tensor, ids: Tensor | None, weights: Stored) -> Tensor:
    """gradient @ W. With experts it waits for the GPU, to learn which are in use."""

    def product(tokens: Tensor, expert: int) -> Tensor:
        parts = (tokens[..., rows] @ slab for rows, slab in weights.slabs(expert, gradient.dtype))
        total = next(parts).to(torch.promote_types(gradient.dtype, torch.float32))
        return sum(parts, total).to(gradient.dtype)

    if ids is None:
        return product(gradient, 0).contiguous()
    result = gradient.new_zeros(*ids.shape, weights.shape[-1])
    for expert in torch.unique(ids[(ids >= 0) & (ids < weights.shape[0])]).tolist():
        result[ids == expert] = product(gradient[ids == expert], expert)
    return result
