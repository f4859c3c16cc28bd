"""Applies the data in formats/mixes: which tensors are quantized at all, and which get more bits."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from gguf import Keys

from qgen.codegen.format import Format, built_in_data, is_built_in, load_format
from qgen.gguf.file import GgufFile, Tensor

_SMALL = 32  # a matrix with fewer rows or columns is left alone
_OUTPUT = "output.weight"
_EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_LAYER = re.compile(r"blk\.([0-9]{1,9})\.")


def weight_matrices(model: GgufFile) -> list[Tensor]:
    """The tensors that are quantized when nothing else is asked for."""
    data = built_in_data("mixes/left_alone.toml")
    left_alone = [*data["everywhere"], *data["architectures"].get(_architecture(model), ())]
    return [tensor for tensor in model.values() if _is_large(tensor) and not _matches_any(tensor.name, left_alone)]


def raised_formats(model: GgufFile, asked: Format, has_imatrix: bool) -> dict[str, Format]:
    """The weight matrices that get more bits than the format that was asked for, with their formats."""
    rules = [_Rule(**rule) for rule in built_in_data("mixes/default.toml")["rule"]]
    rules = [rule for rule in rules if rule.applies_to(model, asked, has_imatrix)]
    raised: dict[str, Format] = {}
    for rule in rules:
        fmt = load_format(rule.at_least)
        for name in (tensor.name for tensor in weight_matrices(model) if rule.names(model, tensor)):
            if fmt.bits_per_weight > raised.get(name, asked).bits_per_weight:
                raised[name] = fmt
    return raised


@dataclass(frozen=True)
class _Rule:
    """formats/mixes/default.toml explains the keys."""

    tensors: Sequence[str]
    at_least: str
    formats: Sequence[str] = ()
    architectures: Sequence[str] = ()
    first_eighth: bool = False
    imatrix: bool | None = None
    shared_heads: int = 0
    experts: int | None = None

    def applies_to(self, model: GgufFile, asked: Format, has_imatrix: bool) -> bool:
        heads = _count(model, Keys.Attention.HEAD_COUNT)
        return (
            (not self.formats or (is_built_in(asked) and asked.name in self.formats))
            and (not self.architectures or _architecture(model) in self.architectures)
            and self.imatrix in (None, has_imatrix)
            and self.shared_heads <= heads // (_count(model, Keys.Attention.HEAD_COUNT_KV) or heads or 1)
            and self.experts in (None, _count(model, Keys.LLM.EXPERT_COUNT))
        )

    def names(self, model: GgufFile, tensor: Tensor) -> bool:
        is_tied = tensor.name in _EMBEDDINGS and _OUTPUT not in model
        layer = _LAYER.match(tensor.name)
        is_early = layer is not None and int(layer[1]) < _count(model, Keys.LLM.BLOCK_COUNT) // 8
        return _matches_any(_OUTPUT if is_tied else tensor.name, self.tensors) and (is_early or not self.first_eighth)


def _is_large(tensor: Tensor) -> bool:
    has_size = len(tensor.shape) in (2, 3) and min(tensor.shape[-2:]) >= _SMALL and 0 not in tensor.shape
    return has_size and tensor.name.endswith("weight") and tensor.holds_floats


def _matches_any(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def _architecture(model: GgufFile) -> str:
    return str(model.metadata.get(Keys.General.ARCHITECTURE))


def _count(model: GgufFile, key: str) -> int:
    """0 if the model lacks the key. Where there is a count for each layer, the first layer's, as in llama.cpp."""
    value = model.metadata.get(key.format(arch=_architecture(model)))
    first = value[0] if isinstance(value, list) and value else value
    return max(first, 0) if isinstance(first, int) else 0
