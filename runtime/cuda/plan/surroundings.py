"""The kernels that come before and after a product's own, and the scratch memory that they share with it."""

from dataclasses import replace

from qgen.codegen.lowering.tile import TILE_COLUMNS, TILE_ROWS
from qgen.codegen.targets.cuda import kernels
from qgen.codegen.targets.cuda.target import CUDA
from qgen.runtime.cuda.plan.launches import Launch
from qgen.runtime.problem import Plan, divide_up, round_up


class _Scratch:
    """Lays arrays out one after another."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> int:
        start = round_up(self.size, 256)
        self.size = start + size
        return start


def surrounded(plan: Plan, *, has_partials: bool) -> Plan:
    """Adds the kernels that sort the tokens by expert, round them, and add the partial sums of the splits."""
    problem, members, scratch = plan.problem, dict(plan.members), _Scratch()
    tiles = members["token_tiles"]
    places = tiles * members["tile_tokens"]
    if plan.int8:
        kernel = kernels.prepare_int8(CUDA.lower(problem.format).group)
        launches = [Launch(kernel, grid=divide_up(problem.tokens, 8) * problem.panels), *plan.launches]
        scratch.take(divide_up(places, 8) * problem.panels * kernels.PREPARED_PANEL.bytes)
    else:
        threads = min(kernels.PREPARE_F16.threads, round_up(8 * problem.panels, 32))  # each keeps 32 values
        launches = [Launch(kernels.PREPARE_F16, problem.tokens, threads, shared_bytes=4 * 32), *plan.launches]
        scratch.take(2 * places * problem.panels * TILE_COLUMNS)
        members["token_scales_at"] = scratch.take(4 * places)
    if has_partials:
        launches.append(
            Launch(kernels.ADD_SPLITS, grid=divide_up(problem.tokens * problem.strips * TILE_ROWS, 4 * 256))
        )
        members["partials_at"] = scratch.take(4 * members["splits"] * problem.tokens * problem.all_strips * TILE_ROWS)
    if problem.experts:
        warps, counters = min(32, divide_up(max(problem.tokens, problem.experts), 32)), 2 * problem.experts + 1
        launches.insert(0, Launch(kernels.ROUTE, 1 + divide_up(problem.tokens, warps), 32 * warps, 4 * counters))
        members["routes_at"] = scratch.take(4 * (2 * tiles + places + problem.tokens))  # the struct Routes
    return replace(plan, launches=tuple(launches), members=members, scratch_bytes=scratch.size)
