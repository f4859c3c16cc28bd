"""Which variant runs a product: the one in a tuning table, or else one chosen from the GPU's properties."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from math import ceil

import numpy as np

from qgen.codegen.errors import Error
from qgen.codegen.targets.cuda.target import CUDA
from qgen.runtime.cuda.gpus import Gpu
from qgen.runtime.cuda.plan.estimates import token_tiles
from qgen.runtime.cuda.plan.mmvq import MMVQ_TOKENS, MMVQ_WARPS, MOST_WAVES, Mmvq, dense_splits, mmvq_steps
from qgen.runtime.cuda.plan.resources import own_launch
from qgen.runtime.cuda.plan.table import Variant, tuned_variants
from qgen.runtime.cuda.plan.tilings import ranked_mmq
from qgen.runtime.problem import Plan, Problem, divide_up

_HEAVY_TILE = 2048  # bytes; below 4 bits a weight, instructions bound MMVQ, and above that memory does
_TINY_ROW, _SHORT_ROW, _SHORT_HEAVY_ROW = 6, 24, 44  # panels
_CROWDING_STRIPS = 64
_FEW_STEPS, _MANY_STEPS = 3, 6  # the tiles of a warp
_MMVQ_START = 1.5  # of a thread block, in the time that a panel takes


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
    if problem.invariant:
        return ranked_mmq(gpu, problem)
    if problem.experts:
        return chain(_expert_mmvq(gpu, problem), ranked_mmq(gpu, problem))
    return _mmvq(gpu, problem) if problem.tokens <= MMVQ_TOKENS else ranked_mmq(gpu, problem)


def _mmvq(gpu: Gpu, problem: Problem) -> Iterator[Variant]:
    tokens, decoder = problem.tokens, CUDA.lower(problem.format)
    is_heavy, strips = decoder.tile.size >= _HEAVY_TILE, divide_up(problem.all_strips, gpu.multiprocessors)
    # Float levels leave no room for a second thread block, and their tokens are cheap to round but large.
    if decoder.spec.codebook.is_float and tokens <= 2 and 2 * tokens * problem.columns <= gpu.shared_bytes // 3:
        is_long = tokens == 1 and mmvq_steps(problem, strips) >= _FEW_STEPS
        yield Mmvq(tokens=tokens, strips=1, registers=128, depth=1 + is_long)
    # Leaving half of a multiprocessor to the next kernel pays among like products of a few strips and tiny rows. In a
    # model's chain of unlike ones, two such thread blocks often land on one.
    is_brief = problem.panels <= _TINY_ROW and 1 < strips <= (4 if is_heavy else 8)
    if tokens <= 2 and is_brief and not problem.is_in_a_model:
        yield Mmvq(tokens=tokens, strips=1, registers=64, depth=2, bulk=True)
    if tokens == 1 and problem.is_in_a_model:
        steps = mmvq_steps(problem, strips)
        # The ring takes nearly all while the last kernel runs. Of light tiles, two thread blocks may land together.
        if steps < _FEW_STEPS and is_heavy and "residual" in problem.operands:
            yield Mmvq(tokens=1, strips=1, registers=64, depth=3, bulk=True)
        if steps > _MANY_STEPS and is_heavy and gpu.has_dependent_launch:
            yield Mmvq(tokens=1, strips=1, registers=128, depth=3)
    is_short = problem.panels <= (_SHORT_HEAVY_ROW if is_heavy else _SHORT_ROW)
    if tokens <= 1 + is_short:  # every thread block rounds every token, which pays only if there is little to round
        # Kernels that start early slow down thread blocks of one light strip, if these take much of the GPU.
        late = not is_heavy and not problem.is_in_a_model and strips == 1 and problem.all_strips >= _CROWDING_STRIPS
        yield from (Mmvq(tokens=tokens, strips=1, registers=128, depth=depth, late=late) for depth in (2, 1))
    yield from _prepared_mmvq(gpu, problem, strips)


def _prepared_mmvq(gpu: Gpu, problem: Problem, strips: int) -> Iterator[Variant]:
    """For thread blocks of so many strips."""
    splits, tile = dense_splits(problem), 4 if problem.tokens <= 4 else 8 if problem.tokens <= 8 else 16
    # Kernels that start early slow down a short one of many warps, and one of 16 tokens.
    late = splits > 8 if strips == 1 else tile == 16
    # Where kernels overlap, those of up to 8 tokens leave registers to the one that rounds the next product's tokens.
    most = (128, 255)
    up_to_eight = (112, 224) if gpu.has_dependent_launch else most
    registers = most if tile == 16 else up_to_eight
    single = Mmvq(tokens=tile, strips=1, registers=registers[0], depth=1, late=late)
    double = replace(single, strips=2, registers=registers[1], late=late or "residual" in problem.operands)
    # Two strips at once halve the reading of the tokens, if half as many warps still all have work.
    teams, unused_warps = divmod(MMVQ_WARPS // 2, splits)
    pairs_up = not unused_warps and (strips % (2 * teams) == 0 or strips > 6)
    if gpu.has_dependent_launch and (strips > 1 or splits < problem.panels):  # for one tile, staging is only a detour
        yield from _staged(gpu, problem, [double, single] if pairs_up else [single])
    # With dependent launch a deep ring only delays the tokens, which queue behind it. Without, it hides latency.
    depths = (1,) if gpu.has_dependent_launch else (2, 1)
    if tile == 16 and pairs_up:
        yield from (replace(double, depth=depth) for depth in depths)
    yield from (replace(single, depth=depth) for depth in depths)
    if tile == 16:
        yield from (replace(single, tokens=8, registers=up_to_eight[0], depth=depth) for depth in depths)


def _staged(gpu: Gpu, problem: Problem, variants: list[Mmvq]) -> Iterator[Mmvq]:
    """Those whose stages take no room from warps. Only two strips gain enough to pay for more thread blocks."""
    for direct in variants:
        staged = replace(direct, staged=True)
        before, after = (plan and own_launch(plan) for plan in (direct.plan(gpu, problem), staged.plan(gpu, problem)))
        if before and after and after.threads == before.threads and (after.grid == before.grid or direct.strips == 2):
            yield staged


def _expert_mmvq(gpu: Gpu, problem: Problem) -> Iterator[Variant]:
    """Nothing if each expert has too many tokens."""
    tokens_an_expert = problem.tokens / problem.experts

    def mmvq(tokens: int, registers: int, depth: int) -> Mmvq:
        waves = _best_waves(
            gpu, problem, problem.tokens if tokens == 1 else float(token_tiles(problem, np.array(tokens)))
        )
        return Mmvq(tokens=tokens, strips=1, registers=registers, depth=depth, resident=waves)

    # Few experts are named twice, so sorting would not pay. It pays sooner if each thread block norms its token.
    if tokens_an_expert <= (0.5 if "norm" in problem.operands else 1.1):
        if "mix" in problem.operands:
            yield Mmvq(tokens=1, strips=1, registers=128, depth=2)
        if "norm" in problem.operands:  # in a model's chain two thread blocks share a multiprocessor in any case
            yield Mmvq(tokens=1, strips=1, registers=64, depth=1, resident=2)
        # For the experts of one or two tokens, a ring of one slot is the fastest.
        usual = mmvq(tokens=1, registers=64, depth=2)
        if gpu.has_wgmma and problem.tokens <= 2 * problem.top_k and usual.resident == 1:
            yield replace(usual, registers=128, depth=1)
        yield usual
    for tokens, registers, most in () if gpu.has_wgmma else ((8, 112, 4.5), (16, 128, 10)):
        if tokens_an_expert <= most:
            yield from (mmvq(tokens, registers, depth) for depth in (2, 1))


def _best_waves(gpu: Gpu, problem: Problem, tiles: float) -> int:
    """The thread blocks for each multiprocessor that share out so many tiles of tokens most evenly."""

    def steps(waves: int) -> float:
        shares = min(problem.strips, max(1, int(gpu.multiprocessors * waves / tiles)))
        own_steps = mmvq_steps(problem, divide_up(problem.strips, shares) << problem.gated)
        return ceil(tiles * shares / gpu.multiprocessors) * (own_steps + _MMVQ_START)

    return min(range(1, MOST_WAVES + 1), key=steps)
