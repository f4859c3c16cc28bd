"""The ways to run a product. Each turns a GPU and a problem into a plan, or into None if it does not fit."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from qgen.codegen.format import Format
from qgen.codegen.lowering.tile import TILE_ROWS
from qgen.codegen.targets.cuda import kernels
from qgen.codegen.targets.cuda.target import CUDA
from qgen.runtime.cuda.gpus import REGISTERS, TYPICAL, Gpu
from qgen.runtime.cuda.plan.launches import Launch
from qgen.runtime.cuda.plan.surroundings import surrounded
from qgen.runtime.problem import Plan, Problem, divide_up, round_up

MMVQ_TOKENS = 16
MMVQ_WARPS = 16  # of a thread block, at most
INT8_TOKENS = (16, 24, 32, 48, 64)
HOPPER_WARPS = 8  # each takes a strip
_MAX_STAGES = 8
_STRIP_SUM_BYTES = 4 * TILE_ROWS  # one token's float32 sums for one strip
_SPLIT_COST = 0.3  # of storing and adding one split's sums, in the time that a panel takes
_NOMINAL_MULTIPROCESSORS = 132  # splits are chosen for so many on any GPU, so that all GPUs add in the same order
_INT8_STRIP_REGISTERS, _HOPPER_REGISTERS = 48, 56  # what a thread needs beside its sums


def mmvq_splits(problem: Problem, strips: int) -> int:
    """The cut of the panels that lets a thread block finish so many strips soonest, and that fits every GPU."""
    room, panels = min(gpu.shared_bytes for gpu in TYPICAL.values()) - _table_bytes(problem), problem.panels
    tile_bytes = max(CUDA.lower(spec).tile.size for spec in _formats(problem))
    least_warp_bytes = tile_bytes + 2 * 8 * _STRIP_SUM_BYTES  # a tile, and a gated strip's sums for 8 tokens
    most = min(panels, MMVQ_WARPS, max(1, room // least_warp_bytes))

    def steps(splits: int) -> float:
        return divide_up(strips, MMVQ_WARPS // splits) * (divide_up(panels, splits) + _SPLIT_COST)

    return min(range(1, most + 1), key=steps)


@dataclass(frozen=True, kw_only=True)
class Mmvq:
    """For a single matrix, none of these choices changes a result's bits."""

    tokens: int  # of a tile: exactly 1 or 2, which the kernel rounds itself, or up to 4, 8 or 16
    strips: int  # that a warp multiplies at once
    registers: int
    depth: int  # of a warp's ring
    bulk: bool = False  # whether the copy engine fills it
    late: bool = False  # whether the next kernel must wait until this one has nearly ended
    resident: int = field(default=1, metadata={"key": "blocks"})  # thread blocks for each multiprocessor

    def plan(self, gpu: Gpu, problem: Problem) -> Plan | None:
        if not self._suits(gpu, problem):
            return None
        is_fused, mixes = self.tokens <= kernels.FUSED_TOKENS, self.tokens == 1 and _can_mix(problem)
        inputs = problem.top_k if mixes else 1  # that a thread block rounds, for each of its tokens
        tiles = problem.token_tiles(self.tokens) // inputs
        busy_tiles = tiles if is_fused or not problem.experts else min(tiles, problem.experts)
        wave = max(1, gpu.multiprocessors * self.resident // busy_tiles)  # thread blocks for each tile
        own_strips = divide_up(problem.strips, wave) << problem.gated
        if mixes:
            splits = inputs * max(1, min(problem.panels, MMVQ_WARPS // inputs // own_strips))
        elif problem.experts:
            splits = mmvq_splits(problem, own_strips)
        else:  # the splits fix the order of the sums, so here they depend on nothing but the sizes and formats
            splits = mmvq_splits(problem, divide_up(problem.strips, _NOMINAL_MULTIPROCESSORS))

        rounded = _largest(problem, partial(kernels.rounded_panel, tokens=self.tokens, strips=self.strips))
        ring = _largest(problem, partial(kernels.ring, strips=self.strips, depth=self.depth, bulk=self.bulk))
        block_bytes, team_bytes = _table_bytes(problem) + inputs * problem.panels * rounded, splits * ring
        sum_bytes = splits * self.tokens * _STRIP_SUM_BYTES << problem.gated  # a strip's
        fitting = (gpu.shared_bytes - block_bytes) // (team_bytes + self.strips * sum_bytes)
        wanted = max(1, min(MMVQ_WARPS // self.strips // splits, divide_up(own_strips, self.strips)))
        teams = min(wanted, fitting)
        if teams < 1 or round_up(splits * teams, 4) * 32 * self.registers > REGISTERS:
            return None

        fixed = block_bytes + teams * team_bytes
        half = gpu.shared_bytes_for(resident=2)  # leaves room for a thread block of the next kernel
        room = (half if fixed + teams * self.strips * sum_bytes <= half else gpu.shared_bytes) - fixed
        shares = _mmvq_shares(problem, wave, most_strips=room // sum_bytes)
        shared = fixed + sum_bytes * max(map(divide_up, (segment.strips for segment in problem.segments), shares))
        idle = _idle_to_be_alone(gpu, shared) if not is_fused and self.resident == 1 else 0
        settings = {name: getattr(self, name) for name in ("tokens", "strips", "bulk", "depth", "registers")}
        kernel = kernels.segmented([kernels.mmvq(spec, **settings, mixes=mixes) for spec in _formats(problem)])
        launch = Launch(kernel, tiles * sum(shares), 32 * splits * teams, shared, idle)
        numbers = {"splits": splits, "expert_splits": splits // inputs, "teams": teams, "late": self.late}
        plan = Plan(problem, (launch,), int8=True, members=_members(problem, self.tokens, shares, **numbers))
        is_complete = mixes or (is_fused and "mix" not in problem.operands)
        return plan if is_complete else surrounded(plan, prepares=not is_fused)

    def _suits(self, gpu: Gpu, problem: Problem) -> bool:
        if self.bulk and not gpu.has_wgmma:
            return False
        if self.tokens <= kernels.FUSED_TOKENS:
            return self.tokens == (1 if problem.experts else problem.tokens)
        return self.tokens != kernels.FOLDED_TOKENS or (not problem.experts and problem.tokens <= self.tokens)


@dataclass(frozen=True, kw_only=True)
class Int8Mmq:
    tokens: int  # of a tile
    warps: int
    strips: int  # of a warp
    splits: int
    resident: int = 1  # thread blocks on one multiprocessor

    def plan(self, gpu: Gpu, problem: Problem) -> Plan | None:
        strips, registers = self.warps * self.strips, _registers(self.warps, self.resident)
        stage_bytes = self.tokens // 8 * kernels.PREPARED_PANEL.bytes
        ring_bytes = self.warps * _largest(problem, partial(kernels.ring, strips=self.strips, depth=1))
        output_bytes = kernels.output_tile(tokens=self.tokens, strips=strips).bytes
        shared = max(_table_bytes(problem) + 2 * stage_bytes + ring_bytes, output_bytes)
        needed_registers = self.strips * (self.tokens // 2 + _INT8_STRIP_REGISTERS)
        if shared > gpu.shared_bytes_for(self.resident) or registers < needed_registers:
            return None
        settings = {"tokens": self.tokens, "warps": self.warps, "strips": self.strips, "registers": registers}
        kernel = kernels.segmented([kernels.mmq_int8(spec, **settings) for spec in _formats(problem)])
        splits = _mmq_splits(self.splits, problem)
        shares = _mmq_shares(problem, strips, splits)
        launch = Launch(kernel, problem.token_tiles(self.tokens) * sum(shares), 32 * self.warps, shared)
        members = _members(problem, self.tokens, shares, splits=splits)
        return surrounded(Plan(problem, (launch,), int8=True, members=members), has_partials=splits > 1)


@dataclass(frozen=True, kw_only=True)
class HopperMmq:
    tokens: int  # of a tile
    columns: int  # of a stage
    splits: int
    depth: int = 2  # of a warp's ring
    resident: int = 1  # thread blocks on one multiprocessor

    def plan(self, gpu: Gpu, problem: Problem) -> Plan | None:
        budget, registers = gpu.shared_bytes_for(self.resident), _registers(HOPPER_WARPS, self.resident)
        ring_bytes = HOPPER_WARPS * _largest(problem, partial(kernels.ring, strips=1, depth=self.depth))
        fixed = _table_bytes(problem) + ring_bytes + _MAX_STAGES * kernels.STAGE_CONTROL.bytes
        stage_bytes, token_scale_bytes = 2 * self.tokens * self.columns, 4 * self.tokens
        stages = min(_MAX_STAGES, (budget - fixed) // stage_bytes)
        output_bytes = kernels.output_tile(tokens=self.tokens, strips=HOPPER_WARPS).bytes + token_scale_bytes
        shared = max(fixed + stages * stage_bytes, output_bytes)
        if not gpu.has_wgmma or stages < 2 or shared > budget or registers < self.tokens // 2 + _HOPPER_REGISTERS:
            return None
        settings = {"tokens": self.tokens, "stage_columns": self.columns, "depth": self.depth, "registers": registers}
        kernel = kernels.segmented(
            [kernels.mmq_hopper(spec, warps=HOPPER_WARPS, **settings) for spec in _formats(problem)]
        )
        splits, idle = _mmq_splits(self.splits, problem), _idle_to_be_alone(gpu, shared) if self.resident == 1 else 0
        shares = _mmq_shares(problem, HOPPER_WARPS, splits)
        launch = Launch(kernel, problem.token_tiles(self.tokens) * sum(shares), 32 * HOPPER_WARPS, shared, idle)
        members = _members(problem, self.tokens, shares, splits=splits, stages=stages)
        return surrounded(Plan(problem, (launch,), int8=False, members=members), has_partials=splits > 1)


Variant = Mmvq | Int8Mmq | HopperMmq


def look_up_plan(problem: Problem) -> Plan:
    """A warp decodes one panel of 8 rows."""
    warps, table_bytes = divide_up(problem.tokens, 8) * problem.panels, CUDA.lower(problem.format).shared_table_bytes
    launch = Launch(kernels.dequantize(problem.format), grid=divide_up(warps, 8), shared_bytes=table_bytes)
    return Plan(problem, (launch,), int8=False, members=({},))


def _formats(problem: Problem) -> list[Format]:
    return [segment.format for segment in problem.segments]


def _largest(problem: Problem, size: Callable[[Format], kernels.Size]) -> int:
    """All thread blocks of a launch get the same shared memory, whatever their segment."""
    return max(size(spec).bytes for spec in _formats(problem))


def _table_bytes(problem: Problem) -> int:
    return max(CUDA.lower(spec).shared_table_bytes for spec in _formats(problem))


def _can_mix(problem: Problem) -> bool:
    """Whether mixed MMVQ can run it: that weighs each expert's sums as they are."""
    is_bare = not problem.activation and problem.operands <= {"ids", "mix", "residual"}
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


def _mmq_shares(problem: Problem, strips: int, splits: int) -> list[int]:
    return [divide_up(segment.strips << problem.gated, strips) * splits for segment in problem.segments]


def _members(problem: Problem, tile_tokens: int, shares: list[int], **others: int) -> tuple[dict[str, int], ...]:
    tiles = problem.token_tiles(tile_tokens)
    common = {"tile_tokens": tile_tokens, "token_tiles": tiles, **others}
    return tuple(common | {"shares": own, "first_place": tiles * sum(shares[:n])} for n, own in enumerate(shares))


def _registers(warps: int, resident: int) -> int:
    return min(255, REGISTERS // (32 * warps * resident) // 8 * 8)


def _idle_to_be_alone(gpu: Gpu, shared_bytes: int) -> int:
    """The shared memory to add so that only one thread block of a kernel fits a multiprocessor.

    With dependent launch, the multiprocessors that the previous kernel leaves first would otherwise take two each,
    and others none.
    """
    return max(0, gpu.shared_bytes_for(resident=2) + 256 - shared_bytes) if gpu.has_dependent_launch else 0


def _mmq_splits(wanted: int, problem: Problem) -> int:
    return 1 if problem.experts else min(wanted, problem.panels)
