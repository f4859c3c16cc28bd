"""The Vulkan back end's tuning tables, and the variants that they can name."""

from pathlib import Path
from typing import Any

from qgen.runtime.problem import Problem
from qgen.runtime.tuning.tables import Tables, path_for
from qgen.runtime.vulkan.gpus import Gpu
from qgen.runtime.vulkan.plan.variants import MMQ_TILES, MMVQ_TILES, MMVQ_TOKENS, DotMmq, MatrixMmq, Mmvq, Variant

STAGES = (8, 16, 32, 64)
_KERNELS: dict[str, type[Variant]] = {"mmvq": Mmvq, "mmq_dots": DotMmq, "mmq_matrices": MatrixMmq}
_CHOICES: dict[type[Variant], dict[str, Any]] = {
    Mmvq: {"tokens": MMVQ_TILES, "staged": (0, *STAGES), "rounds": (False, True)},
    DotMmq: {"tokens": (8, 16, 32), "lanes": (2, 4), "threads": (128, 256), "splits": (1, 2, 4)},
    MatrixMmq: {"tokens": MMQ_TILES, "rows": (64, 128, 256), "threads": (128, 256), "step": (1, 2, 4)}
    | {"splits": range(1, 65)},
}
TABLES = Tables(_KERNELS, _CHOICES, MMVQ_TOKENS)


def table_path(gpu: Gpu) -> Path:
    return path_for(f"{gpu.name} vulkan {gpu.arch}")


def tuned_variants(gpu: Gpu, problem: Problem) -> list[Variant]:
    return TABLES.variants(table_path(gpu), {}, problem)
