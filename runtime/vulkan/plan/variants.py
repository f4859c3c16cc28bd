"""The ways to compute a product. A variant's `plan` is None where it does not suit the problem or the GPU."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from qgen.codegen.format import Format
from qgen.codegen.lowering.tile import TILE_ROWS
from qgen.codegen.targets.vulkan.shaders import MOST_THREADS, TokenForm, as_nibbles, shader
from qgen.codegen.targets.vulkan.target import VULKAN
from qgen.runtime.problem import Plan, Problem, divide_up
from qgen.runtime.vulkan.gpus import Gpu
from qgen.runtime.vulkan.plan.dispatches import Dispatch, Part, f16_plan, mmvq_plan

MMVQ_TOKENS = 8
MMVQ_TILES, MMQ_TILES = (1, 2, 3, 4, 6, 8), (16, 32, 64, 128)
_MMVQ_TEAMS = MOST_THREADS // 32
_FIXED_TURNS = 3  # what a workgroup's start and end cost, in turns of its main loop
_BANK_BYTES = 128  # of all banks together: more copies of an entry than fill them gain nothing
_SUMS_BYTES = 64  # of a record


class Variant(ABC):
    @abstractmethod
    def plan(self, gpu: Gpu, problem: Problem) -> Plan | None: ...


class Teams(NamedTuple):
    """How a workgroup of mmvq.slang shares out its work."""

    strips: int
    splits: int


@lru_cache(maxsize=4096)
def mmvq_teams(gpu: Gpu, strips: int, panels: int, gated: bool, token_tiles: int) -> Teams:
    def turns(teams: Teams) -> tuple[int, int]:
        workgroups = token_tiles * divide_up(strips, teams.strips)
        return divide_up(workgroups, gpu.cores) * (divide_up(panels, teams.splits) + _FIXED_TURNS), teams.splits

    counts = range(1 + gated, _MMVQ_TEAMS + 1, 1 + gated)
    return min((Teams(count, splits) for count in counts for splits in range(1, _MMVQ_TEAMS // count + 1)), key=turns)


def teams_of(gpu: Gpu, problem: Problem) -> Teams:
    """Where a token must get the same bits in other batches, their number has no say in it."""
    varies = problem.experts and not problem.invariant
    tiles = min(problem.tokens, max(problem.experts, MMVQ_TOKENS)) if varies else problem.top_k
    return mmvq_teams(gpu, problem.all_strips, problem.panels, problem.gated, tiles)


@dataclass(frozen=True)
class Mmvq(Variant):
    tokens: int
    staged: int = 0  # panels of the tokens in shared memory at a time
    rounds: bool = False  # whether it rounds the tokens itself

    def plan(self, gpu: Gpu, problem: Problem) -> Plan | None:
        if self.rounds and (not self.staged or "norm" in problem.operands or (problem.experts and self.tokens > 1)):
            return None
        parts = [self.part(gpu, own, teams_of(gpu, own), lanes=1, threads=MOST_THREADS) for own in _alone(problem)]
        return mmvq_plan(problem, _whole(parts), self.tokens, prepares=not self.rounds) if all(parts) else None

    def part(self, gpu: Gpu, problem: Problem, teams: Teams, lanes: int, threads: int) -> Part | None:
        token_bytes = self.staged * self.tokens * staged_record_bytes(problem.format)
        result_bytes = 4 * TILE_ROWS * threads * lanes // 32  # of one token
        if 0 < self.staged < teams.splits or token_bytes > gpu.shared_bytes:
            return None
        copies, table_bytes = table_copies(problem.format, gpu.shared_bytes - max(token_bytes, result_bytes))
        tokens_a_round = min(self.tokens, (gpu.shared_bytes - table_bytes) // result_bytes)
        own_bytes = max(token_bytes, tokens_a_round * result_bytes)
        code = shader(
            "mmvq",
            threads,
            problem.format,
            tokens=self.tokens,
            lanes=lanes,
            rounds=self.rounds,
            staged_panels=self.staged,
            staged_copies=copies,
            tokens_a_round=tokens_a_round,
            shared_pieces=own_bytes // 16,
            shared_bytes=own_bytes + table_bytes,
        )
        grid = divide_up(problem.all_strips, teams.strips), problem.token_tiles(self.tokens)
        return Part(Dispatch(code, *grid), {"splits": teams.splits, "teams": teams.strips})


@dataclass(frozen=True)
class DotMmq(Variant):
    """MMVQ's shader, with a larger tile of tokens that more strips share."""

    splits: int = 1
    lanes: int = 2
    tokens: int = 16
    threads: int = 256

    @property
    def teams(self) -> Teams:
        return Teams(self.threads * self.lanes // 32 // self.splits, self.splits)

    def plan(self, gpu: Gpu, problem: Problem) -> Plan | None:
        staging = Mmvq(self.tokens, staged=self.splits)
        parts = [staging.part(gpu, own, self.teams, self.lanes, self.threads) for own in _alone(problem)]
        return mmvq_plan(problem, _whole(parts), self.tokens, prepares=True) if all(parts) else None


@dataclass(frozen=True)
class MatrixMmq(Variant):
    tokens: int
    rows: int
    threads: int
    step: int  # the 32-groups between two barriers
    splits: int = 1

    def plan(self, gpu: Gpu, problem: Problem) -> Plan | None:
        parts = [self._part(gpu, own) for own in _alone(problem)]
        word_places = gpu.fragments.word_places if gpu.fragments else tuple(range(16))
        return f16_plan(problem, _whole(parts), self.tokens, word_places) if all(parts) else None

    def _part(self, gpu: Gpu, problem: Problem) -> Part | None:
        own_rows, own_tokens = self._own_tile(gpu)
        step_bytes = 2 * 16 * (4 * self.step + 1) * (self.tokens + (0 if gpu.fragments else self.rows))
        if not gpu.matrix or step_bytes > gpu.shared_bytes or self.threads > 2 * self.rows:
            return None
        if own_rows < gpu.matrix.m or own_tokens < gpu.matrix.n:
            return None
        copies, table_bytes = table_copies(problem.format, gpu.shared_bytes - step_bytes)
        code = shader(
            "mmq",
            self.threads,
            problem.format,
            **gpu.matrix.constants,
            tokens=self.tokens,
            rows=self.rows,
            own_tokens=own_tokens,
            own_rows=own_rows,
            step=self.step,
            elements=as_nibbles(gpu.fragments.elements) if gpu.fragments else 0,
            staged_copies=copies,
            shared_bytes=step_bytes + table_bytes,
        )
        splits = min(self.splits, problem.panels)
        grid = problem.token_tiles(self.tokens), divide_up(TILE_ROWS * problem.all_strips, self.rows), splits
        return Part(Dispatch(code, *grid), {"splits": splits})

    def _own_tile(self, gpu: Gpu) -> tuple[int, int]:
        """A subgroup's rows and tokens. One that decodes into its own matrices shares its rows with no other."""
        rows, tokens = self.rows, self.tokens
        for _ in range((self.threads // gpu.subgroup).bit_length() - 1):
            rows, tokens = (rows // 2, tokens) if gpu.fragments or rows >= tokens else (rows, tokens // 2)
        return rows, tokens


def staged_record_bytes(fmt: Format) -> int:
    """In shared memory, a record has its sums only if the format needs them."""
    decoder = VULKAN.lower(fmt)
    return TokenForm.of(fmt).record_bytes - (_SUMS_BYTES if decoder.strategy.is_signed and not decoder.offset else 0)


def table_copies(fmt: Format, room: int) -> tuple[int, int]:
    """How often its table stands in so much shared memory, and the bytes that this takes."""
    table = VULKAN.lower(fmt).strategy.table
    if not table or not table.is_shared or (size := table.words.nbytes) > room:
        return 0, 0
    useful = 1 if size <= _BANK_BYTES else _BANK_BYTES // table.entry_bytes
    copies = min(useful, 1 << (room // size).bit_length() - 1)
    return copies, copies * size


def _alone(problem: Problem) -> list[Problem]:
    """Each segment as a product of its own."""
    return [problem._replace(format=segment.format, rows=segment.rows, beside=()) for segment in problem.segments]


def _whole(parts: list[Part | None]) -> list[Part]:
    return [part for part in parts if part]
