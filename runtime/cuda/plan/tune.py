"""The variants that tuning tries."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

from qgen.runtime.cuda.gpus import Gpu
from qgen.runtime.cuda.plan.mmvq import MMVQ_TOKENS, Mmvq
from qgen.runtime.cuda.plan.rules import plan_by_rule
from qgen.runtime.cuda.plan.table import TABLES, Variant, store, table_path
from qgen.runtime.cuda.plan.tilings import ranked_mmq
from qgen.runtime.problem import Plan, Problem
from qgen.runtime.tuning.search import Tuner

# Each is timed at its last count.
SPANS = tuple(
    range(first, last + 1)
    for first, last in ((1, 1), (2, 2), (3, 4), (5, 8), (9, 16), (17, 32), (49, 64), (97, 128), (385, 512))
)


def mmvq_variants(gpu: Gpu, tokens: int) -> Iterator[Mmvq]:
    """Above 16 tokens these take several tiles, which finds the crossover to MMQ."""
    depths = (1,) if gpu.has_wgmma else (1, 2, 3)
    fused = partial(Mmvq, tokens=tokens, strips=1)
    if tokens <= 2:
        yield from _with_late(fused(registers=64, depth=depth, bulk=True) for depth in (2, 3))
        yield from _with_late(
            [fused(registers=128, depth=2), fused(registers=64, depth=2), fused(registers=64, depth=1)]
        )
    if tokens == 1:
        yield from _with_late([fused(registers=128, depth=3), fused(registers=64, depth=4, bulk=True)])
        return
    tile = 4 if tokens <= 4 else 8 if tokens <= 8 else 16
    for strips, registers in [(1, 112), (2, 224)] if tile < 16 else [(1, 128), (2, 224), (2, 255)]:
        prepared = partial(Mmvq, tokens=tile, strips=strips, registers=registers)
        bulk = [prepared(depth=2, bulk=True)] if tile == 16 or strips == 1 else []
        yield from _with_late([prepared(depth=1, staged=True), *(prepared(depth=depth) for depth in depths), *bulk])


def _expert_variants(problem: Problem) -> Iterator[Mmvq]:
    tokens_an_expert = problem.tokens / problem.experts
    for resident in (1, 2):
        mmvq = partial(Mmvq, strips=1, resident=resident)
        if tokens_an_expert <= 2.5:
            rings = [(2, True), (3, True), (1, False), (2, False)]
            yield from _with_late(mmvq(tokens=1, registers=64, depth=depth, bulk=bulk) for depth, bulk in rings)
            yield from _with_late(mmvq(tokens=1, registers=128, depth=depth) for depth in (1, 2) if resident == 1)
        if 0.2 < tokens_an_expert <= 16:
            yield from (mmvq(tokens=8, registers=112, depth=depth) for depth in (1, 2))


def _with_late(variants: Iterable[Mmvq]) -> Iterator[Mmvq]:
    return (replace(variant, late=late) for variant in variants for late in (False, True))


def _mmq_variants(gpu: Gpu, problem: Problem) -> Iterator[Variant]:
    """Those that the rules rank first, but only one of each grid."""
    grids = set[tuple[int, ...]]()
    for variant in ranked_mmq(gpu, problem):
        if plan := variant.plan(gpu, problem):
            grid = tuple(plan.members[0][name] for name in ("tile_tokens", "splits", "parts", "shares", "in_cluster"))
            if grid not in grids:
                grids.add(grid)
                yield variant


def candidates(gpu: Gpu, problem: Problem) -> dict[Variant | None, Plan]:
    """None stands for the rules' choice."""
    variants: list[Variant] = []
    if problem.experts:
        variants += _expert_variants(problem)
    elif problem.tokens <= 2 * MMVQ_TOKENS:
        variants += mmvq_variants(gpu, problem.tokens)
    if problem.tokens > max(MMVQ_TOKENS, problem.experts // 2):
        variants += islice(_mmq_variants(gpu, problem), 4 if gpu.has_wgmma else 8)
    plans: dict[Variant | None, Plan] = {None: plan_by_rule(gpu, problem)}
    return plans | {variant: plan for variant in variants if (plan := variant.plan(gpu, problem))}


def tuner(gpu: Gpu) -> Tuner[Variant]:
    return Tuner(SPANS, table_path(gpu), TABLES, partial(candidates, gpu), partial(store, gpu))
