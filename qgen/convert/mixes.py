"""Applies the data in formats/mixes: which tensors are quantized at all, and which format each of them gets."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gguf import GGMLQuantizationType as TypeId

from qgen.codegen.errors import Error
from qgen.codegen.format import Format, built_in_data, format_names, is_built_in, load_format
from qgen.convert.rules import Request, architecture, matches_any, rules_in
from qgen.convert.side_scales import can_have_side_scale, format_for_the_others, needs_side_scale
from qgen.gguf.file import GgufFile, Tensor

_SMALL = 32  # a matrix with fewer rows or columns is left alone, except by llama.cpp's mixes
_NAMED = "mixes/named.toml"


@dataclass(frozen=True)
class Assignment:
    """A type for each tensor of one model, by name. The tensors that it does not name stay as they are."""

    targets: Mapping[str, Format | TypeId]
    fallbacks: Mapping[str, Format | TypeId]  # for the tensors whose columns do not fit their target
    file_type: int | None


@dataclass(frozen=True)
class Mix:
    """One of llama.cpp's named mixes."""

    name: str
    format: Format  # of the matrices that no rule holds for
    file_type: int

    def assignment(self, model: GgufFile, has_imatrix: bool) -> Assignment:
        request = Request(model, weight_matrices(model, least=2), self.name, self.format, has_imatrix)
        formats = {tensor.name: self.format for tensor in request.matrices}
        for rule in rules_in(_NAMED):
            formats |= dict.fromkeys(rule.names(request, formats), load_format(rule.gets))
        columns = {name: model[name].shape[-1] for name in formats}
        fallbacks = {name: _fallback(fmt, columns[name]) for name, fmt in formats.items() if columns[name] % fmt.block}
        return Assignment(formats, fallbacks, self.file_type)


def mix_names() -> list[str]:
    return list(built_in_data(_NAMED)["mixes"])


def find_mix(name: str) -> Mix | None:
    """The mix with this name, in any letter case."""
    facts = built_in_data(_NAMED)["mixes"].get(name.upper())
    return Mix(name.upper(), load_format(facts["format"]), facts["file_type"]) if facts else None


def check_spelling(name: str) -> None:
    """Refuses a name that is near a mix's, and is neither known nor a file. `load_format` would suggest no mix."""
    known = [*mix_names(), *format_names()]
    if name.upper() in map(str.upper, known) or Path(name).suffix or Path(name).exists():
        return
    if any(map(find_mix, close := difflib.get_close_matches(name.upper(), known))):
        raise Error(f"unknown format {name!r}; did you mean {' or '.join(close)}?")


def weight_matrices(model: GgufFile, least: int = _SMALL) -> list[Tensor]:
    """The tensors that are quantized when nothing else is asked for. They have at `least` so many rows and columns."""
    data = built_in_data("mixes/left_alone.toml")
    left_alone = [*data["everywhere"], *data["architectures"].get(architecture(model), ())]
    matrices = [tensor for tensor in model.values() if _is_matrix(tensor, least)]
    return [tensor for tensor in matrices if not matches_any(tensor.name, left_alone)]


def raised_formats(model: GgufFile, asked: Format, has_imatrix: bool) -> dict[str, Format]:
    """The weight matrices that get more bits than the format that was asked for, with their formats."""
    request = Request(model, weight_matrices(model), asked.name if is_built_in(asked) else None, asked, has_imatrix)
    formats = {tensor.name: asked for tensor in request.matrices}
    for rule in rules_in("mixes/default.toml"):
        fmt = load_format(rule.gets)
        for name in rule.names(request, formats):
            if fmt.bits_per_weight > formats[name].bits_per_weight:
                formats[name] = fmt
    if needs_side_scale(asked):
        lacking = [one.name for one in request.matrices if not can_have_side_scale(model, one)]
        formats |= {name: format_for_the_others() for name in lacking if formats[name] == asked}
    return {name: fmt for name, fmt in formats.items() if fmt != asked}


def _fallback(fmt: Format, columns: int) -> Format | TypeId:
    smaller = load_format(built_in_data(_NAMED)["fallbacks"].get(fmt.name, fmt.name))
    return TypeId.F16 if columns % smaller.block else smaller


def _is_matrix(tensor: Tensor, least: int) -> bool:
    has_size = len(tensor.shape) in (2, 3) and min(tensor.shape[-2:]) >= least and 0 not in tensor.shape
    return has_size and tensor.name.endswith("weight") and tensor.holds_floats
