"""The matrices that vLLM keeps in one layer. Each may have a format of its own, or be dense."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from qgen.torch.layers import packed_product
from qgen.torch.operators import fused, ops
from qgen.torch.operators.products import Product
from qgen.torch.packed import Packed


class Dense(nn.Module):
    """A matrix that the file has in plain numbers."""

    values: Tensor

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.register_buffer("values", values.contiguous())


class SideBySide(nn.Module):
    """Gives the products of its matrices next to each other. If all are packed, they share a launch."""

    def __init__(self, matrices: Sequence[Packed | Dense]) -> None:
        super().__init__()
        self.matrices: Any = nn.ModuleList(matrices)
        self.is_packed = all(isinstance(matrix, Packed) for matrix in matrices)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.is_packed and len(self.matrices) == 1:
            return ops.product(x, *self.matrices[0].operands(), bias)
        if self.is_packed:
            data, formats, shapes = ([matrix.operands()[index] for matrix in self.matrices] for index in range(3))
            return fused.fused_product(Product(x, data, formats, shapes, bias=bias))
        each = [
            ops.product(x, *matrix.operands(), None) if isinstance(matrix, Packed) else x @ matrix.values.T
            for matrix in self.matrices
        ]
        y = torch.cat(each, dim=-1) if len(each) > 1 else each[0]
        return y if bias is None else y + bias


class Shuffled(SideBySide):
    """The packed columns are in another order than the model's. Column j of them takes the input `inputs[j]`."""

    inputs: Tensor

    def __init__(self, matrices: Sequence[Packed | Dense], inputs: Tensor) -> None:
        super().__init__(matrices)
        self.register_buffer("inputs", inputs)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return super().forward(x.index_select(-1, self.inputs), bias)


class Gated(nn.Module):
    """Gate, up and their activation in one launch. The bias has the gate's values first."""

    def __init__(self, gate: Packed, up: Packed, activation: str) -> None:
        super().__init__()
        self.gate, self.up, self.activation = gate, up, activation

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        gate_bias, up_bias = (None, None) if bias is None else bias.chunk(2)
        return packed_product(x, self.up, self.gate, activation=self.activation, bias=up_bias, gate_bias=gate_bias)


class Vocabulary(nn.Module):
    """An embedding or an output layer. Tied ones share one of these."""

    def __init__(self, matrix: Packed | Dense) -> None:
        super().__init__()
        self.matrix = matrix

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if isinstance(self.matrix, Dense):
            return functional.linear(x, self.matrix.values, bias)
        return ops.output_product(x, *self.matrix.operands(), bias)

    def rows(self, ids: Tensor) -> Tensor:
        if isinstance(self.matrix, Dense):
            return functional.embedding(ids, self.matrix.values)
        return ops.look_up(ids, *self.matrix.operands(), self.matrix.like.dtype)
