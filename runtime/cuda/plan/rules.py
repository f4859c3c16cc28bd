"""Which variant runs a product: the one in a tuning table, or else one chosen from the GPU's properties."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, product
from typing import NamedTuple

from qgen.codegen.errors import Error
from qgen.codegen.lowering.tile import TILE_ROWS
from qgen.codegen.targets.cuda.kernels import WGMMA_TOKENS
from qgen.codegen.targets.cuda.target import CUDA
from qgen.runtime.cuda.gpus import Gpu
from qgen.runtime.cuda.plan.table import tuned_variants
from qgen.runtime.cuda.plan.variants import HOPPER_WARPS, INT8_TOKENS, MMVQ_TOKENS, HopperMmq, Int8Mmq, Mmvq, Variant
from qgen.runtime.problem import Plan, Problem, divide_up

_HEAVY_TILE = 2048  # bytes; below 4 bits a weight, instructions bound MMVQ, and above that memory does
_SHORT_ROW = 24  # panels
_MOST_SHARING_STRIPS = 32  # a multiprocessor; a taller product gains too little from the next one's early start
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_PARTIAL_BYTES_A_MICROSECOND = 2.5e6


def plan_for(gpu: Gpu, problem: Problem) -> Plan:
    tuned = [] if problem.invariant else tuned_variants(gpu, problem)
    return _first_plan(gpu, problem, chain(tuned, _ranked(gpu, problem)))


def plan_by_rule(gpu: Gpu, problem: Problem) -> Plan:
    return _first_plan(gpu, problem, _ranked(gpu, problem))


def _first_plan(gpu: Gpu, problem: Problem, variants: Iterator[Variant]) -> Plan:
    for variant in variants:
        if plan := variant.plan(gpu, problem):
            return plan
    raise Error(f"the tiles and tables of {problem.format.name} do not fit the shared memory of the {gpu.name}")


def _ranked(gpu: Gpu, problem: Problem) -> Iterator[Variant]:
    """The best first, then ones that need less shared memory."""
    if problem.experts:
        return _for_experts(gpu, problem)
    if problem.invariant:
        return ranked_mmq(gpu, problem, splits=(_invariant_splits(gpu, problem),))
    return _mmvq(gpu, problem) if problem.tokens <= MMVQ_TOKENS else ranked_mmq(gpu, problem)


def _mmvq(gpu: Gpu, problem: Problem) -> Iterator[Variant]:
    tokens, is_short = problem.tokens, problem.panels <= _SHORT_ROW
    is_heavy = CUDA.lower(problem.format).tile.size >= _HEAVY_TILE
    # With dependent launch a deep ring only delays the tokens, which queue behind it. Without, it hides latency.
    depths = (1,) if gpu.has_dependent_launch else (2, 1)
    # Leaving half of a multiprocessor to the next kernel pays among like products. In a model's chain of unlike ones,
    # which a norm or a residual shows, two such thread blocks often land on one multiprocessor, and none on another.
    is_tall = problem.all_strips > _MOST_SHARING_STRIPS * gpu.multiprocessors
    if tokens <= 2 and is_short and not is_tall and not problem.operands & {"norm", "residual"}:
        yield Mmvq(tokens=tokens, strips=1, registers=64, depth=2, bulk=True)
    if tokens <= 1 + is_short:  # every thread block rounds every token, which pays only if there is little to round
        yield from (Mmvq(tokens=tokens, strips=1, registers=128, depth=depth) for depth in (2, 1))
    if tokens > 8 and problem.all_strips > gpu.multiprocessors:
        yield from (Mmvq(tokens=16, strips=2, registers=255, depth=depth, late=True) for depth in depths)
    if tokens > 8:
        yield from (Mmvq(tokens=16, strips=1, registers=128, depth=depth, late=True) for depth in depths)
    tile = 4 if tokens <= 4 else 8
    yield from (Mmvq(tokens=tile, strips=1, registers=112, depth=depth, late=is_heavy) for depth in depths)


def _for_experts(gpu: Gpu, problem: Problem) -> Iterator[Variant]:
    tokens_an_expert, mmvq = problem.tokens / problem.experts, partial(Mmvq, strips=1, resident=2)
    if not problem.invariant:
        # Few experts are named twice, so sorting would not pay. It pays sooner if each thread block norms its token.
        if tokens_an_expert <= (0.5 if "norm" in problem.operands else 1.25):
            if "mix" in problem.operands:
                yield Mmvq(tokens=1, strips=1, registers=128, depth=2)
            if "norm" in problem.operands:
                yield mmvq(tokens=1, registers=64, depth=1)
            yield from (mmvq(tokens=1, registers=64, depth=2, bulk=bulk) for bulk in (True, False))
        if tokens_an_expert <= 4.5:
            yield from (mmvq(tokens=8, registers=112, depth=depth) for depth in (2, 1))
        if tokens_an_expert <= 10 and not gpu.has_wgmma:
            yield from (mmvq(tokens=16, registers=128, depth=depth) for depth in (2, 1))
    yield from ranked_mmq(gpu, problem, splits=(1,))


def _invariant_splits(gpu: Gpu, problem: Problem) -> int:
    """Enough to keep the GPU busy with few tokens, but few enough that many tokens do not drown in partial sums."""
    return max(1, min(4, problem.panels // 8, gpu.multiprocessors // divide_up(problem.all_strips, HOPPER_WARPS)))


class _Tiling(NamedTuple):
    """An MMQ thread block multiplies so many tokens by so many strips, over one of so many splits of the panels."""

    tokens: int
    strips: int
    splits: int


def ranked_mmq(gpu: Gpu, problem: Problem, splits: tuple[int, ...] = _SPLITS) -> Iterator[Variant]:
    """By their estimated time."""
    sizes = (WGMMA_TOKENS, [HOPPER_WARPS]) if gpu.has_wgmma else (INT8_TOKENS, [16, 8, 4])
    tilings = map(_Tiling._make, product(*sizes, [count for count in splits if count <= problem.panels]))
    for tiling in sorted(tilings, key=partial(_microseconds, gpu, problem)):
        tokens, strips = tiling.tokens, tiling.strips
        if not gpu.has_wgmma:
            yield Int8Mmq(tokens=tokens, warps=min(strips, 8), strips=divide_up(strips, 8), splits=tiling.splits)
            continue
        hopper = partial(HopperMmq, tokens=tokens, splits=tiling.splits)
        if tokens <= 96 and _thread_blocks(problem, tiling) > gpu.multiprocessors:
            yield from (hopper(columns=columns, depth=1, resident=2) for columns in (256, 128))
        yield from (hopper(columns=columns) for columns in (256, 128, 64) if tokens < 128 or columns < 256)


def _thread_blocks(problem: Problem, tiling: _Tiling) -> float:
    tiles: float = divide_up(problem.tokens, tiling.tokens)
    if problem.experts:  # an expert's tokens vary by about the root of their mean
        mean = problem.tokens / problem.experts
        counts = [max(1, round(mean + deviation * mean**0.5)) for deviation in (-1.5, -0.7, -0.2, 0.2, 0.7, 1.5)]
        tiles_an_expert = sum(divide_up(count, tiling.tokens) for count in counts) / len(counts)
        tiles = min(problem.experts, problem.tokens) * tiles_an_expert
    return tiles * divide_up(problem.all_strips, tiling.strips) * tiling.splits


def _microseconds(gpu: Gpu, problem: Problem, tiling: _Tiling) -> float:
    """The constants were fitted on an H100. Only the order of the estimates matters."""
    tokens, strips, splits = tiling
    if gpu.has_wgmma:
        decoding, multiplying = 0.75 + 0.004 * tokens, 0.2 + 0.0105 * tokens
        panel = max(decoding, multiplying)
    else:
        panel = (0.5 + 0.045 * tokens) * {16: 1, 8: 0.65, 4: 0.5}[strips]
    starting, writing = 1.5, tokens * strips / 700
    thread_block = divide_up(problem.panels, splits) * panel + starting + writing
    waves = _thread_blocks(problem, tiling) / gpu.multiprocessors
    partial_bytes = 4 * splits * problem.tokens * problem.all_strips * TILE_ROWS
    adding = 2 + partial_bytes / _PARTIAL_BYTES_A_MICROSECOND if splits > 1 else 0
    return (max(waves, 1) if problem.experts else -(-waves // 1)) * thread_block + adding
