"""Operators take no Python objects, so they know a format by a key."""

import hashlib

from qgen.codegen.format import Format

FORMATS: dict[str, Format] = {}


def format_key(fmt: Format) -> str:
    key = f"{fmt.name}-{hashlib.sha256(repr(fmt.source).encode()).hexdigest()[:16]}"
    FORMATS[key] = fmt
    return key
