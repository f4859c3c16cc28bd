"""The ways to run a product. Each turns a GPU and a problem into a plan, or into None if it does not fit."""

from dataclasses import dataclass, field

from qgen.codegen.lowering.decoder import Decoder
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


def mmvq_splits(decoder: Decoder, strips: int, panels: int) -> int:
    """The cut of the panels that lets a thread block finish so many strips soonest, and that fits every GPU."""
    room = min(gpu.shared_bytes for gpu in TYPICAL.values()) - decoder.shared_table_bytes
    least_warp_bytes = decoder.tile.size + 2 * 8 * _STRIP_SUM_BYTES  # a tile, and a gated strip's sums for 8 tokens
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
        spec, tiles = problem.format, problem.token_tiles(self.tokens)
        decoder, is_fused = CUDA.lower(spec), self.tokens <= kernels.FUSED_TOKENS
        busy_tiles = tiles if is_fused or not problem.experts else min(tiles, problem.experts)
        wave = max(1, gpu.multiprocessors * self.resident // busy_tiles)  # thread blocks for each tile
        own_strips = divide_up(problem.strips, wave) << problem.gated
        # The splits fix the order of the sums, so for a single matrix they depend on nothing but its size and format.
        nominal_strips = own_strips if problem.experts else divide_up(problem.strips, _NOMINAL_MULTIPROCESSORS)
        splits = mmvq_splits(decoder, nominal_strips, problem.panels)

        token_bytes = problem.panels * kernels.rounded_panel(spec, tokens=self.tokens, strips=self.strips).bytes
        ring_bytes = splits * kernels.ring(spec, strips=self.strips, depth=self.depth, bulk=self.bulk).bytes  # a team's
        sum_bytes = splits * self.tokens * _STRIP_SUM_BYTES << problem.gated  # a strip's
        fitting = (gpu.shared_bytes - decoder.shared_table_bytes - token_bytes) // (
            ring_bytes + self.strips * sum_bytes
        )
        wanted = max(1, min(MMVQ_WARPS // self.strips // splits, divide_up(own_strips, self.strips)))
        teams = min(wanted, fitting)
        if teams < 1 or round_up(splits * teams, 4) * 32 * self.registers > REGISTERS:
            return None

        fixed = decoder.shared_table_bytes + token_bytes + teams * ring_bytes
        half = gpu.shared_bytes_for(resident=2)  # leaves room for a thread block of the next kernel
        room = (half if fixed + teams * self.strips * sum_bytes <= half else gpu.shared_bytes) - fixed
        shares = min(problem.strips, round_up(divide_up(problem.strips, room // sum_bytes), wave))
        shared = fixed + divide_up(problem.strips, shares) * sum_bytes
        idle = _idle_to_be_alone(gpu, shared) if not is_fused and self.resident == 1 else 0
        kernel = kernels.mmvq(
            spec, tokens=self.tokens, strips=self.strips, bulk=self.bulk, depth=self.depth, registers=self.registers
        )
        launch = Launch(kernel, tiles * shares, 32 * splits * teams, shared, idle)
        members = _members(problem, self.tokens, splits=splits, shares=shares, teams=teams, late=self.late)
        plan = Plan(problem, (launch,), int8=True, members=members)
        return plan if is_fused else surrounded(plan, has_partials=False)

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
        spec, strips, registers = problem.format, self.warps * self.strips, _registers(self.warps, self.resident)
        stage_bytes = self.tokens // 8 * kernels.PREPARED_PANEL.bytes
        ring_bytes = self.warps * kernels.ring(spec, strips=self.strips, depth=1).bytes
        output_bytes = kernels.output_tile(tokens=self.tokens, strips=strips).bytes
        shared = max(CUDA.lower(spec).shared_table_bytes + 2 * stage_bytes + ring_bytes, output_bytes)
        needed_registers = self.strips * (self.tokens // 2 + _INT8_STRIP_REGISTERS)
        if shared > gpu.shared_bytes_for(self.resident) or registers < needed_registers:
            return None
        kernel = kernels.mmq_int8(spec, tokens=self.tokens, warps=self.warps, strips=self.strips, registers=registers)
        splits = _mmq_splits(self.splits, problem)
        shares = divide_up(problem.all_strips, strips) * splits
        launch = Launch(kernel, problem.token_tiles(self.tokens) * shares, 32 * self.warps, shared)
        members = _members(problem, self.tokens, splits=splits, shares=shares)
        return surrounded(Plan(problem, (launch,), int8=True, members=members), has_partials=splits > 1)


@dataclass(frozen=True, kw_only=True)
class HopperMmq:
    tokens: int  # of a tile
    columns: int  # of a stage
    splits: int
    depth: int = 2  # of a warp's ring
    resident: int = 1  # thread blocks on one multiprocessor

    def plan(self, gpu: Gpu, problem: Problem) -> Plan | None:
        spec, budget = problem.format, gpu.shared_bytes_for(self.resident)
        registers = _registers(HOPPER_WARPS, self.resident)
        ring_bytes = HOPPER_WARPS * kernels.ring(spec, strips=1, depth=self.depth).bytes
        fixed = CUDA.lower(spec).shared_table_bytes + ring_bytes + _MAX_STAGES * kernels.STAGE_CONTROL.bytes
        stage_bytes, token_scale_bytes = 2 * self.tokens * self.columns, 4 * self.tokens
        stages = min(_MAX_STAGES, (budget - fixed) // stage_bytes)
        output_bytes = kernels.output_tile(tokens=self.tokens, strips=HOPPER_WARPS).bytes + token_scale_bytes
        shared = max(fixed + stages * stage_bytes, output_bytes)
        if not gpu.has_wgmma or stages < 2 or shared > budget or registers < self.tokens // 2 + _HOPPER_REGISTERS:
            return None
        kernel = kernels.mmq_hopper(
            spec,
            tokens=self.tokens,
            warps=HOPPER_WARPS,
            stage_columns=self.columns,
            depth=self.depth,
            registers=registers,
        )
        splits, idle = _mmq_splits(self.splits, problem), _idle_to_be_alone(gpu, shared) if self.resident == 1 else 0
        shares = divide_up(problem.all_strips, HOPPER_WARPS) * splits
        launch = Launch(kernel, problem.token_tiles(self.tokens) * shares, 32 * HOPPER_WARPS, shared, idle)
        members = _members(problem, self.tokens, splits=splits, shares=shares, stages=stages)
        return surrounded(Plan(problem, (launch,), int8=False, members=members), has_partials=splits > 1)


Variant = Mmvq | Int8Mmq | HopperMmq


def look_up_plan(problem: Problem) -> Plan:
    """A warp decodes one panel of 8 rows."""
    warps, table_bytes = divide_up(problem.tokens, 8) * problem.panels, CUDA.lower(problem.format).shared_table_bytes
    launch = Launch(kernels.dequantize(problem.format), grid=divide_up(warps, 8), shared_bytes=table_bytes)
    return Plan(problem, (launch,), int8=False, members={})


def _members(problem: Problem, tile_tokens: int, **others: int) -> dict[str, int]:
    return {"tile_tokens": tile_tokens, "token_tiles": problem.token_tiles(tile_tokens), **others}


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
