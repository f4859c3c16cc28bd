"""Decides what each tensor of a model becomes."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as TypeId

from qgen.codegen import cases
from qgen.codegen.errors import Error
from qgen.codegen.format import Format, format_names, load_format
from qgen.runtime.gguf_file import GgufFile, Tensor

Target = Format | TypeId | None  # None keeps a tensor as it is
_PLAIN: dict[str, Target] = {"KEEP": None, **{kind.name: kind for kind in (TypeId.F16, TypeId.BF16, TypeId.F32)}}
_SMALL = 32  # a matrix with fewer rows or columns is left alone

# Matrices that are tiny, or that llama.cpp reads only as floats: routers, positions, convolutions and the like.
_LEFT_ALONE = re.compile(
    r"norm|ffn_gate_inp|pos(ition)?_embd|patch_embd|token_types|conv|rel_b|rel_pos|altup|laurel|per_layer_model_proj"
    r"|time_mix_(first|[wvag][0-9]|decay_w|lerp)"
)


class Step(NamedTuple):
    tensor: Tensor  # without its side scale, which is a tensor of the output too, and so still applies
    target: Target
    note: str = ""


def load_target(name: str) -> Target:
    return _PLAIN[name.upper()] if name.upper() in _PLAIN else load_format(name)


def is_weight_matrix(tensor: Tensor) -> bool:
    is_large = len(tensor.shape) in (2, 3) and min(tensor.shape[-2:]) >= _SMALL and 0 not in tensor.shape
    return is_large and tensor.name.endswith("weight") and not _LEFT_ALONE.search(tensor.name) and tensor.holds_floats


def matches(name: str, pattern: str) -> bool:
    """A pattern is a glob over whole parts of a dotted name."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def recipe(model: GgufFile, default: Target, mix: Sequence[tuple[str, Target]] = ()) -> list[Step]:
    """The last pattern that matches decides."""
    wishes = {name: default for name, tensor in model.items() if is_weight_matrix(tensor)}
    for pattern, target in mix:
        names = [pattern] if pattern in model else [name for name in wishes if matches(name, pattern)]
        if not names:
            raise Error(f"the pattern {pattern!r} matches no weight matrix; `qgen show {model.paths[0]}` lists them")
        wishes |= dict.fromkeys(names, target)
    if not wishes:
        raise Error(f"{model.paths[0]} has no weight matrix")
    return [_step(tensor.unscaled, wishes.get(name)) for name, tensor in model.items()]


def _step(tensor: Tensor, wish: Target) -> Step:
    target, notes, columns = wish, [], tensor.shape[-1]
    if isinstance(wish, Format) and columns % wish.block:
        target = substitute(wish, columns)
        notes.append(f"{columns} columns are no multiple of {wish.name}'s {wish.block}")
    if target == (tensor.format or tensor.type_id):
        target = None
    if target is not None and tensor.format:
        notes.append(f"from {tensor.format.name}")
    return Step(tensor, target, "; ".join(notes))


@lru_cache(maxsize=64)
def substitute(wish: Format, columns: int) -> Format | None:
    """Of llama.cpp's formats with the smallest block, about the smallest that is as accurate as the wish."""
    formats = [fmt for fmt in map(load_format, format_names()) if fmt.id in set(TypeId)]
    block = min(fmt.block for fmt in formats)
    good = [fmt for fmt in formats if fmt.block == block and not columns % block and _error(fmt) <= _error(wish)]
    least = min((fmt.bits_per_weight for fmt in good), default=0)
    return min((fmt for fmt in good if fmt.bits_per_weight <= least + 0.3), key=_error, default=None)


@lru_cache(maxsize=64)
def _error(fmt: Format) -> float:
    values = 0.02 * cases.gaussian_tokens(16, fmt.block * (1024 // fmt.block))
    return float(np.square(fmt.dequantize(fmt.quantize(values)) - values).mean())
