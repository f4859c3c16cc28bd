"""The ways to run a product. Each turns a GPU, a format and a shape into a plan, or into None if it does not fit."""

from dataclasses import dataclass, replace

from qgen.codegen.cuda import kernels
from qgen.codegen.cuda.decoder import Decoder
from qgen.codegen.cuda.tile import TILE_COLUMNS, TILE_ROWS
from qgen.runtime.gpus import REGISTERS, TYPICAL, Gpu
from qgen.runtime.plans import Launch, Plan, Shape, divide_up, round_up

MMVQ_TOKENS = 16
INT8_TOKENS = (16, 24, 32, 48, 64)
HOPPER_WARPS = 8  # each takes a strip
_PREPARED_BLOCK_BYTES = 2816  # sizeof(PreparedBlock)
_LEAST_SLICE_BYTES = 2 * 8 * TILE_ROWS * 4  # the results of a gated strip for 8 tokens
_MAX_STAGES = 8


def slices_for(decoder: Decoder, strips: int, blocks: int) -> int:
    """The cut of K that lets a thread block of 16 warps finish so many strips soonest, and that fits every GPU."""
    room = min(gpu.shared_bytes for gpu in TYPICAL.values()) - decoder.shared_table_bytes
    most = min(blocks, 16, max(1, room // (decoder.tile.size + _LEAST_SLICE_BYTES)))

    def steps(slices: int) -> float:
        return divide_up(strips, 16 // slices) * (divide_up(blocks, slices) + 0.3)  # a slice's result costs a little

    return min(range(1, most + 1), key=steps)


@dataclass(frozen=True)
class Mmvq:
    """For a single matrix, none of these choices changes a result's bits."""

    tokens: int  # of a tile: exactly 1 or 2, which the kernel quantizes itself, or up to 4, 8 or 16
    strips: int  # that a warp multiplies at once; a thread block has 16 / strips warps, at most
    registers: int
    depth: int  # of a warp's ring
    bulk: bool = False  # whether the copy engine fills it
    late: bool = False  # whether the next kernel must wait until this one has nearly finished
    blocks: int = 1  # for each multiprocessor

    def plan(self, gpu: Gpu, decoder: Decoder, shape: Shape) -> Plan | None:
        tiles, fused = shape.token_tiles(self.tokens), self.tokens <= kernels.FUSED_TOKENS
        if self.bulk and not gpu.has_wgmma:
            return None
        if fused and self.tokens != (1 if shape.experts else shape.tokens):
            return None
        if self.tokens == 4 and (shape.experts or tiles > 1):
            return None
        busy_tiles = tiles if fused or not shape.experts else min(tiles, shape.experts)
        wave = max(1, gpu.multiprocessors * self.blocks // busy_tiles)  # thread blocks for each tile
        own_strips = divide_up(shape.strips, wave) << shape.gated
        # The slices fix the order of the sums, so for a single matrix they depend on nothing but its size and format.
        slices = slices_for(decoder, own_strips if shape.experts else divide_up(shape.strips, 132), shape.blocks)

        slots = 64 // decoder.group * (2 if decoder.offset else 1)
        fixed = decoder.shared_table_bytes + fused * shape.blocks * self.tokens * (TILE_COLUMNS + 16 * slots)
        team_bytes = slices * self.depth * (self.strips * decoder.tile.size + 16 * self.bulk)
        strip_bytes = slices * self.tokens * TILE_ROWS * 4 << shape.gated
        wanted = max(1, min(16 // self.strips // slices, divide_up(own_strips, self.strips)))
        teams = min(wanted, (gpu.shared_bytes - fixed) // (team_bytes + self.strips * strip_bytes))
        warps, fixed = slices * teams, fixed + teams * team_bytes
        if teams < 1 or round_up(warps, 4) * 32 * self.registers > REGISTERS:
            return None

        half = gpu.shared_bytes_for(resident=2)  # leaves room for the next kernel's block
        room = (half if fixed + teams * self.strips * strip_bytes <= half else gpu.shared_bytes) - fixed
        shares = min(shape.strips, round_up(divide_up(shape.strips, room // strip_bytes), wave))
        kernel = kernels.mmvq(self.tokens, self.strips, self.bulk, self.depth, self.registers)
        shared = fixed + divide_up(shape.strips, shares) * strip_bytes
        idle = _idle_to_be_alone(gpu, shared) if not fused and self.blocks == 1 else 0
        product = Launch(kernel, tiles * shares, 32 * warps, shared, idle)
        plan = Plan(shape, (product,), True, self.tokens, slices, shares, teams, early=not self.late)
        return plan if fused else _prepared(decoder, plan)


@dataclass(frozen=True)
class Int8Mmq:
    tokens: int  # of a tile
    warps: int
    strips: int  # of a warp
    splits: int
    resident: int = 1  # thread blocks on one multiprocessor

    def plan(self, gpu: Gpu, decoder: Decoder, shape: Shape) -> Plan | None:
        strips, registers = self.warps * self.strips, _registers(self.warps, self.resident)
        stages = 2 * self.tokens // 8 * _PREPARED_BLOCK_BYTES
        shared = max(decoder.shared_table_bytes + stages + strips * decoder.tile.size, _staged(self.tokens, strips))
        if shared > gpu.shared_bytes_for(self.resident) or registers < self.strips * (self.tokens // 2 + 48):
            return None
        splits, kernel = _splits(self.splits, shape), kernels.mmq_int8(self.tokens, self.warps, self.strips, registers)
        shares = divide_up(shape.all_strips, strips) * splits
        product = Launch(kernel, shape.token_tiles(self.tokens) * shares, 32 * self.warps, shared)
        return _prepared(decoder, Plan(shape, (product,), True, self.tokens, splits, shares), partials=splits > 1)


@dataclass(frozen=True)
class HopperMmq:
    tokens: int  # of a tile
    columns: int  # of a stage
    splits: int
    depth: int = 2  # of a warp's ring
    resident: int = 1  # thread blocks on one multiprocessor

    def plan(self, gpu: Gpu, decoder: Decoder, shape: Shape) -> Plan | None:
        budget, registers = gpu.shared_bytes_for(self.resident), _registers(HOPPER_WARPS, self.resident)
        fixed = decoder.shared_table_bytes + HOPPER_WARPS * self.depth * decoder.tile.size + 12 * _MAX_STAGES
        stage_bytes = 2 * self.tokens * self.columns
        stages = min(_MAX_STAGES, (budget - fixed) // stage_bytes)
        shared = max(fixed + stages * stage_bytes, _staged(self.tokens, HOPPER_WARPS) + 4 * self.tokens)
        if not gpu.has_wgmma or stages < 2 or shared > budget or registers < self.tokens // 2 + 56:
            return None
        splits, idle = _splits(self.splits, shape), _idle_to_be_alone(gpu, shared) if self.resident == 1 else 0
        kernel = kernels.mmq_hopper(self.tokens, HOPPER_WARPS, self.columns, self.depth, registers)
        shares = divide_up(shape.all_strips, HOPPER_WARPS) * splits
        product = Launch(kernel, shape.token_tiles(self.tokens) * shares, 32 * HOPPER_WARPS, shared, idle)
        plan = Plan(shape, (product,), False, self.tokens, splits, shares, stages=stages)
        return _prepared(decoder, plan, partials=splits > 1)


Variant = Mmvq | Int8Mmq | HopperMmq


def look_up_plan(decoder: Decoder, shape: Shape) -> Plan:
    """Decodes `shape.tokens` rows."""
    warps = divide_up(shape.tokens, 8) * shape.blocks
    return Plan(shape, (Launch(kernels.DEQUANTIZE, divide_up(warps, 8), 256, decoder.shared_table_bytes),), False)


def _registers(warps: int, resident: int) -> int:
    return min(255, REGISTERS // (32 * warps * resident) // 8 * 8)


def _idle_to_be_alone(gpu: Gpu, shared_bytes: int) -> int:
    """The shared memory to add so that only one thread block of a kernel fits a multiprocessor.

    With dependent launch, the multiprocessors that the previous kernel leaves first would otherwise take two each,
    and others none.
    """
    return max(0, gpu.shared_bytes_for(resident=2) + 256 - shared_bytes) if gpu.has_dependent_launch else 0


def _splits(wanted: int, shape: Shape) -> int:
    return 1 if shape.experts else min(wanted, shape.blocks)


def _staged(tokens: int, strips: int) -> int:
    """The bytes of an OutputTile."""
    return 4 * tokens * (TILE_ROWS * strips + 4)


def _prepared(decoder: Decoder, plan: Plan, *, partials: bool = False) -> Plan:
    """Surrounds a product with the kernels that sort and prepare its tokens and add its partial sums."""
    shape, tiles = plan.shape, plan.shape.token_tiles(plan.tile_tokens)
    places = tiles * plan.tile_tokens
    if plan.int8:
        prepare = Launch(kernels.prepare_int8(decoder.group), divide_up(shape.tokens, 8) * shape.blocks)
        token_scales_at = partials_at = round_up(divide_up(places, 8) * shape.blocks * _PREPARED_BLOCK_BYTES, 256)
    else:
        prepare = Launch(kernels.PREPARE_F16, shape.tokens, min(512, round_up(8 * shape.blocks, 32)), 128)
        token_scales_at = places * shape.blocks * TILE_COLUMNS * 2
        partials_at = token_scales_at + round_up(4 * places, 256)
    launches, end, routes_at = [prepare, *plan.launches], partials_at, 0
    if partials:
        launches.append(Launch(kernels.ADD_SPLITS, divide_up(shape.tokens * shape.strips * TILE_ROWS // 4, 256)))
        end += 4 * plan.splits * shape.tokens * shape.all_strips * TILE_ROWS
    if shape.experts:
        warps = min(32, divide_up(max(shape.tokens, shape.experts), 32))
        launches.insert(0, Launch(kernels.ROUTE, 1 + divide_up(shape.tokens, warps), 32 * warps, 8 * shape.experts + 4))
        routes_at, end = end, end + 4 * (2 * tiles + places + shape.tokens)
    return replace(
        plan,
        launches=tuple(launches),
        token_scales_at=token_scales_at,
        partials_at=partials_at,
        routes_at=routes_at,
        scratch_bytes=end,
    )
