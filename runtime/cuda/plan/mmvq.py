"""The ways to run MMVQ. Each turns a GPU and a problem into a plan, or into None if it does not fit."""

from dataclasses import dataclass, field
from functools import partial
from math import ceil

from qgen.codegen.lowering.tile import TILE_ROWS
from qgen.codegen.targets.cuda import kernels
from qgen.runtime.cuda.gpus import REGISTERS, TYPICAL, Gpu
from qgen.runtime.cuda.plan.facts import with_facts
from qgen.runtime.cuda.plan.launches import Launch
from qgen.runtime.cuda.plan.resources import formats_of, idle_to_be_alone, largest, members_of, table_bytes
from qgen.runtime.cuda.plan.surroundings import surrounded
from qgen.runtime.problem import Plan, Problem, divide_up, round_up

MMVQ_TOKENS = 16
MMVQ_WARPS = 16  # of a thread block, at most
MOST_WAVES = 6
_STRIP_SUM_BYTES = 4 * TILE_ROWS  # one token's float32 sums for one strip
_SPLIT_COST = 0.3  # of storing and adding one split's sums, in the time that a panel takes
_NOMINAL_MULTIPROCESSORS = 132  # splits are chosen for so many on any GPU, so that all GPUs add in the same order


def _best_splits(problem: Problem, strips: int) -> int:
    """The cut of the panels that lets a thread block finish so many strips soonest, and that fits every GPU."""
    room, panels = min(gpu.shared_bytes for gpu in TYPICAL.values()) - table_bytes(problem), problem.panels
    tile_bytes = largest(problem, partial(kernels.ring, strips=1, depth=1))
    least_warp_bytes = tile_bytes + 2 * 8 * _STRIP_SUM_BYTES  # a tile, and a gated strip's sums for 8 tokens
    most = min(panels, MMVQ_WARPS, max(1, room // least_warp_bytes))
    return min(range(1, most + 1), key=partial(_steps, panels, strips))


def _steps(panels: int, strips: int, splits: int) -> float:
    return divide_up(strips, MMVQ_WARPS // splits) * (divide_up(panels, splits) + _SPLIT_COST)


def mmvq_steps(problem: Problem, strips: int) -> float:
    """How long a thread block takes over so many strips of an expert, in the time that a warp takes over a tile."""
    return _steps(problem.panels, strips, _best_splits(problem, strips))


def dense_splits(problem: Problem) -> int:
    """The splits fix the order of the sums, so without experts they depend on nothing but the sizes and formats."""
    return _best_splits(problem, divide_up(problem.strips, _NOMINAL_MULTIPROCESSORS))


@dataclass(frozen=True, kw_only=True)
class Mmvq:
    """For a single matrix, none of these choices changes a result's bits."""

    tokens: int  # of a tile: exactly 1 or 2, which the kernel rounds itself, or up to 4, 8 or 16
    strips: int  # that a warp multiplies at once
    registers: int
    depth: int  # of a warp's ring
    bulk: bool = False  # whether the copy engine fills it
    staged: bool = False  # whether prepared tokens reach a warp through shared memory
    late: bool = False  # whether the next kernel must wait until this one has nearly ended
    resident: int = field(default=1, metadata={"key": "blocks"})  # thread blocks for each multiprocessor

    def plan(self, gpu: Gpu, problem: Problem) -> Plan | None:
        if not self._suits(gpu, problem):
            return None
        is_fused, mixes = self.tokens <= kernels.FUSED_TOKENS, self.tokens == 1 and _can_mix(problem)
        inputs = problem.top_k if mixes else 1  # that a thread block rounds, for each of its tokens
        tiles = problem.token_tiles(self.tokens) // inputs
        busy_tiles = tiles if is_fused or not problem.experts else ceil(problem.experts_in_use)
        wave = max(1, gpu.multiprocessors * self.resident // busy_tiles)  # thread blocks for each tile
        own_strips = divide_up(problem.strips, wave) << problem.gated
        if mixes:
            splits = inputs * max(1, min(problem.panels, MMVQ_WARPS // inputs // own_strips))
        else:
            splits = _best_splits(problem, own_strips) if problem.experts else dense_splits(problem)

        rounded = largest(problem, partial(kernels.rounded_panel, tokens=self.tokens, strips=self.strips))
        ring = largest(problem, partial(kernels.ring, strips=self.strips, depth=self.depth, bulk=self.bulk))
        stages = largest(
            problem, partial(kernels.token_stages, tokens=self.tokens, strips=self.strips, staged=self.staged)
        )
        block_bytes, team_bytes = table_bytes(problem) + inputs * problem.panels * rounded, splits * (ring + stages)
        sum_bytes = splits * self.tokens * _STRIP_SUM_BYTES << problem.gated  # a strip's
        fitting = (gpu.shared_bytes - block_bytes) // (team_bytes + self.strips * sum_bytes)
        wanted = max(1, min(MMVQ_WARPS // self.strips // splits, divide_up(own_strips, self.strips)))
        teams = min(wanted, fitting)
        if teams < 1 or round_up(splits * teams, 4) * 32 * self.registers > REGISTERS:
            return None

        fixed = block_bytes + teams * team_bytes
        half = gpu.shared_bytes_for(resident=2)  # leaves room for a thread block of the next kernel
        shares_half = (is_fused or self.resident > 1) and fixed + teams * self.strips * sum_bytes <= half
        room = (half if shares_half else gpu.shared_bytes) - fixed
        shares = _mmvq_shares(problem, wave, most_strips=room // sum_bytes)
        shared = fixed + sum_bytes * max(map(divide_up, (segment.strips for segment in problem.segments), shares))
        idle = idle_to_be_alone(gpu, shared) if self._must_be_alone(problem, 32 * splits * teams) else 0
        settings = {name: getattr(self, name) for name in ("tokens", "strips", "bulk", "depth", "registers", "staged")}
        kernel = kernels.segmented([kernels.mmvq(spec, **settings, mixes=mixes) for spec in formats_of(problem)])
        launch = Launch(kernel, tiles * sum(shares), 32 * splits * teams, shared, idle)
        numbers = {"splits": splits, "expert_splits": splits // inputs, "teams": teams, "late": self.late}
        int8 = not all(spec.codebook.is_float for spec in formats_of(problem))
        plan = Plan(problem, (launch,), int8, members=members_of(problem, self.tokens, shares, **numbers))
        is_complete = mixes or (is_fused and "mix" not in problem.operands)
        return with_facts(plan if is_complete else surrounded(gpu, plan, prepares=not is_fused))

    def _must_be_alone(self, problem: Problem, threads: int) -> bool:
        """Whether two of its thread blocks must be kept off one multiprocessor, which would double its time.

        `registers` is only a limit, and the compiler may need so few that two fit. That is left to chance where it
        costs little: among like products, and in q, k and v, which are short and gain by starting early.
        """
        if self.tokens > kernels.FUSED_TOKENS:
            return self.resident == 1
        is_long = problem.is_in_a_model and not problem.beside
        return self.resident == 1 and is_long and 2 * threads * self.registers > REGISTERS

    def _suits(self, gpu: Gpu, problem: Problem) -> bool:
        if self.bulk and not gpu.has_wgmma:
            return False
        if self.staged and (self.tokens <= kernels.FUSED_TOKENS or self.bulk or self.depth > 1):
            return False
        if problem.beside and self.registers == 64 and gpu.capability >= 120:  # NVRTC 12.8 and 12.9 crash on these
            return False
        if self.tokens <= kernels.FUSED_TOKENS:
            return self.tokens == (1 if problem.experts else problem.tokens)
        return self.tokens != kernels.FOLDED_TOKENS or (not problem.experts and problem.tokens <= self.tokens)


def _can_mix(problem: Problem) -> bool:
    """Whether mixed MMVQ can run it: that weighs each expert's sums as they are, with any bias."""
    is_bare = not problem.activation and problem.operands <= {"ids", "mix", "bias", "residual"}
    return "mix" in problem.operands and is_bare and problem.top_k <= MMVQ_WARPS


def _mmvq_shares(problem: Problem, wave: int, most_strips: int) -> list[int]:
    """Each segment's thread blocks. Together they fill whole waves, or nearly."""
    total = min(problem.strips, round_up(divide_up(problem.strips, most_strips), wave))
    if not problem.beside:
        return [total]
    for strips in range(divide_up(problem.strips, total), most_strips + 1):
        if sum(shares := [divide_up(segment.strips, strips) for segment in problem.segments]) <= total:
            break
    return shares
