"""The files that an engine needs to run the shaders without Python. docs/vulkan.md describes them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qgen.codegen.format import Format
from qgen.codegen.lowering.repack import repack_for
from qgen.codegen.targets.vulkan import shaders, source
from qgen.codegen.targets.vulkan.shaders import Shader
from qgen.codegen.targets.vulkan.target import VULKAN
from qgen.runtime.problem import Plan, Problem
from qgen.runtime.vulkan.gpus import Gpu
from qgen.runtime.vulkan.plan.rules import plan_by_rule

FOLDER = Path("vulkan")
_TOKENS = (1, 2, 3, 4, 6, 8, 16, 32, 64, 128, 512)
_SHARED = (shaders.TO_TILES, shaders.TO_ROWS, shaders.ROUTE, shaders.MIX)
Plans = Mapping[Format, Sequence[tuple[Gpu, Plan]]]


def plans_of(matrices: Iterable[Problem], gpus: Sequence[Gpu]) -> Plans:
    """For each of the usual numbers of tokens, whatever a matrix's own are."""
    plans: dict[Format, list[tuple[Gpu, Plan]]] = {}
    for matrix in dict.fromkeys(matrices):
        problems = [matrix._replace(tokens=tokens) for tokens in _TOKENS]
        plans.setdefault(matrix.format, []).extend((gpu, plan_by_rule(gpu, one)) for gpu in gpus for one in problems)
    return plans


def shaders_of(plans: Plans) -> list[Shader]:
    found = list(_SHARED)
    for fmt, own in plans.items():
        found += [shaders.row_gains(fmt), shaders.dequantize(fmt)]
        found += [dispatch.shader for _, plan in own for dispatch in plan.launches]
    return list(dict.fromkeys(found))


def path_of(shader: Shader, suffix: str) -> Path:
    return FOLDER / (shader.format.name if shader.format else "") / f"{shader.name}{suffix}"


def text_files(plans: Plans, mark: str) -> dict[Path, str]:
    """`mark` is the line with which a generated file begins."""
    files = {FOLDER / "include" / name: f"// {mark}\n{text}" for name, text in source.headers().items()}
    files |= {path_of(shader, ".slang"): source.shader_source(shader) for shader in shaders_of(plans)}
    for fmt, own in plans.items():
        files[FOLDER / fmt.name / "decoder.slang"] = source.decoder_files(fmt).source
        files[FOLDER / fmt.name / "storage.json"] = _json(mark, _storage(fmt))
        files[FOLDER / fmt.name / "plans.json"] = _json(mark, {"plans": [_described(*pair) for pair in own]})
    return files


def _storage(fmt: Format) -> dict[str, Any]:
    decoder = VULKAN.lower(fmt)
    repack = repack_for(decoder)
    return {
        "block": fmt.block,
        "block_bytes": fmt.storage.size,
        "header_bytes": fmt.header.size,
        "row_factor": str(decoder.row_factor or 1),
        "tile_bytes": decoder.tile.size,
        "period": repack.period,
        "table": np.frombuffer(source.decoder_files(fmt).tables, "<u4").tolist(),
        "outputs": repack.to_tiles.outputs.ravel().tolist(),
        "terms": repack.to_tiles.terms.ravel().tolist(),
    }


def _described(gpu: Gpu, plan: Plan) -> dict[str, Any]:
    sizes = {name: getattr(plan.problem, name) for name in ("rows", "columns", "experts", "tokens")}
    dispatches = [
        {"shader": path_of(one.shader, ".spv").relative_to(FOLDER).as_posix(), "grid": [one.x, one.y, one.z]}
        for one in plan.launches
    ]
    return {"arch": gpu.arch, "scratch_bytes": plan.scratch_bytes, **sizes, **plan.members[0], "dispatches": dispatches}


def _json(mark: str, members: dict[str, Any]) -> str:
    """A line for each member, and for each record in a list."""

    def spelled(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "]"
        return json.dumps(value)

    return "{" + ",\n".join(f'"{name}": {spelled(value)}' for name, value in ({"note": mark} | members).items()) + "}\n"
