"""Tuning tables: for one GPU, the variants that were measured to beat the rules. docs/tuning.md has the format."""

import dataclasses
import json
import os
import re
import tomllib
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import platformdirs

from qgen.codegen.errors import Error
from qgen.codegen.targets.cuda.kernels import WGMMA_TOKENS
from qgen.runtime.cuda.gpus import Gpu, typical_gpu
from qgen.runtime.cuda.plan.variants import INT8_TOKENS, MMVQ_TOKENS, HopperMmq, Int8Mmq, Mmvq, Variant
from qgen.runtime.files import replacing
from qgen.runtime.problem import Problem

VERSION = 1
HOPPER_TABLE = Path(str(files("qgen.runtime.cuda.plan") / "hopper.toml"))
Section = tuple[str, int, int]  # a name, rows and columns
Table = dict[Section, dict[range, Variant]]  # by the tokens

_FLAG, _SPLITS = (False, True), range(1, 65)
_KERNELS: dict[str, type[Variant]] = {"mmvq": Mmvq, "mmq_int8": Int8Mmq, "mmq_hopper": HopperMmq}
_CHOICES: dict[type[Variant], dict[str, Any]] = {
    Mmvq: {
        **{"tokens": (1, 2, 4, 8, 16), "strips": (1, 2), "registers": range(64, 256), "depth": range(1, 7)},
        **{"bulk": _FLAG, "late": _FLAG, "blocks": range(1, 5)},
    },
    Int8Mmq: {"tokens": INT8_TOKENS, "warps": (4, 8), "strips": (1, 2), "splits": _SPLITS, "resident": (1, 2)},
    HopperMmq: {
        **{"tokens": WGMMA_TOKENS, "columns": (64, 128, 256)},
        **{"splits": _SPLITS, "depth": range(1, 7), "resident": (1, 2)},
    },
}


def table_path(gpu: Gpu) -> Path:
    folder = Path(os.environ.get("QGEN_TUNING_DIR") or platformdirs.user_config_dir("qgen"))
    return folder / (re.sub(r"[^a-z0-9_]+", "-", f"{gpu.name} {gpu.arch}".lower()) + ".toml")


def section_of(problem: Problem) -> Section:
    """Its name is the formats', followed by what is fused with them: that says what runs before and after."""
    words = [segment.format.name for segment in problem.segments]
    words += [f"{problem.top_k}of{problem.experts}"] * bool(problem.experts) + ["gated"] * problem.gated
    words += [name for name in ("norm", "mix", "residual") if name in problem.operands]
    return "-".join(words), sum(segment.rows for segment in problem.segments), problem.columns


def tuned_variants(gpu: Gpu, problem: Problem) -> list[Variant]:
    """A norm or a residual changes which MMVQ is best but not which MMQ, which may follow the plain entry."""
    sections = [section_of(problem)]
    if problem.tokens > MMVQ_TOKENS and problem.operands & {"norm", "residual"}:
        sections.append(section_of(problem._replace(operands=problem.operands - {"norm", "residual"})))
    table = table_for(gpu, table_path(gpu))
    return [variant for key in sections for tokens, variant in table.get(key, {}).items() if problem.tokens in tokens]


@cache
def table_for(gpu: Gpu, path: Path) -> Table:
    """The user's sections replace the shipped ones."""
    is_full_hopper = gpu.has_wgmma and gpu.multiprocessors == typical_gpu(gpu.arch).multiprocessors
    return (read_table(HOPPER_TABLE) if is_full_hopper else {}) | read_table(path)


def read_table(path: Path) -> Table:
    """A file that does not exist is an empty table."""
    try:
        return _parse(tomllib.loads(path.read_text("utf-8-sig")))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise Error(f"cannot read the tuning table {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        advice = "correct it, or delete it and run `qgen tune`"
        raise Error(f"the tuning table {path} is damaged: {error}; {advice}") from None


def write_table(path: Path, gpu: Gpu, table: Table) -> None:
    lines = [f"# Written by `qgen tune` on {json.dumps(gpu.name)}. Token counts that are absent follow the rules."]
    lines.append(f"version = {VERSION}")
    names = {kind: name for name, kind in _KERNELS.items()}
    for (name, rows, columns), entries in sorted(table.items()):
        lines += ["", f"[formats.{name}.{rows}x{columns}]"]
        for tokens, variant in sorted(entries.items(), key=lambda entry: entry[0].start):
            values = {"kernel": names[type(variant)]} | {
                key: value
                for key, field in _fields(type(variant)).items()
                if (value := getattr(variant, field.name)) != field.default
            }
            span = f"{tokens[0]}-{tokens[-1]}" if len(tokens) > 1 else tokens[0]
            lines.append(f"{span} = {{ {', '.join(f'{key} = {json.dumps(value)}' for key, value in values.items())} }}")
    with replacing(path) as draft:
        draft.write_text("\n".join(lines) + "\n", "utf-8")
    table_for.cache_clear()


def _parse(document: dict[str, Any]) -> Table:
    if (version := document.pop("version", None)) != VERSION:
        raise ValueError(f"its version is {version}, and this qgen reads version {VERSION}")
    formats, table = document.pop("formats", {}), Table()
    if document:
        raise ValueError(f"unknown key {next(iter(document))}")
    for name, shapes in _items("formats", formats):
        for size, entries in _items(name, shapes):
            if not (match := re.fullmatch(r"([0-9]+)x([0-9]+)", size)):
                raise ValueError(f"{name}.{size} is no shape, such as 4096x14336")
            where = f"{name}.{size}"
            table[name, int(match[1]), int(match[2])] = dict(_entry(where, *item) for item in _items(where, entries))
    return table


def _items(where: str, value: object) -> list[tuple[str, Any]]:
    if not isinstance(value, dict):
        raise ValueError(f"{where} is not a table")
    return list(value.items())


def _entry(section: str, span: str, entry: object) -> tuple[range, Variant]:
    where, values = f"{section}.{span}", dict(_items(f"{section}.{span}", entry))
    if not (match := re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", span)):
        raise ValueError(f"{where} is no range of tokens, such as 5-8")
    tokens = range(int(match[1]), int(match[2] or match[1]) + 1)
    if not (kind := _KERNELS.get(str(values.pop("kernel", None)))):
        raise ValueError(f"the kernel of {where} is none of {', '.join(_KERNELS)}")
    if tokens.start <= MMVQ_TOKENS and kind is not Mmvq:
        raise ValueError(f"{where} must use mmvq, which gives the same bits in any batch of 1 to {MMVQ_TOKENS}")
    for key, value in values.items():
        choices = _CHOICES[kind].get(key, ())
        if value not in choices or type(value) is not type(choices[0]):
            raise ValueError(f"{where} cannot have {key} = {value}")
    fields = _fields(kind)
    for key, field in fields.items():
        if key not in values and field.default is dataclasses.MISSING:
            raise ValueError(f"{where} lacks {key}")
    return tokens, kind(**{fields[key].name: value for key, value in values.items()})


def _fields(kind: type[Variant]) -> dict[str, dataclasses.Field[Any]]:
    """A variant's settings, by their keys in a table."""
    return {field.metadata.get("key", field.name): field for field in dataclasses.fields(kind)}
