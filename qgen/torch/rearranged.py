"""Packed layers whose file has the weights in another arrangement than transformers, which cannot be undone packed."""

import torch
from torch import Tensor

from qgen.torch.layers import Linear
from qgen.torch.operators import ops
from qgen.torch.packed import Packed
from qgen.torch.stand_in import StandIn, all_rows


class ShuffledLinear(Linear):
    """Column j of the weights is column `columns[j]` of the packed ones. So the input is shuffled to match those."""

    columns: Tensor
    inputs: Tensor

    def __init__(self, packed: Packed, columns: Tensor, bias: Tensor | None = None) -> None:
        super().__init__(packed, bias)
        self.register_buffer("columns", columns.to(packed.like.device), persistent=False)
        self.register_buffer("inputs", columns.argsort().to(packed.like.device), persistent=False)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return StandIn(self.packed, decode=self.dense_weights)

    def dense_weights(self) -> Tensor:
        return all_rows(self.packed)[:, self.columns]

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.index_select(-1, self.inputs))


class SplitLinear(Linear):
    """Gives each head's keys and then its values. `packed` has the rows for the values, head after head.

    `for_keys` has each head's matrix transposed, so no kernel can multiply by it. It is decoded for each call.
    """

    def __init__(self, for_keys: Packed, for_values: Packed) -> None:
        super().__init__(for_values)
        self.for_keys, self.heads = for_keys, for_keys.shape[0] // self.in_features
        self.out_features += self.heads * for_keys.shape[1]

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return StandIn(self.packed, (self.out_features, self.in_features), decode=self.dense_weights)

    def dense_weights(self) -> Tensor:
        for_values = torch.unflatten(all_rows(self.packed), 0, (self.heads, -1))
        return torch.cat([self._key_weights().mT, for_values], dim=1).flatten(0, 1)

    def forward(self, input: Tensor) -> Tensor:
        values = torch.unflatten(ops.product(input, *self.packed.operands(), None), -1, (self.heads, -1))
        keys = torch.einsum("...c,hck->...hk", input, self._key_weights().to(input.dtype))
        return torch.cat([keys.to(values.dtype), values], dim=-1).flatten(-2)

    def _key_weights(self) -> Tensor:
        """[heads, columns, a head's keys]"""
        return torch.unflatten(all_rows(self.for_keys), 0, (self.heads, -1))
