"""The Slang source of decoders and shaders. Files include each other by their bare names, whatever their folder."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from qgen.codegen import arguments
from qgen.codegen.language.spec import Spec
from qgen.codegen.lowering.tile import TILE_COLUMNS, TILE_ROWS
from qgen.codegen.targets.printer import Printer
from qgen.codegen.targets.templates import TEMPLATES, render, with_includes
from qgen.codegen.targets.vulkan.shaders import DISPATCH, Shader
from qgen.codegen.targets.vulkan.target import VULKAN


class DecoderFiles(NamedTuple):
    source: str
    tables: bytes  # what a Dispatch's `table` points to


@cache
def headers() -> dict[str, str]:
    """The files that all formats share, by name."""
    structs = DISPATCH, arguments.DIVISOR, arguments.MATRIX, arguments.PRODUCT, *arguments.OTHERS
    values = {"TILE_ROWS": TILE_ROWS, "TILE_COLUMNS": TILE_COLUMNS, "ENUMS": arguments.ENUMS, "structs": structs}
    return {path.name: path.read_text("utf-8") for path in sorted((TEMPLATES / "vulkan").rglob("*.slang"))} | {
        "arguments.slang": render("vulkan/common/arguments.slang.j2", **values, declaration=VULKAN.declaration),
        "operators.slang": render("vulkan/common/operators.slang.j2"),
    }


@lru_cache(maxsize=256)
def decoder_files(spec: Spec) -> DecoderFiles:
    decoder = VULKAN.lower(spec)
    spell, table = Printer(decoder, VULKAN), decoder.strategy.table
    members = render("decoder/members.j2", decoder=decoder, spell=spell)  # which finds the arrays that they read
    tables, arrays = table.words.tobytes().ljust(-(-table.words.nbytes // 8) * 8, b"\0") if table else b"", {}
    for name, values in spell.arrays.items():
        arrays[name] = len(tables)
        tables += np.array(values, "<i8").tobytes()
    source = render("vulkan/decoder.slang.j2", decoder=decoder, members=members, arrays=arrays)
    return DecoderFiles(source, tables)


def shader_source(shader: Shader) -> str:
    return render("vulkan/shader.slang.j2", shader=shader)


def whole_source(shader: Shader, *, compact: bool = False) -> str:
    """One shader with every file that it needs. A `compact` one leaves its inner loops rolled."""
    decoder = {"decoder.slang": decoder_files(shader.format).source} if shader.format else {}
    return "#define COMPACT 1\n" * compact + with_includes(shader_source(shader), headers() | decoder)
