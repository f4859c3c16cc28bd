"""The CUDA back end's tuning tables: the variants that they can name, and the table that comes with qgen."""

from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from qgen.codegen.targets.cuda.kernels import WGMMA_TOKENS
from qgen.runtime.cuda.gpus import Gpu, typical_gpu
from qgen.runtime.cuda.plan.mmq import PORTABLE_TOKENS, F16Mmq, HopperMmq, Int8Mmq
from qgen.runtime.cuda.plan.mmvq import MMVQ_TOKENS, MOST_WAVES, Mmvq
from qgen.runtime.problem import Problem
from qgen.runtime.tuning.tables import Table, Tables, path_for

HOPPER_TABLE = Path(str(files("qgen.runtime.cuda.plan") / "hopper.toml"))

Variant = Mmvq | Int8Mmq | F16Mmq | HopperMmq

_FLAG = (False, True)
_MMQ = {"splits": range(1, 65), "resident": (1, 2), "cluster": _FLAG}
_PORTABLE = {"tokens": PORTABLE_TOKENS, "warps": (4, 8), "strips": (1, 2), **_MMQ}
_KERNELS: dict[str, type[Variant]] = {"mmvq": Mmvq, "mmq_int8": Int8Mmq, "mmq_f16": F16Mmq, "mmq_hopper": HopperMmq}
_CHOICES: dict[type[Variant], dict[str, Any]] = {
    Mmvq: {
        **{"tokens": (1, 2, 4, 8, 16), "strips": (1, 2), "registers": range(64, 256), "depth": range(1, 7)},
        **{"bulk": _FLAG, "staged": _FLAG, "late": _FLAG, "blocks": range(1, MOST_WAVES + 1)},
    },
    Int8Mmq: _PORTABLE,
    F16Mmq: _PORTABLE,
    HopperMmq: {
        **{"tokens": WGMMA_TOKENS, "columns": (64, 128, 256), **_MMQ, "depth": range(1, 7)},
        **{"warps": (4, 8, 12), "teams": (1, 2), "persistent": _FLAG},
    },
}
TABLES = Tables(_KERNELS, _CHOICES, MMVQ_TOKENS)


def table_path(gpu: Gpu) -> Path:
    return path_for(f"{gpu.name} {gpu.arch}")


def shipped_table(gpu: Gpu) -> Table[Variant]:
    is_full_hopper = gpu.has_wgmma and gpu.multiprocessors == typical_gpu(gpu.arch).multiprocessors
    return _hopper_table() if is_full_hopper else {}


@cache
def _hopper_table() -> Table[Variant]:
    return TABLES.read(HOPPER_TABLE)


def tuned_variants(gpu: Gpu, problem: Problem) -> list[Variant]:
    return TABLES.variants(table_path(gpu), shipped_table(gpu), problem)


def store(gpu: Gpu, problem: Problem, tokens: range, variant: Variant | None) -> None:
    TABLES.store(table_path(gpu), shipped_table(gpu), gpu.name, problem, tokens, variant)
