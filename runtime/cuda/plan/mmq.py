"""The ways to run MMQ. Each turns a GPU and a problem into a plan, or into None if it does not fit."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

from qgen.codegen.format import Format
from qgen.codegen.targets.cuda import kernels
from qgen.codegen.targets.cuda.target import CUDA
from qgen.runtime.cuda.gpus import Gpu
from qgen.runtime.cuda.plan.facts import with_facts
from qgen.runtime.cuda.plan.launches import Launch
from qgen.runtime.cuda.plan.resources import (
    formats_of,
    has_floats,
    idle_to_be_alone,
    largest,
    members_of,
    registers_for,
    table_bytes,
)
from qgen.runtime.cuda.plan.surroundings import surrounded
from qgen.runtime.problem import Plan, Problem, divide_up, round_up

PORTABLE_TOKENS = (16, 24, 32, 48, 64, 96, 128)
_STRIP_REGISTERS = 48  # what a thread of the portable MMQ needs for each strip, beside its sums
_HOPPER_REGISTERS, _SPARE_REGISTERS = 56, 16  # what it needs on Hopper beside sums and tile, and what more it may get
_MOST_STAGES = 8
_ENOUGH_COLUMNS, _MOST_COLUMNS = 384, 1024  # of all stages of tokens together
_PREPARING_BYTES = 60_000  # of shared memory, which lets the kernels that prepare tokens run beside a product's


@dataclass(frozen=True, kw_only=True)
class Mmq:
    int8: ClassVar[bool]  # whether the tokens are rounded to that, or to f16
    tokens: int  # of a tile
    warps: int  # that multiply in one split
    splits: int
    resident: int = 1  # thread blocks on one multiprocessor
    cluster: bool = False  # whether the thread blocks of a tile add up their sums, or else a further kernel does

    def _completed(
        self, gpu: Gpu, problem: Problem, launch: Launch, strips: int, teams: int = 1, **others: int
    ) -> Plan | None:
        """Gives the launch a thread block for each part of each tile, unless its grid is set to fewer."""
        splits = 1 if problem.experts else min(self.splits, problem.panels)
        parts = splits // teams
        cluster = parts if self.cluster else 1
        if splits % teams or cluster > gpu.largest_cluster or self.tokens > 32 * self.warps:
            return None
        blocks = [divide_up(segment.strips << problem.gated, strips) * parts for segment in problem.segments]
        all_blocks = problem.token_tiles(self.tokens) * sum(blocks)
        launch = launch._replace(grid=min(launch.grid or all_blocks, all_blocks), cluster=cluster)
        if self.resident == 1 and (gpu.has_wgmma or launch.grid <= gpu.multiprocessors):
            launch = launch._replace(idle_bytes=idle_to_be_alone(gpu, launch.shared_bytes))
        numbers = {"splits": splits, "parts": parts, "in_cluster": cluster > 1, "stride": teams * launch.grid, **others}
        members = members_of(problem, self.tokens, blocks, **numbers)
        members = tuple(own | {"shares": teams * own["shares"]} for own in members)
        return with_facts(surrounded(gpu, Plan(problem, (launch,), self.int8, members), has_partials=parts > cluster))


@dataclass(frozen=True, kw_only=True)
class PortableMmq(Mmq):
    strips: int  # of a warp

    def plan(self, gpu: Gpu, problem: Problem) -> Plan | None:
        if self.int8 and has_floats(problem):
            return None
        strips, registers = self.warps * self.strips, registers_for(self.warps * self.resident)
        output_bytes = kernels.output_tile(tokens=self.tokens, strips=strips).bytes
        shared = max(output_bytes, *map(self._pipeline_bytes, formats_of(problem)))
        needed_registers = self.strips * (self.tokens // 2 + _STRIP_REGISTERS)
        if shared > gpu.shared_bytes_for(self.resident) or registers < needed_registers:
            return None
        settings = {"tokens": self.tokens, "warps": self.warps, "strips": self.strips, "registers": registers}
        kernel = kernels.segmented(
            [kernels.mmq_portable(spec, int8=self.int8, **settings) for spec in formats_of(problem)]
        )
        return self._completed(gpu, problem, Launch(kernel, 0, kernel.threads, shared), strips, is_half_deep=self.int8)

    def _pipeline_bytes(self, spec: Format) -> int:
        stage = kernels.token_stage(spec, int8=self.int8, tokens=self.tokens)
        ring = kernels.ring(spec, strips=self.strips, depth=1)
        return 2 * stage.bytes + CUDA.lower(spec).shared_table_bytes + self.warps * ring.bytes


class Int8Mmq(PortableMmq):
    int8 = True


class F16Mmq(PortableMmq):
    int8 = False


class _Registers(NamedTuple):
    registers: int  # that each thread starts with
    raised: int  # what the multiplying warps then raise theirs to, or 0


@dataclass(frozen=True, kw_only=True)
class HopperMmq(Mmq):
    int8 = False
    columns: int  # of a stage of tokens
    depth: int = 2  # the stages of weights
    warps: int = 8
    teams: int = 1  # of a thread block, each with its own split and its own warps
    persistent: bool = False  # whether a thread block takes one tile after another

    def plan(self, gpu: Gpu, problem: Problem) -> Plan | None:
        if not gpu.has_wgmma or (self.persistent and (self.cluster or problem.beside)):
            return None
        registers, stages = self._registers(problem), self.stages(gpu, problem)
        pipeline_bytes = self._fixed_bytes(problem) + stages * self._stage_bytes
        staged_at = pipeline_bytes * self.persistent
        shared = max(pipeline_bytes, staged_at + self._output_bytes)
        if stages < 2 or shared > gpu.shared_bytes_for(self.resident) or not registers:
            return None
        settings = {"tokens": self.tokens, "warps": self.warps, "teams": self.teams, "stage_columns": self.columns}
        settings |= registers._asdict()
        kernel = kernels.segmented([kernels.mmq_hopper(spec, **settings) for spec in formats_of(problem)])
        launch = Launch(kernel, gpu.multiprocessors * self.resident * self.persistent, kernel.threads, shared)
        numbers = {"stages": stages, "weight_stages": self.depth, "staged_at": staged_at}
        return self._completed(gpu, problem, launch, self.warps, self.teams, **numbers)

    def stages(self, gpu: Gpu, problem: Problem) -> int:
        """Those of tokens. Once there are enough, a short product leaves room for the kernels before and after it."""
        room = gpu.shared_bytes_for(self.resident) - self._fixed_bytes(problem) - self.persistent * self._output_bytes
        modest = (room - _PREPARING_BYTES * (not self.persistent)) // self._stage_bytes
        wanted = max(divide_up(_ENOUGH_COLUMNS, self.columns), min(modest, _MOST_COLUMNS // self.columns))
        return min(wanted, room // self._stage_bytes, _MOST_STAGES)

    @property
    def _stage_bytes(self) -> int:
        return self.teams * 2 * self.tokens * self.columns

    @property
    def _output_bytes(self) -> int:
        return kernels.output_tile(tokens=self.tokens, strips=self.warps).bytes

    def _fixed_bytes(self, problem: Problem) -> int:
        weight_bytes = self.depth * largest(problem, partial(kernels.weight_stage, warps=self.warps))
        barrier_bytes = (_MOST_STAGES + self.depth + 2) * kernels.STAGE_BARRIERS.bytes
        return table_bytes(problem) + self.teams * (weight_bytes + barrier_bytes)

    def _registers(self, problem: Problem) -> _Registers | None:
        decoders, multiplying = map(CUDA.lower, formats_of(problem)), self.teams * self.warps
        tile = max(decoder.tile.size // (4 * 32) + 4 * bool(decoder.offset) for decoder in decoders)
        needed = self.tokens // 2 + tile + _HOPPER_REGISTERS + 8 * (self.tokens >= 96)
        if (most := registers_for((multiplying + 2 * self.teams) * self.resident)) >= needed:
            return _Registers(min(most, round_up(needed + _SPARE_REGISTERS, 8)), raised=0)
        registers = registers_for((multiplying + 4) * self.resident)
        raised = ((multiplying + 4) * registers - 4 * kernels.FETCHING_REGISTERS.bytes) // multiplying // 8 * 8
        return _Registers(registers, min(raised, 248)) if raised >= needed else None
