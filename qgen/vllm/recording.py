"""Learns which part of each matrix goes where, by watching vLLM's own code load tensors that have no memory.

So vLLM alone decides how layers are fused, and what a rank holds.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from qgen.codegen.errors import Error
from qgen.models.filling import dense_values
from qgen.models.tensors import Split, Stored
from qgen.vllm.cutting import Part

_ATEN = torch.ops.aten


def _memory_of(tensor: Tensor) -> int:
    """All views of a tensor have the same, on the meta device too."""
    return int(tensor.untyped_storage()._cdata)


class _Source(NamedTuple):
    name: str
    stored: Stored | Split
    stand_in: Tensor  # kept, so that no other tensor gets its identity


class Recording(TorchDispatchMode):
    """Within it, a copy from a stand-in into one of `matrices` is only noted. Any other use gets the real values."""

    def __init__(self, matrices: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._parts: dict[int, dict[int, Part]] = {_memory_of(matrix): {} for matrix in matrices}  # by their first row
        self._sources: dict[int, _Source] = {}
        self._touched: set[int] = set()

    def stand_in(self, name: str, stored: Stored | Split) -> Tensor:
        tensor = torch.empty(stored.shape, dtype=torch.float32, device="meta")
        self._sources[_memory_of(tensor)] = _Source(name, stored, tensor)
        return tensor

    def parts_of(self, matrix: Tensor) -> list[Part]:
        return [part for _, part in sorted(self._parts[_memory_of(matrix)].items())]

    def has_written(self, tensor: Tensor) -> bool:
        return _memory_of(tensor) in self._touched

    def passed_over(self) -> list[str]:
        """The tensors that were not read although others of their layer were. A rank may lack whole layers."""
        layers = defaultdict[str, dict[str, bool]](dict)
        for memory, (name, *_) in self._sources.items():
            layers[".".join(name.split(".")[:2])][name] = memory in self._touched
        return [name for layer in layers.values() if any(layer.values()) for name in layer if not layer[name]]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            return func(*args, **kwargs or {})
        if func in (_ATEN.clone.default, _ATEN._to_copy.default) and _memory_of(args[0]) in self._sources:
            return _ATEN.alias(args[0])
        if func._schema.is_mutable:
            self._touched.add(_memory_of(args[0]))
        if func is _ATEN.copy_.default and _memory_of(args[0]) in self._parts:
            self._note(*args[:2])
            return args[0]
        args, kwargs = tree_map_only(Tensor, self._real, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _note(self, target: Tensor, source: Tensor) -> None:
        _, stored, _ = self._sources.get(_memory_of(source), (None, None, None))
        if not isinstance(stored, Stored) or not target.is_contiguous() or source.stride() != (stored.shape[-1], 1):
            raise Error("vLLM rearranges a matrix of this model in a way that packed weights do not allow")
        (row, column), (rows, columns) = divmod(int(source.storage_offset()), stored.shape[-1]), source.shape
        part = Part(stored, range(row, row + rows), range(column, column + columns))
        self._parts[_memory_of(target)][int(target.storage_offset()) // columns] = part
        self._touched.add(_memory_of(source))

    def _real(self, tensor: Tensor) -> Tensor:
        if (memory := _memory_of(tensor)) not in self._sources:
            return tensor
        self._touched.add(memory)
        values = dense_values(self._sources[memory].stored, torch.device("cpu")).float()
        return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
