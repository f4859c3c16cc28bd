"""Finds the tensors that a rule in formats/mixes holds for. The README there explains the keys."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from gguf import Keys

from qgen.codegen.format import Format, built_in_data
from qgen.gguf.file import GgufFile, Tensor

_LAYER = re.compile(r"blk\.([0-9]{1,9})\.")
_PARTS: dict[str, Callable[[int, int], bool]] = {
    "all": lambda at, total: True,
    "first_sixteenth": lambda at, total: at < total // 16,
    "first_eighth": lambda at, total: at < total // 8,
    "middle": lambda at, total: total // 8 <= at < 7 * total // 8,
    "ends_and_every_third": lambda at, total: not _PARTS["middle"](at, total) or (at - total // 8) % 3 == 2,
}


@dataclass(frozen=True)
class Request:
    """What the rules are applied to."""

    model: GgufFile
    matrices: Sequence[Tensor]
    name: str | None  # of the mix or the built-in format that was asked for
    format: Format  # the main one
    has_imatrix: bool


@dataclass(frozen=True)
class Rule:
    kind: str
    gets: str
    asked: Sequence[str] = ()
    not_asked: Sequence[str] = ()
    architectures: Sequence[str] = ()
    not_architectures: Sequence[str] = ()
    imatrix: bool | None = None
    layers: int | None = None
    shared_heads: int = 0
    experts: int | None = None
    least_experts: int = 0
    fits: bool | None = None
    instead_of: Sequence[str] = ()
    first: int | None = None
    part: str = "all"
    counting: Literal["layers", "tensors", "tensors_against_layers"] = "layers"

    def names(self, request: Request, so_far: dict[str, Format]) -> list[str]:
        """The tensors that the rule holds for. `so_far` has the formats that the earlier rules have given."""
        if not self._holds_for_model(request):
            return []
        model, tensors = request.model, of_kind(request.model, request.matrices, self.kind)
        total = len(tensors) if self.counting == "tensors" else count_of(model, Keys.LLM.BLOCK_COUNT)
        by_layer = self.counting == "layers" and count_of(model, Keys.LLM.EXPERT_COUNT) > 1
        positions = map(_layer, tensors) if by_layer else range(len(tensors))
        return [
            tensor.name
            for tensor, at in zip(tensors, positions, strict=True)
            if _PARTS[self.part](at, total)
            and (self.first is None or at < self.first)
            and self.fits in (None, tensor.shape[-1] % request.format.block == 0)
            and _is_allowed(so_far[tensor.name].name, self.instead_of, ())
        ]

    def _holds_for_model(self, request: Request) -> bool:
        model = request.model
        heads, experts = count_of(model, Keys.Attention.HEAD_COUNT), count_of(model, Keys.LLM.EXPERT_COUNT)
        return (
            _is_allowed(request.name, self.asked, self.not_asked)
            and _is_allowed(architecture(model), self.architectures, self.not_architectures)
            and self.imatrix in (None, request.has_imatrix)
            and self.layers in (None, count_of(model, Keys.LLM.BLOCK_COUNT))
            and self.shared_heads <= heads // (count_of(model, Keys.Attention.HEAD_COUNT_KV) or heads or 1)
            and self.experts in (None, experts)
            and self.least_experts <= experts
        )


def rules_in(file: str) -> list[Rule]:
    return [Rule(**rule) for rule in built_in_data(file)["rule"]]


def matches_any(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def architecture(model: GgufFile) -> str:
    return str(model.metadata.get(Keys.General.ARCHITECTURE))


def _is_allowed(name: str | None, only: Sequence[str], never: Sequence[str]) -> bool:
    return (not only or name in only) and name not in never


def of_kind(model: GgufFile, matrices: Sequence[Tensor], kind: str) -> list[Tensor]:
    """In llama.cpp's order, which does not depend on the file's."""
    kinds = built_in_data("mixes/kinds.toml")
    if not any(name in model for name in kinds["output"]):
        kinds = kinds | {"output": kinds["embedding"], "embedding": []}
    tensors = [tensor for tensor in matrices if matches_any(tensor.name, kinds[kind])]
    return sorted(tensors, key=lambda tensor: (_layer(tensor), tensor.name))


def _layer(tensor: Tensor) -> int:
    """-1 for a tensor outside the layers."""
    return int(match[1]) if (match := _LAYER.match(tensor.name)) else -1


def count_of(model: GgufFile, key: str) -> int:
    """0 if the model lacks the key. Where there is a count for each layer, the first layer's, as in llama.cpp."""
    value = model.metadata.get(key.format(arch=architecture(model)))
    first = value[0] if isinstance(value, list) and value else value
    return max(first, 0) if isinstance(first, int) else 0
