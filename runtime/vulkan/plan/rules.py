"""Chooses a variant for a product. The figures are microseconds from an H200, of which only the ratios matter."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from qgen.codegen.format import Format
from qgen.codegen.lowering.tile import TILE_ROWS
from qgen.codegen.targets.vulkan.target import VULKAN
from qgen.runtime.problem import Plan, Problem, divide_up
from qgen.runtime.vulkan.gpus import Gpu
from qgen.runtime.vulkan.plan.dispatches import by_token_form
from qgen.runtime.vulkan.plan.table import tuned_variants
from qgen.runtime.vulkan.plan.variants import (
    MMVQ_TILES,
    MMVQ_TOKENS,
    DotMmq,
    MatrixMmq,
    Mmvq,
    Variant,
    staged_record_bytes,
    table_copies,
    teams_of,
)

# Each tiling, with the time of one panel when a core has two workgroups.
_INTO_FRAGMENTS = {
    MatrixMmq(tokens=16, rows=128, threads=256, step=4): 2.6,
    MatrixMmq(tokens=32, rows=128, threads=128, step=4): 3.2,
    MatrixMmq(tokens=64, rows=128, threads=128, step=2): 4.3,
    MatrixMmq(tokens=128, rows=128, threads=128, step=1): 7.0,
}
_THROUGH_SHARED_MEMORY = {
    MatrixMmq(tokens=16, rows=64, threads=128, step=2): 2.2,
    MatrixMmq(tokens=32, rows=64, threads=128, step=2): 2.6,
    MatrixMmq(tokens=64, rows=128, threads=128, step=1): 5.5,
    MatrixMmq(tokens=128, rows=128, threads=128, step=1): 8.0,
}
_MMQ_SPLITS, _MMQ_FIXED_PANELS = (1, 2, 3, 4, 6, 8, 12, 16), 0.7
_PARTIAL_BYTES_A_MICROSECOND = 1.5e6  # that are written and read again
_MMVQ_TURN, _DOT_MMQ_TURN = 3.4, 4.5  # of a main loop, with a full tile of tokens
_INVARIANT_TOKENS = 128  # the batch for which the splits of an invariant product are chosen
_LARGE_TILE_BYTES = 2800  # beyond them, the registers hold too few tokens in flight


def plan_for(gpu: Gpu, problem: Problem) -> Plan:
    return by_token_form(problem, partial(_tuned_or_by_rule, gpu))


def _tuned_or_by_rule(gpu: Gpu, problem: Problem) -> Plan:
    tuned = (variant.plan(gpu, problem) for variant in tuned_variants(gpu, problem) if not problem.invariant)
    return next(filter(None, tuned), None) or plan_by_rule(gpu, problem)


def plan_by_rule(gpu: Gpu, problem: Problem) -> Plan:
    """All its segments must take their tokens in one form."""
    return next(filter(None, (variant.plan(gpu, problem) for variant in _ranked(gpu, problem))))


def _ranked(gpu: Gpu, problem: Problem) -> list[Variant]:
    if problem.invariant:
        return _invariant(gpu, problem)
    if problem.experts and problem.tokens <= max(MMVQ_TOKENS, problem.experts):
        return [*_mmvq(gpu, problem, 1)]
    if problem.tokens <= MMVQ_TOKENS:
        return [*_mmvq(gpu, problem, next(tile for tile in MMVQ_TILES if tile >= problem.tokens))]
    return ranked_mmq(gpu, problem)


def _invariant(gpu: Gpu, problem: Problem) -> list[Variant]:
    """A tiling does not change the bits, but the splits do."""
    if not gpu.matrix:
        return [*_mmvq(gpu, problem, MMVQ_TOKENS)]
    splits = _matrix_mmq(gpu, problem._replace(tokens=_INVARIANT_TOKENS * problem.top_k))[0].splits
    return [variant for variant in _matrix_mmq(gpu, problem) if variant.splits == splits]


def _mmvq(gpu: Gpu, problem: Problem, tokens: int) -> Iterator[Mmvq]:
    """Rounding one or two tokens in each workgroup costs less than a dispatch. Fewer stages are faster.

    More tokens are staged too, unless that takes the room of a table while the registers could hold them.
    """
    formats = [segment.format for segment in problem.segments]

    def leaves_tables_alone(staged: int) -> bool:
        def copies(fmt: Format, staged: int) -> int:
            return table_copies(fmt, gpu.shared_bytes - staged * tokens * staged_record_bytes(fmt))[0]

        return all(copies(fmt, staged) == copies(fmt, 16) for fmt in formats)

    if tokens <= 2:
        stages = [
            staged for staged in (64 // tokens, 32) if staged < 2 * problem.panels and leaves_tables_alone(staged)
        ]
        yield from (Mmvq(tokens, staged, rounds=True) for staged in (*stages, 16))
    elif all(not one.strategy.table or one.tile.size > _LARGE_TILE_BYTES for one in map(VULKAN.lower, formats)):
        yield Mmvq(tokens, staged=16 if tokens <= 4 else 8)
    yield Mmvq(tokens)


def ranked_mmq(gpu: Gpu, problem: Problem) -> list[Variant]:
    """From the fastest."""
    return [*_matrix_mmq(gpu, problem)] if gpu.matrix else _dot_mmq(gpu, problem)


def _matrix_mmq(gpu: Gpu, problem: Problem) -> list[MatrixMmq]:
    tilings, times = _INTO_FRAGMENTS if gpu.fragments else _THROUGH_SHARED_MEMORY, {}
    for (tiling, panel_time), splits in product(tilings.items(), _MMQ_SPLITS):
        rows, tiles = TILE_ROWS * problem.all_strips, _likely_tiles(problem, tiling.tokens)
        waves = divide_up(tiles * divide_up(rows, tiling.rows) * splits, 2 * gpu.cores)
        time = waves * (divide_up(problem.panels, splits) + _MMQ_FIXED_PANELS) * panel_time
        times[replace(tiling, splits=splits)] = (
            time + 4 * splits * tiles * tiling.tokens * rows / _PARTIAL_BYTES_A_MICROSECOND
        )
    return sorted(times, key=times.__getitem__)


def _dot_mmq(gpu: Gpu, problem: Problem) -> list[Variant]:
    """MMVQ's small tiles keep more cores at work on a small product."""

    def time(tokens: int, strips: int, splits: int, turn: float) -> float:
        waves = divide_up(_likely_tiles(problem, tokens) * divide_up(problem.all_strips, strips), gpu.cores)
        return waves * (divide_up(problem.panels, splits) + 1) * turn

    times: dict[Variant, float] = {
        variant: time(MMVQ_TOKENS, *teams_of(gpu, problem), _MMVQ_TURN) for variant in _mmvq(gpu, problem, MMVQ_TOKENS)
    }
    for variant in map(DotMmq, (1, 2, 4)):
        times[variant] = time(variant.tokens, *variant.teams, _DOT_MMQ_TURN)
    return sorted(times, key=times.__getitem__)


def _likely_tiles(problem: Problem, tile_tokens: int) -> int:
    """With experts, the last tile of each is half empty as a rule."""
    if not problem.experts:
        return problem.token_tiles(tile_tokens)
    used = min(problem.experts, problem.tokens)
    return max(used, problem.tokens // tile_tokens + used // 2)
