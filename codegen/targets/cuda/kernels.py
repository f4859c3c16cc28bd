"""The kernels that can be instantiated. Each names a function template in templates/cuda, and its arguments."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from qgen.codegen import arguments
from qgen.codegen.language.spec import Spec
from qgen.codegen.lowering.tile import TILE_COLUMNS, TILE_ROWS
from qgen.codegen.structs import Struct
from qgen.codegen.targets.cuda.target import CUDA

FUSED_TOKENS = 2  # MMVQ can round so many tokens to int8 itself
FOLDED_TOKENS = 4
WGMMA_TOKENS = (16, 32, 48, 64, 96, 128, 192, 256)
_FLOAT_BYTES = 4


class Size(NamedTuple):
    """A figure that the planner needs. The instantiation asserts that the C++ expression agrees."""

    expression: str
    bytes: int


@dataclass(frozen=True)
class Kernel:
    name: str
    header: str
    function: str  # with its template arguments; `Decoder` is the format's
    format: Spec | None = None
    argument: Struct = arguments.PRODUCT
    threads: int = 256  # at most
    registers: int = 0  # a cap for each thread; 0 leaves it to the compiler
    sizes: tuple[Size, ...] = ()
    parts: tuple["Kernel", ...] = ()  # the kernels of a launch's segments, if it has several

    @property
    def symbol(self) -> str:
        return f"qgen_{self.format.name}_{self.name}" if self.format else f"qgen_{self.name}"


# ---- Sizes

PREPARED_PANEL = Size("sizeof(PreparedPanel)", 2816)  # one panel of 8 tokens, rounded to int8
STAGE_CONTROL = Size("TokenStages<0, 0>::CONTROL_BYTES", 12)


def ring(spec: Spec, *, strips: int, depth: int, bulk: bool = False) -> Size:
    """The shared memory in which one warp's next tiles wait."""
    barrier_bytes = 16 if bulk else 0
    step_bytes = strips * CUDA.lower(spec).tile.size + barrier_bytes
    return Size(f"{_ring_type(strips, depth, bulk)}::BYTES", depth * step_bytes)


def rounded_panel(spec: Spec, *, tokens: int, strips: int) -> Size:
    """The shared memory for one panel of the tokens that MMVQ rounds itself: their levels, scales and any sums."""
    decoder = CUDA.lower(spec)
    floats = TILE_COLUMNS // decoder.group * (2 if decoder.offset else 1)
    each = TILE_COLUMNS + _FLOAT_BYTES * floats + 16  # the last holds a sum of squares
    return Size(f"{_columns_type(tokens, strips)}::SHARED_BYTES_A_BLOCK", tokens * each * (tokens <= FUSED_TOKENS))


def output_tile(*, tokens: int, strips: int) -> Size:
    """The shared memory through which an MMQ thread block's results pass."""
    padding = 4  # floats of each token, against bank conflicts
    return Size(f"OutputTile<{tokens}, {strips}>::BYTES", tokens * (TILE_ROWS * strips + padding) * _FLOAT_BYTES)


def _ring_type(strips: int, depth: int, bulk: bool) -> str:
    return f"{'Bulk' if bulk else 'Lane'}Ring<Decoder, {strips}, {depth}>"


def _columns_type(tokens: int, strips: int) -> str:
    if tokens == FOLDED_TOKENS:
        return f"FoldedColumns<Decoder, {strips}>"
    return f"{'GroupColumns' if tokens <= FUSED_TOKENS else 'TokenColumns'}<Decoder, {tokens}, {strips}>"


# ---- Kernels for every format

