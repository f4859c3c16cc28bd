"""Expands the Jinja templates."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path

import jinja2

from qgen.codegen.cuda.decoder import decoder_for
from qgen.codegen.cuda.expressions import value_of, variable
from qgen.codegen.cuda.kernels import WGMMA_TOKENS, Kernel
from qgen.codegen.cuda.repack import repack_for
from qgen.codegen.language.spec import Spec

TEMPLATES = Path(str(files("qgen") / "templates"))
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def _render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def headers() -> dict[str, str]:
    """The headers that all formats share, by file name."""
    plain = {path.name: path.read_text("utf-8") for path in sorted(TEMPLATES.glob("*.cuh"))}
    return plain | {"wgmma.cuh": _render("wgmma.cuh.j2", token_counts=WGMMA_TOKENS)}


@cache
def _emulator_headers() -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in (TEMPLATES / "emulator").iterdir()}


@lru_cache(maxsize=256)
def decoder_source(spec: Spec) -> str:
    decoder = decoder_for(spec)
    return _render("decoder.cuh.j2", **vars(decoder), shared_table_bytes=decoder.shared_table_bytes)


def storage_source(spec: Spec) -> str:
    """For C++ programs: what the runtime otherwise works out in Python when it loads weights."""
    decoder = decoder_for(spec)
    fields = {
        variable(field): (
            "float" if field.is_float else "uint32_t",
            spec.header.positions[field.name][0].tolist(),
            value_of(field, f"raw_{variable(field)}"),
        )
        for field in spec.fields_of(decoder.row_factor)
    }
    values = {"spec": spec, "repack": repack_for(decoder), "row_fields": fields}
    return _render("storage.cuh.j2", **values, row_factor=decoder.row_factor_code)


def symbol(spec: Spec | None, kernel: Kernel) -> str:
    return f"qgen_{spec.name}_{kernel.name}" if spec else f"qgen_{kernel.name}"


def kernels_source(spec: Spec | None, kernels: Iterable[Kernel]) -> str:
    """The instantiations. `spec` is None for kernels that serve every format."""
    named = {symbol(spec, kernel): kernel for kernel in kernels}
    return _render("kernels.cu.j2", spec=spec, kernels=named, headers=sorted({k.header for k in named.values()}))


def whole_source(spec: Spec | None, kernel: Kernel, *, emulated: bool = False) -> str:
    """One kernel with every header that it needs, ready for a compiler."""
    unused = headers() | (_emulator_headers() if emulated else {})
    if spec:
        unused["decoder.cuh"] = decoder_source(spec)

    def expand(text: str) -> str:
        return _INCLUDE.sub(lambda match: expand(unused.pop(match[1], "")), text.replace("#pragma once\n", ""))

    return expand(kernels_source(spec, [kernel]))
