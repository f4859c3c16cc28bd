"""Launch plans: plain data, computed by pure functions from a GPU, a shape and a kernel variant."""

from dataclasses import dataclass
from typing import NamedTuple

from qgen.codegen.cuda import kernels
from qgen.codegen.cuda.decoder import Decoder
from qgen.codegen.cuda.kernels import Kernel
from qgen.codegen.cuda.tile import TILE_COLUMNS, TILE_ROWS
from qgen.runtime.gpus import REGISTERS, RESERVED_SHARED, Gpu

MMVQ_TOKENS = 16
PREPARED_BLOCK_BYTES = 2816  # sizeof(PreparedBlock)
_MAX_STAGES = 8


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return divide_up(a, multiple) * multiple


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int = 256
    shared_bytes: int = 0


class Shape(NamedTuple):
    rows: int
    columns: int
    tokens: int

    @property
    def strips(self) -> int:
        return divide_up(self.rows, TILE_ROWS)

    @property
    def blocks(self) -> int:
        return divide_up(self.columns, TILE_COLUMNS)


@dataclass(frozen=True, eq=False)
class Plan:
    """The launches of one product, the numbers that they share, and the layout of their scratch memory."""

    launches: tuple[Launch, ...]
    int8: bool  # whether activations are rounded to int8, or to f16
    splits: int
    tile_tokens: int = 0
    stages: int = 0
    prefetch: int = 0
    token_scales_at: int = 0
    partials_at: int = 0
    scratch_bytes: int = 0


def slices_for(blocks: int) -> int:
    """How MMVQ cuts K. This fixes the order of its sums, so it must depend on nothing else."""
    return blocks if blocks <= 10 else 8


@dataclass(frozen=True)
class Mmvq:
    """A way to run MMVQ. None of these choices changes a result's bits."""

    fused: bool  # quantize in the kernel; for up to 4 tokens
    strips: int  # that a warp multiplies at once
    depth: int  # of a warp's ring
    warps: int  # at most, unless K has more slices
    registers: int
    prefetch: int = 0
    slices: int = 0

    def plan(self, gpu: Gpu, decoder: Decoder, shape: Shape) -> Plan | None:
        """None if the variant does not fit the GPU."""
        tokens = shape.tokens if self.fused else round_up(shape.tokens, 8)
        slices = min(self.slices, shape.blocks) or slices_for(shape.blocks)
        batches = divide_up(shape.strips, self.strips)
        teams = max(1, min(self.warps // slices, divide_up(batches, gpu.multiprocessors)))
        warps = slices * teams
        rings = decoder.shared_table_bytes + warps * self.depth * self.strips * decoder.tile.size
        strip_bytes = slices * tokens * TILE_ROWS * 4
        half = (gpu.shared_bytes - RESERVED_SHARED) // 2  # what leaves room for the next kernel's block
        least = teams * self.strips * strip_bytes
        room = (half if rings + least <= half else gpu.shared_bytes) - rings
        if room < least or round_up(warps, 4) * 32 * self.registers > REGISTERS:
            return None
        waves = divide_up(shape.strips, gpu.multiprocessors * (room // strip_bytes))
        blocks = min(waves * gpu.multiprocessors, divide_up(batches, teams))
        kernel = kernels.mmvq(tokens, self.fused, self.strips, self.depth, self.registers)
        product = Launch(kernel, blocks, 32 * warps, rings + divide_up(shape.strips, blocks) * strip_bytes)
        if self.fused:
            return Plan((product,), True, slices, prefetch=self.prefetch)
        prepare = Launch(kernels.prepare_int8(decoder.group), tokens // 8 * shape.blocks)
        scratch = prepare.blocks * PREPARED_BLOCK_BYTES
        return Plan((prepare, product), True, slices, prefetch=self.prefetch, scratch_bytes=scratch)


@dataclass(frozen=True)
class HopperMmq:
    """A way to run MMQ on wgmma."""

    tokens: int  # of a block
    warps: int  # each takes a strip
    stage_columns: int
    depth: int
    splits: int
    resident: int = 1  # blocks on one multiprocessor

    def plan(self, gpu: Gpu, decoder: Decoder, shape: Shape) -> Plan | None:
        """None if the variant does not fit the GPU."""
        splits, token_tiles = min(self.splits, shape.blocks), divide_up(shape.tokens, self.tokens)
        budget = (gpu.shared_bytes + RESERVED_SHARED) // self.resident - RESERVED_SHARED
        fixed = decoder.shared_table_bytes + self.warps * self.depth * decoder.tile.size + 12 * _MAX_STAGES
        stage_bytes = 2 * self.tokens * self.stage_columns
        stages = min(_MAX_STAGES, (budget - fixed) // stage_bytes)
        shared = max(fixed + stages * stage_bytes, 4 * self.tokens * (TILE_ROWS * self.warps + 4))
        registers = min(255, REGISTERS // (32 * self.warps * self.resident) // 8 * 8)
        if stages < 2 or shared > budget or registers < self.tokens // 2 + 56:
            return None
        kernel = kernels.mmq_hopper(self.tokens, self.warps, self.stage_columns, self.depth, registers)
        blocks = divide_up(shape.strips, self.warps) * token_tiles * splits
        prepare_threads = min(512, round_up(shape.blocks * TILE_COLUMNS // 32, 32))
        launches = [
            Launch(kernels.PREPARE_F16, shape.tokens, prepare_threads, 128),
            Launch(kernel, blocks, 32 * self.warps, shared),
        ]
        outputs = shape.tokens * shape.strips * TILE_ROWS
        if splits > 1:
            launches.append(Launch(kernels.ADD_SPLITS, divide_up(outputs, 4 * 256)))
        token_scales_at = token_tiles * self.tokens * shape.blocks * TILE_COLUMNS * 2
        partials_at = token_scales_at + round_up(token_tiles * self.tokens * 4, 256)
        scratch = partials_at + (4 * splits * outputs if splits > 1 else 0)
        return Plan(tuple(launches), False, splits, self.tokens, stages, 0, token_scales_at, partials_at, scratch)


Variant = Mmvq | HopperMmq
