"""Expands the Jinja templates."""

import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path

import jinja2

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


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


def with_includes(source: str, headers: Mapping[str, str]) -> str:
    """The source with each header in the place where it is first included."""
    unused = dict(headers)

    def expand(text: str) -> str:
        return _INCLUDE.sub(lambda match: expand(unused.pop(match[1], "")), text.replace("#pragma once\n", ""))

    return expand(source)
