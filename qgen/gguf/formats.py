"""Users' formats inside a GGUF file's metadata, so that the file opens anywhere. docs/files.md has the keys."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from qgen.codegen.errors import Error
from qgen.codegen.format import Format, as_built_in, format_from_source, is_built_in
from qgen.codegen.language.spec import Source
from qgen.gguf.writer import encoded

PREFIX = "qgen."
VERSION = 1
MAX_FORMATS = 16
_FIRST_ID = 1000  # clear of llama.cpp's and ik_llama.cpp's, so that those refuse the tensor and do not misread it
_SPEC_KEY = re.compile(r"qgen\.format\.([0-9]{1,10})\.spec")


def type_ids(formats: Iterable[Format]) -> dict[Format, int]:
    """A format that means a built-in one gets its id. Any other keeps its own `id` only from 1000 up."""
    ids: dict[Format, int] = {}
    for fmt in dict.fromkeys(formats):
        meant = as_built_in(fmt)
        if meant.id is not None and is_built_in(meant):
            ids[fmt] = meant.id
        else:
            wishes = fmt.id or 0, *range(_FIRST_ID, _FIRST_ID + len(ids) + 1)
            ids[fmt] = next(n for n in wishes if _FIRST_ID <= n < 1 << 32 and n not in ids.values())
    return ids


def with_formats(pairs: Mapping[str, bytes], ids: Mapping[Format, int]) -> dict[str, bytes]:
    """Encoded metadata for one whole file with these formats. What described another file's formats or parts goes."""
    kept = {key: pair for key, pair in pairs.items() if not key.startswith((PREFIX, "split."))}
    return kept | {key: encoded(key, value) for key, value in _metadata_for(ids).items()}


def _metadata_for(ids: Mapping[Format, int]) -> dict[str, Any]:
    users = {fmt: type_id for fmt, type_id in ids.items() if type_id >= _FIRST_ID}
    if len(users) > MAX_FORMATS:
        raise Error(f"a file can hold {MAX_FORMATS} formats that are not built in, not {len(users)}")
    metadata: dict[str, Any] = {f"{PREFIX}version": VERSION} if users else {}
    for fmt, type_id in users.items():
        metadata[f"qgen.format.{type_id}.spec"] = fmt.source.text
        if fmt.source.tables:
            metadata[f"qgen.format.{type_id}.tables"] = [text for table in fmt.source.tables for text in table]
    return metadata


def formats_in(path: Path, metadata: Mapping[str, Any]) -> dict[int, Format]:
    ids = [match[1] for key in metadata if (match := _SPEC_KEY.fullmatch(key))]
    if ids and (version := metadata.get(f"{PREFIX}version")) != VERSION:
        raise Error(f"{path} stores its formats in version {version!r:.20}, and this qgen reads version {VERSION}")
    if len(ids) > MAX_FORMATS:
        raise Error(f"{path} holds {len(ids)} formats; the limit is {MAX_FORMATS}")
    formats = {}
    for type_id in ids:
        text, tables = metadata[f"qgen.format.{type_id}.spec"], metadata.get(f"qgen.format.{type_id}.tables", [])
        if not isinstance(tables, list) or len(tables) % 2 or not all(isinstance(t, str) for t in (text, *tables)):
            raise Error(f"{path} is damaged: the spec or the tables of its format {type_id} are not text")
        source = Source(text, tuple(zip(tables[::2], tables[1::2], strict=True)))
        formats[int(type_id)] = format_from_source(source, f"{path} (format {type_id})")
    return formats
