"""The `Format` that users hold, and where formats come from."""

import difflib
import io
import os
import tomllib
from collections.abc import Mapping
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from qgen.codegen.codec import rows as codec
from qgen.codegen.codec import values
from qgen.codegen.codec.rotation import rotated
from qgen.codegen.errors import Error
from qgen.codegen.language import limits
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.reader import read_spec
from qgen.codegen.language.spec import Source, Spec
from qgen.codegen.language.syntax import parse
from qgen.codegen.text import decoded, naming

BUILT_IN = Path(str(files("qgen") / "formats"))
_by_source: "WeakValueDictionary[Source, Format]" = WeakValueDictionary()


class Format(Spec):
    """A weight format. Packed tensors are uint8 [..., rows, row_bytes], as in a GGUF file."""

    def __reduce__(self) -> tuple[Any, ...]:
        return format_from_source, (self.source, self.name)

    def means_the_same(self, other: "Format") -> bool:
        """Whether only names of formats, ids, comments, spacing or the spelling of a layout tell the two apart."""
        return self is other or _meaning(self) == _meaning(other)

    def quantize(self, weights: Any, importance: Any = None, *, moments: Any = None) -> Any:
        """Packs weights [..., rows, columns], as near as it can. A CuPy array is quantized on its GPU, into another.

        `importance` multiplies each squared error: one value for each column, or any shape that broadcasts.
        `moments` is the mean of x x^T over the layer's inputs, [columns, columns] or one for each matrix. With it,
        the columns take up each other's rounding errors.
        """
        from qgen.codegen.quantizer import chunks  # which loads Numba
        from qgen.codegen.quantizer.feedback import stages

        if moments is None:
            return chunks.quantize(self, weights, importance)
        if importance is not None:
            raise Error("give the importance or the moments, not both: the moments' diagonal is the importance")
        return stages.quantize(self, weights, moments)

    def dequantize(self, packed: Array) -> Array:
        """The weights, float32 [..., rows, columns]."""
        return codec.dequantize(self, packed)

    def unpack(self, packed: Array) -> dict[str, Array]:
        """Each field's raw bits, as unsigned integers [..., rows, values a row]."""
        return codec.unpack(self, packed)

    def pack(self, fields: Mapping[str, Array]) -> Array:
        """The inverse of `unpack`."""
        return codec.pack(self, fields)

    def unpack_values(self, packed: Array) -> dict[str, Array]:
        """The numbers that each field holds, as float32 or int64 [..., rows, values a row]."""
        return values.unpack_values(self, packed)

    def pack_values(self, fields: Mapping[str, Any]) -> Array:
        """The inverse of `unpack_values`. A float field takes its nearest value, and what does not fit is refused."""
        return values.pack_values(self, fields)

    def rotate(self, weights: Any) -> Array:
        """Turns plain weights [..., columns] into those that the fields describe, or back, as float32."""
        numbers = values.real_numbers("the weights", weights)
        self.row_bytes(numbers.shape[-1])
        return rotated(numbers.astype(np.float32), self.rotation)


def _meaning(spec: Spec) -> tuple[object, ...]:
    records = [
        (
            record.size,
            record.gray_words,
            record.trit_bytes,
            {name: at.tobytes() for name, at in record.positions.items()},
        )
        for record in (spec.header, spec.storage)
    ]
    fields = {name: (field.type, field.per) for name, field in spec.fields.items()}
    tables = {
        name: (table.values.shape, table.values.dtype, table.values.tobytes()) for name, table in spec.tables.items()
    }
    signs = spec.signs and (spec.signs.field.name, spec.signs.parity)
    return spec.block, fields, tables, records, signs, spec.rotation, *map(str, (spec.scale, spec.offset, spec.level))


def format_names() -> list[str]:
    """The built-in formats."""
    return sorted(path.stem for path in BUILT_IN.glob("*.quant"))