TO_TILES = Kernel("to_tiles", "repack.cuh", "repack<true>", argument=arguments.REPACK)
TO_ROWS = Kernel("to_rows", "repack.cuh", "repack<false>", argument=arguments.REPACK)
GATHER = Kernel("gather", "gather.cuh", "gather", argument=arguments.GATHER)
READ_ONLY = Kernel("read_only", "read_only.cuh", "read_only", argument=arguments.SPAN, threads=1024)
PREPARE_F16 = Kernel("prepare_f16", "prepare_f16.cuh", "prepare_f16<false>", threads=512)
PREPARE_NORMED_F16 = Kernel("prepare_normed_f16", "prepare_f16.cuh", "prepare_f16<true>", threads=512)
MIX = Kernel("mix", "mix.cuh", "mix")
ADD_SPLITS = Kernel("add_splits", "add_splits.cuh", "add_splits")
ROUTE = Kernel("route", "route.cuh", "route", threads=1024)


def prepare_int8(group: int) -> Kernel:
    name, function = f"prepare_int8_g{group}", f"prepare_int8<{group}>"
    return Kernel(name, "prepare_int8.cuh", function, registers=32, sizes=(PREPARED_PANEL,))


def prepare_normed_int8(group: int) -> Kernel:
    name, function = f"prepare_normed_int8_g{group}", f"prepare_normed_int8<{group}>"
    return Kernel(name, "prepare_int8.cuh", function, threads=512, registers=64, sizes=(PREPARED_PANEL,))


# ---- Kernels of one format


def row_gains(spec: Spec) -> Kernel:
    return Kernel("row_gains", "row_gains.cuh", "row_gains<Decoder>", spec)


def dequantize(spec: Spec) -> Kernel:
    return Kernel("dequantize", "dequantize.cuh", "dequantize<Decoder>", spec)


def mmvq(
    spec: Spec, *, tokens: int, strips: int, bulk: bool, depth: int, registers: int, mixes: bool = False
) -> Kernel:
    """It rounds exactly 1 or 2 tokens itself, or takes up to 4, 8 or 16 that are prepared."""
    name = "mixed_mmvq" if mixes else "mmvq"
    return Kernel(
        f"{name}_tokens{tokens}_strips{strips}_{'bulk' if bulk else 'lane'}{depth}_regs{registers}",
        f"{name}.cuh",
        f"{name}<Decoder, {_columns_type(tokens, strips)}, {_ring_type(strips, depth, bulk)}>",
        spec,
        threads=1024,
        registers=registers,
        sizes=(ring(spec, strips=strips, depth=depth, bulk=bulk), rounded_panel(spec, tokens=tokens, strips=strips)),
    )


def mmq_hopper(spec: Spec, *, tokens: int, warps: int, stage_columns: int, depth: int, registers: int) -> Kernel:
    return Kernel(
        f"mmq_hopper_tokens{tokens}_warps{warps}_columns{stage_columns}_depth{depth}_regs{registers}",
        "mmq_hopper.cuh",
        f"mmq_hopper<Decoder, {tokens}, {warps}, {stage_columns}, {depth}>",
        spec,
        threads=32 * warps,
        registers=registers,
        sizes=(ring(spec, strips=1, depth=depth), output_tile(tokens=tokens, strips=warps), STAGE_CONTROL),
    )


def mmq_int8(spec: Spec, *, tokens: int, warps: int, strips: int, registers: int) -> Kernel:
    return Kernel(
        f"mmq_int8_tokens{tokens}_warps{warps}_strips{strips}_regs{registers}",
        "mmq_int8.cuh",
        f"mmq_int8<Decoder, {tokens}, {warps}, {strips}>",
        spec,
        threads=32 * warps,
        registers=registers,
        sizes=(ring(spec, strips=strips, depth=1), output_tile(tokens=tokens, strips=warps * strips), PREPARED_PANEL),
    )


def segmented(parts: Sequence[Kernel]) -> Kernel:
    """One kernel that runs the same function for several formats, each on its own thread blocks."""
    if len(parts) == 1:
        return parts[0]
    first, formats = parts[0], "_".join(part.format.name for part in parts if part.format)
    return replace(first, name=f"{formats}_{first.name}", format=None, sizes=(), parts=tuple(parts))
