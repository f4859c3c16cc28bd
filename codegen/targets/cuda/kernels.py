"""The kernels that can be instantiated. Each names a function template in templates/cuda, and its arguments."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from qgen.codegen import arguments
from qgen.codegen.language.spec import Spec
from qgen.codegen.lowering.tile import TILE_COLUMNS, TILE_ROWS
from qgen.codegen.structs import Fact, Struct
from qgen.codegen.targets.cuda.target import CUDA

FUSED_TOKENS = 2  # MMVQ can round so many tokens to int8 itself
FOLDED_TOKENS = 4
WGMMA_TOKENS = (8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 256)
_FLOAT_BYTES = 4
_LINE_BYTES = 128  # threads.cuh


class Size(NamedTuple):
    """A figure that the planner needs. The instantiation asserts that the C++ expression agrees."""

    expression: str
    bytes: int


class Rounding(NamedTuple):
    """How tokens are rounded a panel at a time (rounding.cuh)."""

    group: int  # of the int8 values whose sum is kept
    floats: bool = False  # whether they become f16 instead
    rotation: int = 1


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
    facts: tuple[Fact, ...] = ()  # about its argument; it must not be launched with any other

    @property
    def symbol(self) -> str:
        return f"qgen_{self.format.name}_{self.name}" if self.format else f"qgen_{self.name}"


# ---- Sizes

PREPARED_PANEL = Size("sizeof(PreparedPanel)", 2816)  # one panel of 8 tokens, rounded to int8
PREPARED_HALVES = Size("sizeof(PreparedHalves)", 4224)  # and to f16
STAGE_BARRIERS = Size("sizeof(StageBarriers)", 16)
FETCHING_REGISTERS = Size("FETCHING_REGISTERS", 40)  # of the warps of Hopper's MMQ that do not multiply


def ring(spec: Spec, *, strips: int, depth: int, bulk: bool = False) -> Size:
    """The shared memory in which one warp's next tiles wait."""
    pitch, barrier_bytes = -(-CUDA.lower(spec).tile.size // _LINE_BYTES) * _LINE_BYTES, _LINE_BYTES if bulk else 0
    return Size(f"{_ring_type(strips, depth, bulk)}::BYTES", depth * strips * pitch + barrier_bytes)


def token_stages(spec: Spec, *, tokens: int, strips: int, staged: bool) -> Size:
    """The shared memory through which prepared tokens reach one warp of MMVQ."""
    panel = PREPARED_HALVES if spec.codebook.is_float else PREPARED_PANEL
    size = 2 * -(-tokens // 8) * panel.bytes if staged else 0
    return Size(f"{_columns_type(spec, tokens, strips, staged)}::SHARED_BYTES_A_WARP", size)


def rounded_panel(spec: Spec, *, tokens: int, strips: int) -> Size:
    """The shared memory for one panel of the tokens that MMVQ rounds itself: their levels, scales and any sums."""
    decoder = CUDA.lower(spec)
    floats = TILE_COLUMNS // decoder.group * (2 if decoder.offset else 1)
    values = 2 * TILE_COLUMNS if spec.codebook.is_float else TILE_COLUMNS + _FLOAT_BYTES * floats
    each = values + 16 if tokens <= FUSED_TOKENS else 0  # with a sum of squares
    return Size(f"{_columns_type(spec, tokens, strips)}::SHARED_BYTES_A_BLOCK", tokens * each)


def prepared_panel(rounding: Rounding) -> Size:
    return PREPARED_HALVES if rounding.floats else PREPARED_PANEL


def window_panel(*, narrow: bool) -> Size:
    """The shared memory in which one panel of a token waits to become f16."""
    return Size(f"Window<false, {str(narrow).lower()}>::PANEL_BYTES", TILE_COLUMNS * (2 if narrow else _FLOAT_BYTES))


def output_tile(*, tokens: int, strips: int) -> Size:
    """The shared memory through which an MMQ thread block's results pass."""
    extra = 3  # words for each token: its number, and its scale in two teams
    return Size(f"OutputTile<{tokens}, {strips}, 1024>::BYTES", tokens * (TILE_ROWS * strips + extra) * _FLOAT_BYTES)


def weight_stage(spec: Spec, warps: int) -> Size:
    """The shared memory in which Hopper's MMQ holds a tile for each warp, with the scales of its rows."""
    each = CUDA.lower(spec).tile.size + 2 * _FLOAT_BYTES * TILE_ROWS
    return Size(f"HopperMmq<Decoder, 8, {warps}, 1, 64>::WEIGHT_BYTES", warps * each)


def token_stage(spec: Spec, *, int8: bool, tokens: int) -> Size:
    """The shared memory in which the portable MMQ holds one panel of its tokens."""
    unused_sums = 0 if CUDA.lower(spec).offset else 32 * 4 * _FLOAT_BYTES
    size = tokens // 8 * (PREPARED_PANEL.bytes - unused_sums) if int8 else 2 * tokens * TILE_COLUMNS
    return Size(f"{'Int8' if int8 else 'F16'}Sums<Decoder, {tokens}, 8, 1>::STAGE_BYTES", size)


def _ring_type(strips: int, depth: int, bulk: bool) -> str:
    return f"{'Bulk' if bulk else 'Lane'}Ring<Decoder, {strips}, {depth}>"


def _columns_type(spec: Spec, tokens: int, strips: int, staged: bool = False) -> str:
    is_float, last = spec.codebook.is_float, f"{strips}, {str(staged).lower()}"
    if tokens <= FUSED_TOKENS:
        return f"{'OwnHalf' if is_float else 'Group'}Columns<Decoder, {tokens}, {strips}>"
    if tokens == FOLDED_TOKENS and not is_float:
        return f"FoldedColumns<Decoder, {last}>"
    return f"{'Half' if is_float else 'Token'}Columns<Decoder, {tokens}, {last}>"


# ---- Kernels for every format

TO_TILES = Kernel("to_tiles", "repack.cuh", "repack<true>", argument=arguments.REPACK)
TO_ROWS = Kernel("to_rows", "repack.cuh", "repack<false>", argument=arguments.REPACK)
GATHER = Kernel("gather", "gather.cuh", "gather", argument=arguments.GATHER)
READ_ONLY = Kernel("read_only", "read_only.cuh", "read_only", argument=arguments.SPAN, threads=1024)
MIX = Kernel("mix", "mix.cuh", "mix")
ADD_SPLITS = Kernel("add_splits", "add_splits.cuh", "add_splits")
ROUTE = Kernel("route", "route.cuh", "route", threads=1024)


def prepare_f16(*, normed: bool = False, routed: bool = False, narrow: bool = False, rotation: int = 1) -> Kernel:
    """If it is `narrow`, it takes only 16-bit tokens."""
    function = f"prepare_f16<{str(normed).lower()}, {str(narrow).lower()}, {_places_type(routed)}, {rotation}>"
    return Kernel(
        _preparing(normed, routed, "narrow_f16" if narrow else "f16", rotation),
        "prepare_f16.cuh",
        function,
        threads=512,
        registers=48 if normed or routed or rotation > 1 else 32,
        sizes=(window_panel(narrow=narrow),),
    )


def prepare_panels(rounding: Rounding, *, normed: bool = False, routed: bool = False) -> Kernel:
    kind = f"Rounding<{str(rounding.floats).lower()}, {rounding.group}, {rounding.rotation}>"
    if normed:
        function = f"prepare_normed_panels<{kind}, {_places_type(routed)}>"
    else:
        function = f"{_preparing(normed, routed, 'panels')}<{kind}>"
    threads, registers = (512, 64) if normed or routed else (256, 32)
    name = _preparing(normed, routed, "halves" if rounding.floats else f"int8_g{rounding.group}", rounding.rotation)
    sizes = (prepared_panel(rounding),)
    return Kernel(name, "prepare_panels.cuh", function, threads=threads, registers=registers, sizes=sizes)


def _preparing(normed: bool, routed: bool, result: str, rotation: int = 1) -> str:
    return f"prepare_{'normed_' * normed}{'routed_' * routed}{f'rotated{rotation}_' * (rotation > 1)}{result}"


def _places_type(routed: bool) -> str:
    return "RoutedPlaces" if routed else "OwnPlace"


# ---- Kernels of one format


def row_gains(spec: Spec) -> Kernel:
    return Kernel("row_gains", "row_gains.cuh", "row_gains<Decoder>", spec)


def dequantize(spec: Spec) -> Kernel:
    return Kernel("dequantize", "dequantize.cuh", "dequantize<Decoder>", spec)


def mmvq(
    spec: Spec,
    *,
    tokens: int,
    strips: int,
    bulk: bool,
    depth: int,
    registers: int,
    staged: bool = False,
    mixes: bool = False,
) -> Kernel:
    """It rounds exactly 1 or 2 tokens itself, or takes up to 4, 8 or 16 that are prepared."""
    name = "mixed_mmvq" if mixes else "mmvq"
    return Kernel(
        f"{name}_tokens{tokens}_strips{strips}_{'bulk' if bulk else 'lane'}{depth}{'_staged' * staged}_regs{registers}",
        f"{name}.cuh",
        f"{name}<Decoder, {_columns_type(spec, tokens, strips, staged)}, {_ring_type(strips, depth, bulk)}>",
        spec,
        threads=1024,
        registers=registers,
        sizes=(
            ring(spec, strips=strips, depth=depth, bulk=bulk),
            rounded_panel(spec, tokens=tokens, strips=strips),
            token_stages(spec, tokens=tokens, strips=strips, staged=staged),
        ),
    )


def mmq_hopper(
    spec: Spec, *, tokens: int, warps: int, teams: int, stage_columns: int, registers: int, raised: int
) -> Kernel:
    """So many warps of each team multiply. They raise their registers to `raised`, unless that is 0."""
    return Kernel(
        f"mmq_hopper_tokens{tokens}_warps{warps}_teams{teams}_columns{stage_columns}_regs{raised or registers}",
        "mmq_hopper.cuh",
        f"mmq_hopper<Decoder, {tokens}, {warps}, {teams}, {stage_columns}, {raised}>",
        spec,
        threads=32 * (teams * warps + (4 if raised else 2 * teams)),
        registers=registers,
        sizes=(weight_stage(spec, warps), output_tile(tokens=tokens, strips=warps), STAGE_BARRIERS, FETCHING_REGISTERS),
    )


def mmq_portable(spec: Spec, *, int8: bool, tokens: int, warps: int, strips: int, registers: int) -> Kernel:
    name = "mmq_int8" if int8 else "mmq_f16"
    stage, output = token_stage(spec, int8=int8, tokens=tokens), output_tile(tokens=tokens, strips=warps * strips)
    return Kernel(
        f"{name}_tokens{tokens}_warps{warps}_strips{strips}_regs{registers}",
        f"{name}.cuh",
        f"{name}<Decoder, {tokens}, {warps}, {strips}>",
        spec,
        threads=32 * warps,
        registers=registers,
        sizes=(ring(spec, strips=strips, depth=1), output, stage),
    )


def segmented(parts: Sequence[Kernel]) -> Kernel:
    """One kernel that runs the same function for several formats, each on its own thread blocks."""
    if len(parts) == 1:
        return parts[0]
    first, formats = parts[0], "_".join(part.format.name for part in parts if part.format)
    return replace(first, name=f"{formats}_{first.name}", format=None, sizes=(), parts=tuple(parts))
