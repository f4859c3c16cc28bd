"""The rules for MMQ: the tilings that it could take, in the order of their estimated times."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np

from qgen.codegen.language.expressions import Array
from qgen.codegen.targets.cuda.kernels import WGMMA_TOKENS
from qgen.runtime.cuda.gpus import LARGEST_CLUSTER, Gpu
from qgen.runtime.cuda.plan.estimates import Estimates, Tilings
from qgen.runtime.cuda.plan.mmq import PORTABLE_TOKENS, F16Mmq, HopperMmq, Int8Mmq
from qgen.runtime.cuda.plan.resources import has_floats
from qgen.runtime.problem import Problem, divide_up

_PARTS = (1, 2, 3, 4, 5, 6, 8, 12, 16)
# A shape is the warps of a team, the strips of a warp, the teams, and the thread blocks on a multiprocessor.
# Each comes with its most tokens, beyond which it would spill registers or gain nothing.
_HOPPER_SHAPES = {(8, 1, 1, 1): 256, (4, 1, 2, 1): 128, (4, 1, 1, 2): 64, (8, 1, 1, 2): 32, (12, 1, 1, 1): 128}
_INT8_SHAPES = {(8, 1, 1, 1): 128, (4, 1, 1, 1): 64}
_F16_SHAPES = {**_INT8_SHAPES, (8, 2, 1, 1): 64}
_RARE_SHAPE = 1.02  # each shape is a kernel to compile, so any but the first two must gain this much
_FEWEST_ROUNDS = 2.5  # for persistent thread blocks that share multiprocessors, which they do not do evenly
_FEWEST_COLUMNS = 320  # of all stages of tokens together, below which the warps wait for them


def ranked_mmq(gpu: Gpu, problem: Problem) -> Iterator[HopperMmq | F16Mmq | Int8Mmq]:
    if not gpu.has_wgmma:
        yield from _ranked_portable(gpu, problem)
        return
    for fewest_columns in (_FEWEST_COLUMNS, 0):
        for variant in _ranked_hopper(gpu, problem):
            yield from _with_stages(gpu, problem, variant, fewest_columns)


def _ranked_portable(gpu: Gpu, problem: Problem) -> Iterator[F16Mmq | Int8Mmq]:
    is_f16 = gpu.has_fast_f16 or has_floats(problem)
    kind, tilings = F16Mmq if is_f16 else Int8Mmq, _portable_tilings(is_f16)
    times = Estimates(gpu, problem, tilings).portable(int8=kind.int8)
    for tokens, warps, strips, _, _, parts, *_ in _in_order(tilings, times, _is_allowed(gpu, problem, tilings)):
        yield kind(tokens=tokens, warps=warps, strips=strips, splits=parts)


def _ranked_hopper(gpu: Gpu, problem: Problem) -> Iterator[HopperMmq]:
    """Their stages are not chosen yet."""
    tilings = _hopper_tilings()
    estimates, is_alone = Estimates(gpu, problem, tilings), tilings.resident == 1
    times = estimates.hopper() * np.where(is_alone & (tilings.warps * tilings.teams == 8), 1, _RARE_SHAPE)
    can_persist = (estimates.rounds > np.where(is_alone, 1, _FEWEST_ROUNDS)) & (not problem.beside)
    is_allowed = _is_allowed(gpu, problem, tilings) & (tilings.persistent <= can_persist)
    for tokens, warps, _, teams, resident, parts, cluster, persistent in _in_order(tilings, times, is_allowed):
        ending = {"cluster": bool(cluster), "persistent": bool(persistent)}
        yield HopperMmq(
            tokens=tokens, columns=0, splits=parts * teams, warps=warps, teams=teams, resident=resident, **ending
        )


def _with_stages(gpu: Gpu, problem: Problem, variant: HopperMmq, fewest_columns: int) -> Iterator[HopperMmq]:
    """The widest stages first, since each costs instructions. Large tiles get narrow ones, so that several fit."""
    tokens = variant.tokens * variant.teams * variant.resident
    widest = 256 if tokens <= 96 else 128 if tokens < 256 or variant.teams == 1 else 64
    if variant.tokens > 192:  # so large a stage lasts long enough that two will do
        fewest_columns = min(fewest_columns, 256)
    for columns, depth in product((256, 128, 64), (3, 2)):
        staged = replace(variant, columns=columns, depth=depth)
        if columns <= widest and staged.stages(gpu, problem) * columns >= fewest_columns:
            yield staged


def _is_allowed(gpu: Gpu, problem: Problem, tilings: Tilings) -> Array:
    if not problem.experts and not problem.invariant:
        return np.asarray(tilings.parts * tilings.teams <= problem.panels)
    # Enough invariant splits keep the GPU busy with few tokens, but too many would drown many tokens in sums.
    invariant = max(1, min(4, problem.panels // 8, gpu.multiprocessors // divide_up(problem.all_strips, 8)))
    return np.asarray((tilings.teams == 1) & (tilings.parts == (1 if problem.experts else invariant)))


def _in_order(tilings: Tilings, times: Array, is_allowed: Array) -> Iterator[list[int]]:
    (allowed,) = np.nonzero(is_allowed)
    for index in allowed[np.argsort(times[allowed], kind="stable")]:
        yield [int(values[index]) for values in tilings]


@cache
def _hopper_tilings() -> Tilings:
    plain = [(parts, False, persistent) for parts in _PARTS for persistent in (False, True)]
    clusters = [(parts, True, False) for parts in _PARTS if 1 < parts <= LARGEST_CLUSTER]
    return _combined(WGMMA_TOKENS, _HOPPER_SHAPES, plain + clusters)


@cache
def _portable_tilings(is_f16: bool) -> Tilings:
    shapes = _F16_SHAPES if is_f16 else _INT8_SHAPES
    return _combined(PORTABLE_TOKENS, shapes, [(parts, False, False) for parts in _PARTS])


def _combined(
    counts: Iterable[int], shapes: dict[tuple[int, int, int, int], int], endings: list[tuple[int, bool, bool]]
) -> Tilings:
    rows = [(n, *shape, *ending) for n, shape, ending in product(counts, shapes, endings) if n <= shapes[shape]]
    return Tilings(*np.array(rows).T.copy())
