"""What a packed layer offers in the place of its dense weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qgen.codegen.errors import Error
from qgen.torch.operators import ops
from qgen.torch.packed import Packed


def all_rows(packed: Packed) -> Tensor:
    """A matrix, decoded on its own device."""
    return ops.look_up(torch.arange(packed.shape[0], device=packed.data.device), *packed.operands(), packed.like.dtype)


class StandIn(Tensor):
    """A packed layer's `.weight`. Other code asks it for its shape, dtype and device; it holds no values.

    PEFT's trainable tokens need two more things, which decode into a new tensor: a list of rows, and `index_copy`.
    `decode` gives the values of a layer whose packed weights are arranged differently.
    """

    packed: Packed
    decode: Callable[[], Tensor] | None

    @staticmethod
    def __new__(
        cls, packed: Packed, shape: tuple[int, ...] | None = None, decode: Callable[[], Tensor] | None = None
    ) -> "StandIn":
        make: Any = Tensor._make_wrapper_subclass
        stand_in: StandIn = make(cls, shape or packed.shape, dtype=packed.like.dtype, device=packed.data.device)
        stand_in.packed, stand_in.decode = packed, decode
        return stand_in

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<packed weights {list(self.shape)}>"

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        return self

    def __getitem__(self, index: Any) -> Tensor:
        if self.ndim != 2 or not isinstance(index, list):  # other indices may give views, and writes to them be lost
            raise _no_values("indexing")
        return self._rows(torch.arange(len(self), device=self.device)[index])

    def index_copy(self, dim: Any, index: Tensor, source: Tensor) -> Tensor:
        if self.ndim != 2:
            raise _no_values("index_copy")
        return self.decoded().index_copy_(dim, index, source)

    def decoded(self) -> Tensor:
        """The values of a single matrix, in a new tensor."""
        return self._rows(torch.arange(len(self), device=self.device))

    def _rows(self, ids: Tensor) -> Tensor:
        if self.decode:
            return self.decode()[ids]
        rows: Tensor = ops.embedding(ids, *self.packed.operands(), self.dtype)
        return rows

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" or (name == "requires_grad" and value):
            raise Error("packed weights cannot be changed or trained; train an adapter, or leave the layer dense")
        super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having one keeps torch's fused attention layers from reading the weights themselves."""
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise _no_values(function)


def _no_values(purpose: object) -> Error:
    return Error(f"a packed layer's .weight has no values for {purpose}; layer.packed.dequantize() gives them")
