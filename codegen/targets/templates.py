"""Expands the Jinja templates."""

from functools import cache
from importlib.resources import files
from pathlib import Path

import jinja2

TEMPLATES = Path(str(files("qgen") / "templates"))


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
