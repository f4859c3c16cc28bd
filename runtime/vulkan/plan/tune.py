"""The variants that tuning tries."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

from qgen.runtime.problem import Plan, Problem
from qgen.runtime.tuning.search import Tuner
from qgen.runtime.vulkan.gpus import Gpu
from qgen.runtime.vulkan.plan.rules import plan_by_rule, ranked_mmq
from qgen.runtime.vulkan.plan.table import STAGES, TABLES, table_path
from qgen.runtime.vulkan.plan.variants import MMVQ_TOKENS, DotMmq, MatrixMmq, Mmvq, Variant

SPANS = tuple(
    range(first, last + 1)
    for first, last in ((1, 1), (2, 2), (3, 3), (4, 4), (7, 8), (9, 16), (17, 32), (49, 64), (97, 128), (385, 512))
)
_RANKED = 4  # of the rules' best choices for many tokens


def tuner(gpu: Gpu) -> Tuner[Variant]:
    path = table_path(gpu)
    return Tuner(SPANS, path, TABLES, partial(candidates, gpu), partial(TABLES.store, path, {}, gpu.name))


def candidates(gpu: Gpu, problem: Problem) -> dict[Variant | None, Plan]:
    variants = _mmvq(problem.tokens) if problem.tokens <= MMVQ_TOKENS else _mmq(gpu, problem)
    plans: dict[Variant | None, Plan] = {None: plan_by_rule(gpu, problem)}
    return plans | {variant: plan for variant in variants if (plan := variant.plan(gpu, problem))}


def _mmvq(tokens: int) -> Iterator[Variant]:
    yield from (Mmvq(tokens, staged) for staged in (0, *STAGES[:2]))
    yield from (Mmvq(tokens, staged, rounds=True) for staged in STAGES[1:] if tokens <= 3 and tokens * staged <= 64)


def _mmq(gpu: Gpu, problem: Problem) -> Iterator[Variant]:
    """The tilings that the rules rank first, and the neighbours of the first."""
    ranked = list(islice((one for one in ranked_mmq(gpu, problem) if one.plan(gpu, problem)), _RANKED))
    yield from ranked
    if isinstance(best := ranked[0], DotMmq):
        yield from (replace(best, lanes=4), replace(best, tokens=8))
    elif isinstance(best, MatrixMmq):
        other_threads = 128 if best.threads == 256 else 256
        yield from (replace(best, threads=other_threads), replace(best, rows=2 * best.rows, threads=256))
