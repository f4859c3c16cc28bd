"""Tuning tables: for one GPU, the variants that were measured to beat the rules. docs/tuning.md has the format."""

import dataclasses
import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

import platformdirs

from qgen.codegen.errors import Error
from qgen.runtime.files import replacing
from qgen.runtime.problem import Problem

VERSION = 1
V = TypeVar("V")  # a back end's variant, which is a dataclass
Section = tuple[str, int, int]  # a name, rows and columns
Table = dict[Section, dict[range, V]]  # by the tokens


def path_for(name: str) -> Path:
    folder = Path(os.environ.get("QGEN_TUNING_DIR") or platformdirs.user_config_dir("qgen"))
    return folder / (re.sub(r"[^a-z0-9_]+", "-", name.lower()) + ".toml")


def section_of(problem: Problem) -> Section:
    """Its name is the formats', followed by what is fused with them: that says what runs before and after."""
    words = [segment.format.name for segment in problem.segments]
    words += [f"{problem.top_k}of{problem.experts}"] * bool(problem.experts) + ["gated"] * problem.gated
    words += [name for name in ("norm", "mix", "residual") if name in problem.operands]
    return "-".join(words), sum(segment.rows for segment in problem.segments), problem.columns


class Tables(Generic[V]):
    """Those of one back end. It names its kernels and their settings. Up to `few_tokens`, only "mmvq" may be chosen."""

    def __init__(
        self, kernels: Mapping[str, type[V]], choices: Mapping[type[V], Mapping[str, Any]], few_tokens: int
    ) -> None:
        self._kernels, self._choices, self._few_tokens = kernels, choices, few_tokens
        self._known: dict[Path, Table[V]] = {}

    def variants(self, path: Path, shipped: Table[V], problem: Problem) -> list[V]:
        """The user's sections replace the shipped ones.

        A norm or a residual changes which MMVQ is best but not which MMQ, which may follow the plain entry.
        """
        sections = [section_of(problem)]
        if problem.tokens > self._few_tokens and problem.operands & {"norm", "residual"}:
            sections.append(section_of(problem._replace(operands=problem.operands - {"norm", "residual"})))
        if (own := self._known.get(path)) is None:
            own = self._known[path] = self.read(path)
        entries = [entry for key in sections for entry in own.get(key, shipped.get(key, {})).items()]
        return [variant for tokens, variant in entries if problem.tokens in tokens]

    def store(
        self, path: Path, shipped: Table[V], gpu_name: str, problem: Problem, tokens: range, variant: V | None
    ) -> None:
        """Gives these tokens to the variant, or with None to the rules. The section's other tokens keep what they had.

        A user's section hides the shipped one, so a new section starts as a copy of that.
        """
        section, table, entries = section_of(problem), self.read(path), dict[range, V]()
        for span, older in (shipped | table).get(section, {}).items():
            rests = range(span.start, min(span.stop, tokens.start)), range(max(span.start, tokens.stop), span.stop)
            entries |= {rest: older for rest in rests if rest}
        if not isinstance(variant, self._kernels["mmvq"]):
            tokens = range(max(tokens.start, self._few_tokens + 1), tokens.stop)
        if variant and tokens:
            entries[tokens] = variant
        self.write(path, gpu_name, table | {section: entries})

    def read(self, path: Path) -> Table[V]:
        """A file that does not exist is an empty table."""
        try:
            return self._parse(tomllib.loads(path.read_text("utf-8-sig")))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            raise Error(f"cannot read the tuning table {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            advice = "correct it, or delete it and run `qgen tune`"
            raise Error(f"the tuning table {path} is damaged: {error}; {advice}") from None

    def write(self, path: Path, gpu_name: str, table: Table[V]) -> None:
        lines = [f"# Written by `qgen tune` on {json.dumps(gpu_name)}. Token counts that are absent follow the rules."]
        lines.append(f"version = {VERSION}")
        names = {kind: name for name, kind in self._kernels.items()}
        for (name, rows, columns), entries in sorted(table.items()):
            lines += ["", f"[formats.{name}.{rows}x{columns}]"]
            for tokens, variant in sorted(entries.items(), key=lambda entry: entry[0].start):
                fields = _fields(type(variant))
                values = {"kernel": names[type(variant)]} | {
                    key: value
                    for key in self._choices[type(variant)]
                    if (value := getattr(variant, fields[key].name)) != fields[key].default
                }
                span = f"{tokens[0]}-{tokens[-1]}" if len(tokens) > 1 else tokens[0]
                lines.append(
                    f"{span} = {{ {', '.join(f'{key} = {json.dumps(value)}' for key, value in values.items())} }}"
                )
        with replacing(path) as draft:
            draft.write_text("\n".join(lines) + "\n", "utf-8")
        self._known.pop(path, None)

    def _parse(self, document: dict[str, Any]) -> Table[V]:
        if (version := document.pop("version", None)) != VERSION:
            raise ValueError(f"its version is {version}, and this qgen reads version {VERSION}")
        formats, table = document.pop("formats", {}), Table[V]()
        if document:
            raise ValueError(f"unknown key {next(iter(document))}")
        for name, shapes in _items("formats", formats):
            for size, entries in _items(name, shapes):
                if not (match := re.fullmatch(r"([0-9]+)x([0-9]+)", size)):
                    raise ValueError(f"{name}.{size} is no shape, such as 4096x14336")
                where = f"{name}.{size}"
                table[name, int(match[1]), int(match[2])] = dict(
                    self._entry(where, *item) for item in _items(where, entries)
                )
        return table

    def _entry(self, section: str, span: str, entry: object) -> tuple[range, V]:
        where, values = f"{section}.{span}", dict(_items(f"{section}.{span}", entry))
        if not (match := re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", span)):
            raise ValueError(f"{where} is no range of tokens, such as 5-8")
        tokens = range(int(match[1]), int(match[2] or match[1]) + 1)
        if not (kind := self._kernels.get(str(values.pop("kernel", None)))):
            raise ValueError(f"the kernel of {where} is none of {', '.join(self._kernels)}")
        if tokens.start <= self._few_tokens and kind is not self._kernels["mmvq"]:
            raise ValueError(
                f"{where} must use mmvq, which gives the same bits in any batch of 1 to {self._few_tokens}"
            )
        for key, value in values.items():
            choices = self._choices[kind].get(key, ())
            if value not in choices or type(value) is not type(choices[0]):
                raise ValueError(f"{where} cannot have {key} = {value}")
        fields = _fields(kind)
        for key, field in fields.items():
            if key not in values and field.default is dataclasses.MISSING:
                raise ValueError(f"{where} lacks {key}")
        return tokens, kind(**{fields[key].name: value for key, value in values.items()})


def _items(where: str, value: object) -> list[tuple[str, Any]]:
    if not isinstance(value, dict):
        raise ValueError(f"{where} is not a table")
    return list(value.items())


def _fields(kind: type[Any]) -> dict[str, dataclasses.Field[Any]]:
    """A variant's settings, by their keys in a table."""
    return {field.metadata.get("key", field.name): field for field in dataclasses.fields(kind)}
