"""Decides what each tensor of a model becomes."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as TypeId

from qgen.codegen import cases
from qgen.codegen.errors import Error
from qgen.codegen.format import Format, as_built_in, format_names, load_format
from qgen.codegen.language.expressions import Array
from qgen.convert.mixes import Assignment, raised_formats, weight_matrices
from qgen.convert.side_scales import SideScale, can_have_side_scale, needs_side_scale
from qgen.gguf.file import GgufFile, Tensor
from qgen.gguf.imatrix import estimated_for_output, importance_of

Target = Format | TypeId | None  # None keeps a tensor as it is
_PLAIN: dict[str, Target] = {"KEEP": None, **{kind.name: kind for kind in (TypeId.F16, TypeId.BF16, TypeId.F32)}}


class Step(NamedTuple):
    tensor: Tensor  # without its side scale, which is a tensor of the output too, and so still applies
    target: Target
    note: str
    asked: Target  # what the user named for it; the target may have more bits, or a smaller block
    estimate: Array | None = None  # [1, columns]: its importance, unless an importance matrix has it
    side_scale: SideScale | None = None  # a new one, which its target needs

    @property
    def stored(self) -> Format | int:
        """The tensor's format in the output, or the type id of its plain numbers."""
        return (self.tensor.format or self.tensor.type_id) if self.target is None else self.target


def is_plain(name: str) -> bool:
    """Whether the name of a target is not that of a format."""
    return name.upper() in _PLAIN


def load_target(name: str) -> Target:
    return _PLAIN[name.upper()] if is_plain(name) else load_format(name)


def matches(name: str, pattern: str) -> bool:
    """A pattern is a glob over whole parts of a dotted name."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def recipe(
    model: GgufFile,
    default: Target | Assignment,
    overrides: Sequence[tuple[str, Target]] = (),
    *,
    pure: bool = False,
    has_imatrix: bool = False,
) -> list[Step]:
    """The last pattern that matches decides. Unless `pure` is set, the matrices that matter most get more care."""
    matrices = {tensor.name for tensor in weight_matrices(model)}
    asked: dict[str, Target]
    raised: dict[str, Format] = {}
    fallbacks: dict[str, Format | TypeId] = {}
    if isinstance(default, Assignment):
        matrices |= {name for name, target in default.targets.items() if isinstance(target, Format)}
        asked, fallbacks = {name: _meant(target) for name, target in default.targets.items()}, dict(default.fallbacks)
    else:
        asked = dict.fromkeys(matrices, default := _meant(default))
        if isinstance(default, Format) and not pure:
            raised = raised_formats(model, default, has_imatrix)
    for pattern, target in overrides:
        names = [pattern] if pattern in model else [name for name in matrices if matches(name, pattern)]
        if not names:
            raise Error(f"the pattern {pattern!r} matches no weight matrix; `qgen show {model.paths[0]}` lists them")
        for name in names:
            asked[name] = _meant(target)
            matrices.add(name)
            raised.pop(name, None)
            fallbacks.pop(name, None)
    if not matrices:
        raise Error(f"{model.paths[0]} has no weight matrix")
    steps = [
        _step(tensor.unscaled, asked.get(name), raised.get(name), fallbacks.get(name)) for name, tensor in model.items()
    ]
    estimates = {} if pure else estimated_for_output(model)
    return [_with_side_scale(model, step)._replace(estimate=importance_of(step.tensor, estimates)) for step in steps]


def _with_side_scale(model: GgufFile, step: Step) -> Step:
    if not isinstance(step.target, Format) or not needs_side_scale(step.target):
        return step
    if can_have_side_scale(model, step.tensor):
        return step._replace(side_scale=SideScale(model, step.tensor, step.target))
    lack = "llama.cpp applies no side scale to it, so small weights lose digits"
    return step._replace(note="; ".join(filter(None, (step.note, lack))))


def _meant(target: Target) -> Target:
    return as_built_in(target) if isinstance(target, Format) else target


def _step(tensor: Tensor, asked: Target, raised: Format | None, fallback: Format | TypeId | None) -> Step:
    if raised and tensor.format and tensor.format.bits_per_weight <= raised.bits_per_weight:
        return Step(tensor, None, "", asked)  # more bits cannot bring back what it has lost
    target = wish = raised or asked
    notes, columns = ["given more bits"] if raised else [], tensor.shape[-1]
    if isinstance(wish, Format) and columns % wish.block:
        target = substitute(wish, columns) if fallback is None else fallback
        notes.append(f"{columns} columns are no multiple of {wish.name}'s {wish.block}")
    if target == _meant(tensor.format) or target == tensor.type_id:
        target = None
    if target is not None and tensor.format:
        notes.append(f"from {tensor.format.name}")
    return Step(tensor, target, "; ".join(notes), asked)


@lru_cache(maxsize=64)
def substitute(wish: Format, columns: int) -> Format | None:
    """Of llama.cpp's formats with the smallest block, about the smallest that is as accurate as the wish."""
    formats = [fmt for fmt in map(load_format, format_names()) if fmt.id in set(TypeId) and not needs_side_scale(fmt)]
    block = min(fmt.block for fmt in formats)
    good = [fmt for fmt in formats if fmt.block == block and not columns % block and _error(fmt) <= _error(wish)]
    least = min((fmt.bits_per_weight for fmt in good), default=0)
    return min((fmt for fmt in good if fmt.bits_per_weight <= least + 0.3), key=_error, default=None)


@lru_cache(maxsize=64)
def _error(fmt: Format) -> float:
    values = 0.02 * cases.gaussian_tokens(16, fmt.block * (1024 // fmt.block))
    return float(np.square(fmt.dequantize(fmt.quantize(values)) - values).mean())