def load_format(name: str | os.PathLike[str]) -> Format:
    """A built-in format by its name, in any letter case, or the format in a `.quant` file."""
    if not isinstance(name, str | os.PathLike):
        raise Error(f"a format is given by its name or the path of a .quant file, not by {type(name).__name__}")
    if isinstance(name, str) and "\n" in name:
        raise Error("load_format takes a name or a path; qgen.parse_format takes the text of a spec")
    known, text = {known.upper(): known for known in format_names()}, os.fspath(name)
    if isinstance(name, str) and name.upper() in known:
        return _built_in(known[name.upper()])
    if Path(text).suffix or os.sep in text or os.path.isfile(text):
        return _read(Path(text))
    close = difflib.get_close_matches(text.upper(), known)
    hint = f"did you mean {' or '.join(close)}?" if close else "`qgen show` lists the built-in ones"
    raise Error(f"unknown format {text!r}; {hint}")


def parse_format(text: str, tables: Mapping[str, Any] | None = None) -> Format:
    """The format that a spec's text describes. `tables` has an array for each table file that the text names."""
    if not isinstance(text, str):
        raise Error(f"parse_format takes the text of a spec, not {type(text).__name__}; load_format takes a path")

    def table(name: str) -> str:
        if not isinstance(tables, Mapping) or name not in tables:
            raise ValueError(f"parse_format reads no files; give it tables={{{name!r}: array}}")
        entries = values.real_numbers(f"the table {name}", tables[name])
        if entries.ndim > 2 or entries.size > limits.VALUES:
            raise ValueError(f"a table is [entries] or [entries, width], with at most {limits.VALUES} values")
        if entries.dtype.kind == "f":
            with np.errstate(over="ignore"):
                entries = entries.astype(np.float32)  # whose digits are few
        return "".join(" ".join(row) + "\n" for row in np.c_[entries].astype(str).tolist())

    lines = io.StringIO(text.removeprefix("\ufeff"), newline=None)  # as a file is read
    return _shared(read_spec(lines.read(), "<text>", table))


def is_built_in(fmt: Format) -> bool:
    return fmt.name in format_names() and _built_in(fmt.name) is fmt


@lru_cache(maxsize=64)
def as_built_in(fmt: Format) -> Format:
    """The built-in format that means the same, or else the format itself."""
    return fmt if is_built_in(fmt) else next(filter(fmt.means_the_same, map(_built_in, format_names())), fmt)


def files_of(name: str) -> list[Path]:
    """The spec and the tables that `load_format` reads for this name."""
    fmt, is_name = load_format(name), name.upper() in map(str.upper, format_names())
    spec = BUILT_IN / f"{fmt.name}.quant" if is_name else Path(name)
    return [spec, *(spec.parent / table for table, _ in fmt.source.tables)]


@cache
def built_in_data(name: str) -> dict[str, Any]:
    """A TOML file of facts that lies among the built-in formats."""
    return tomllib.loads((BUILT_IN / name).read_text("utf-8"))


def format_with_id(type_id: int) -> Format | None:
    """The built-in format that GGUF files mean by this type id."""
    name = _names_by_id().get(type_id)
    return _built_in(name) if name else None


@cache
def _names_by_id() -> dict[int, str]:
    statements = {name: parse(_text(BUILT_IN / f"{name}.quant")) for name in format_names()}
    return {int(line.parts[1]): name for name, lines in statements.items() for line in lines if line.kind == "id"}


@cache
def _built_in(name: str) -> Format:
    return _read(BUILT_IN / f"{name}.quant")


def format_from_source(source: Source, origin: str) -> Format:
    """A format whose spec came inside a file. Its tables come from `source` alone, never from the disk."""
    tables = dict(source.tables)

    def table(name: str) -> str:
        if name not in tables:
            raise ValueError("it is not stored beside the spec; write the file again with qgen, which stores it")
        return tables[name]

    return _by_source.get(source) or _shared(read_spec(source.text, origin, table))


def _shared(spec: Spec) -> Format:
    """One source gives one object, so formats compare as their sources do, and share their kernels."""
    return _by_source.setdefault(spec.source, Format(**vars(spec)))


def _text(path: Path) -> str:
    if path.exists() and not path.is_file():
        raise OSError(0, "Not a file")
    return decoded(path, limits.TABLE_CHARACTERS + 1)


def _read(path: Path) -> Format:
    with naming(path):
        text = _text(path)
    return _shared(read_spec(text, str(path), lambda table: _text(path.parent / table)))
