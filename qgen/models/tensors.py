"""Finds a model's parameters among a file's tensors, where they may be fused, or have their rows in another order."""

from typing import Any, NamedTuple

import numpy as np

from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.codegen.language.expressions import Array
from qgen.gguf.file import GgufFile, Tensor
from qgen.models.architectures import Architecture

# llama.cpp's converter can write the parts of several roles as one tensor, with the rows of one after the other's.
_FUSED = {"attn_qkv": ("attn_q", "attn_k", "attn_v"), "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}


class Stored(NamedTuple):
    """A parameter as the file has it: some rows of each matrix of a tensor, or some values of a vector."""

    tensor: Tensor
    rows: slice | Array
    shape: tuple[int, ...]

    @property
    def format(self) -> Format | None:
        return self.tensor.format if len(self.tensor.shape) > 1 else None

    def packed(self) -> Array:
        packed = self.tensor.packed
        return packed.reshape(*self.shape[:-2], -1, packed.shape[-1])[..., self.rows, :]

    def values(self) -> Array:
        """A new array: plain numbers in the type in which they are stored, and others as float32."""
        columns = self.shape[-1] if len(self.shape) > 1 else 1
        matrices = self.tensor.rows().reshape(*self.shape[:-2], -1, columns)
        values = matrices[..., self.rows, :]
        is_share = values.size < matrices.size  # a view of it would keep the whole fused tensor in memory
        return np.array(values, order="C", copy=is_share or not values.flags.writeable or None).reshape(self.shape)


class Tensors:
    """Hands out a file's tensors by the names that they would have if none were fused, and notes the `unused` ones."""

    def __init__(self, file: GgufFile, architecture: Architecture, config: Any) -> None:
        self._file, self._architecture, self._config = file, architecture, config
        self.unused = set(file)

    def __contains__(self, name: str) -> bool:
        return self._holder(name) in self._file

    def take(self, name: str, shape: tuple[int, ...]) -> Stored:
        """The parameter of that name. The shape is the one that the configuration implies."""
        tensor, role = self._file[self._holder(name)], _role(name)
        axis = max(len(shape) - 2, 0)
        start, count, total = 0, shape[axis], shape[axis]
        if tensor.name != name:
            roles = _FUSED[_role(tensor.name)]
            counts = [self._row_count(other, count) for other in roles]
            start, total = sum(counts[: roles.index(role)]), sum(counts)
        expected = [*shape[:axis], total, *shape[axis + 1 :]]
        if [size for size in tensor.shape if size != 1] != [size for size in expected if size != 1]:
            implied = f"but the file's own metadata implies {expected}"
            raise Error(f"{tensor.name} has the shape {list(tensor.shape)}, {implied}")
        self.unused -= {tensor.name, *tensor.sides}
        if role not in self._architecture.interleaved:
            return Stored(tensor, slice(start, start + count), tuple(shape))
        pairs = np.arange(start, start + count).reshape(-1, self._config.head_dim // 2, 2)
        return Stored(tensor, pairs.swapaxes(1, 2).ravel(), tuple(shape))

    def _holder(self, name: str) -> str:
        """The name of the fused tensor that holds this one, if the file has it, and else the same name."""
        for fused, roles in _FUSED.items():
            if _role(name) in roles and (holder := name.replace(_role(name), fused)) in self._file:
                return holder
        return name

    def _row_count(self, role: str, otherwise: int) -> int:
        """Within a fused tensor, only the parts of attention differ in size."""
        config = self._config
        if role not in _FUSED["attn_qkv"]:
            return otherwise
        return int(config.head_dim * (config.num_attention_heads if role == "attn_q" else config.num_key_value_heads))


def _role(name: str) -> str:
    return name.split(".")[-2]
