"""What other programs make of a converted model. The facts are in formats/programs.toml."""

from collections.abc import Iterable
from typing import Any

from gguf import GGMLQuantizationType, LlamaFileType

from qgen.codegen.format import Format, as_built_in, built_in_data, format_with_id, is_built_in

_DATA = "programs.toml"


def file_type(stored: Format | int) -> int | None:
    """The general.file_type of a model that is mostly in a format, or in the plain numbers of a type id."""
    if isinstance(stored, Format):
        return int(_facts(stored)["file_type"]) if _facts(stored) else None
    if fmt := format_with_id(stored):
        return file_type(fmt)
    name = GGMLQuantizationType(stored).name
    return LlamaFileType.__members__.get(f"MOSTLY_{name}", LlamaFileType.__members__.get(f"ALL_{name}"))


def formats_lacking(formats: Iterable[Format]) -> dict[str, list[str]]:
    """For each program, the names of those formats that it cannot run."""
    programs = dict.fromkeys(program for facts in built_in_data(_DATA).values() for program in facts["programs"])
    runners = {fmt: _facts(fmt).get("programs", ()) for fmt in formats}
    return {program: [fmt.name for fmt in runners if program not in runners[fmt]] for program in programs}


def _facts(fmt: Format) -> dict[str, Any]:
    """Other programs know nothing of a user's format, whatever its name."""
    meant = as_built_in(fmt)
    return built_in_data(_DATA).get(meant.name, {}) if is_built_in(meant) else {}
