"""Finds a model's parameters among a file's tensors, where they may be fused, split, or in another order."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.codegen.language.expressions import Array
from qgen.gguf.file import GgufFile, Tensor
from qgen.models.architectures import EXPERT_ROLES, Architecture

# llama.cpp's converter can write the parts of several roles as one tensor, with the rows of one after the other's.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


class Stored(NamedTuple):
    """A parameter as the file has it: some rows of each matrix of a tensor, or some values of a vector."""

    tensor: Tensor
    rows: slice | Array
    shape: tuple[int, ...]
    columns: Array | None = None  # the place of each column in the file, if that is not its own
    conversion: Callable[[Array], Array] | None = None

    @property
    def format(self) -> Format | None:
        return self.tensor.format if len(self.tensor.shape) > 1 else None

    def packed(self) -> Array:
        """Its columns are in the file's order."""
        packed = self.tensor.packed
        return packed.reshape(*self.shape[:-2], -1, packed.shape[-1])[..., self.rows, :]

    def values(self) -> Array:
        """A new array: plain numbers in the type in which they are stored, and others as float32."""
        columns = self.shape[-1] if len(self.shape) > 1 else 1
        matrices = self.tensor.rows().reshape(*self.shape[:-2], -1, columns)
        values = matrices[..., self.rows, :]
        if self.columns is not None:
            values = values[..., self.columns]
        if self.conversion:
            values = self.conversion(values.astype(np.float32))
        is_share = values.size < matrices.size  # a view of it would keep the whole fused tensor in memory
        return np.array(values, order="C", copy=is_share or not values.flags.writeable or None).reshape(self.shape)


class Split(NamedTuple):
    """The matrix that gives each head's keys and then its values, as two stacks with a matrix for each head."""

    for_keys: Stored  # transposed
    for_values: Stored

    @property
    def shape(self) -> tuple[int, int]:
        heads, rows, columns = self.for_values.shape
        return heads * (self.for_keys.shape[-1] + rows), columns

    def values(self) -> Array:
        stacks = self.for_keys.values().swapaxes(1, 2), self.for_values.values()
        return np.concatenate(stacks, axis=1, dtype=np.float32, casting="unsafe").reshape(self.shape)


class Tensors:
    """Hands out a file's tensors by the names that they would have if none were fused, and notes the `unused` ones."""

    def __init__(self, file: GgufFile, architecture: Architecture, model: Any) -> None:
        self._file, self._architecture, self._model, self._config = file, architecture, model, model.config
        self._paths, self._own_values = dict(architecture.parts(model)), dict(architecture.values(model))
        layers = range(self._config.num_hidden_layers, file.metadata[f"{architecture.name}.block_count"])
        spare = [*architecture.spare, *(f"blk.{layer}.*" for layer in layers)]
        self.unused = {name for name in file if not any(fnmatchcase(name, pattern) for pattern in spare)}

    def __contains__(self, name: str) -> bool:
        return self._holder(name)[0] in self._file

    def weights(self, stem: str, shape: tuple[int, ...]) -> Stored | Split:
        """Those of a part. The shape is the one that the configuration implies."""
        for_keys, for_values = (stem.replace("attn_kv_b", role) + ".weight" for role in ("attn_k_b", "attn_v_b"))
        if not stem.endswith(".attn_kv_b") or for_keys not in self._file:
            return self.take(f"{stem}.weight", shape)
        config, columns = self._config, shape[-1]
        return Split(
            self.take(for_keys, (config.num_attention_heads, columns, config.qk_nope_head_dim)),
            self.take(for_values, (config.num_attention_heads, config.v_head_dim, columns)),
        )

    def experts(self, block: str, shapes: list[tuple[int, ...]], has_bias: bool) -> tuple[list[Stored], list[Stored]]:
        """The weights of a layer's `EXPERT_ROLES`, and their biases or none."""
        stems = {f"{block}.{role}": shape for role, shape in zip(EXPERT_ROLES, shapes, strict=True)}
        weights = [self.take(f"{stem}.weight", shape) for stem, shape in stems.items()]
        return weights, [self.take(f"{stem}.bias", shape[:2]) for stem, shape in stems.items() if has_bias]

    def value(self, name: str, shape: tuple[int, ...]) -> Stored:
        """One of the record's `layer_values`. The file leaves out its axes of length one, and so does the result."""
        return self.take(name, tuple(size for size in shape if size != 1) or (1,))

    def take(self, name: str, shape: tuple[int, ...]) -> Stored:
        """The parameter of that name. The shape is the one that the configuration implies."""
        family, (holder, siblings) = self._architecture, self._holder(name)
        tensor, role, axis = self._file[holder], family.role(name), max(len(shape) - 2, 0)
        counts = [shape[axis] if other == name else self._row_count(other, shape[axis]) for other in siblings]
        expected = [*shape[:axis], sum(counts), *shape[axis + 1 :]]
        if [size for size in tensor.shape if size != 1] != [size for size in expected if size != 1]:
            implied = f"but the file's own metadata implies {expected}"
            raise Error(f"{tensor.name} has the shape {list(tensor.shape)}, {implied}")
        self.unused -= {tensor.name, *tensor.sides}
        if self._own_values.keys() & tensor.sides:  # the model applies that scale itself
            tensor = tensor.unscaled
        start = sum(counts[: siblings.index(name)])
        row_order, column_order = family.row_orders.get(role), family.column_orders.get(role)
        rows = start + row_order(self._config, shape[axis]) if row_order else slice(start, start + shape[axis])
        columns = column_order(self._config, shape[-1]) if column_order and len(shape) > 1 else None
        if columns is not None and (columns == np.arange(len(columns))).all():
            columns = None
        conversion = _less_one if role in family.gains_less_one else family.conversions.get(role)
        return Stored(tensor, rows, tuple(shape), columns, conversion)

    def _holder(self, name: str) -> tuple[str, list[str]]:
        """The name of the tensor that holds this one, and those of all that it holds. Most hold only themselves."""
        role = self._architecture.role(name)
        for fused, roles in _FUSED.items():
            if role in roles and (holder := name.replace(role, fused)) in self._file:
                return holder, [name.replace(role, other) for other in roles]
        return name, [name]

    def _row_count(self, name: str, of_its_sibling: int) -> int:
        """Of a part in a fused tensor."""
        stem = name.rpartition(".")[0]
        if stem.endswith(EXPERT_ROLES):
            return of_its_sibling
        return int(self._model.get_submodule(self._paths[stem]).out_features) if stem in self._paths else 0


def _less_one(gains: Array) -> Array:
    return gains - 1
