"""The kernels that can be instantiated. Each names a function template in `templates/` and its arguments."""

from dataclasses import dataclass

FUSED_TOKENS = 2
WGMMA_TOKENS = (16, 32, 48, 64, 96, 128, 192, 256)


@dataclass(frozen=True)
class Kernel:
    name: str
    header: str
    function: str  # with its template arguments; `Decoder` is the format's
    argument: str = "Product"
    threads: int = 256  # at most
    registers: int = 0  # a cap for each thread; 0 leaves it to the compiler

    @property
    def needs_format(self) -> bool:
        return "Decoder" in self.function


TO_TILES = Kernel("to_tiles", "repack.cuh", "repack<true>", "Repack")
TO_ROWS = Kernel("to_rows", "repack.cuh", "repack<false>", "Repack")
GATHER = Kernel("gather", "gather.cuh", "gather", "Gather")
READ_ONLY = Kernel("read_only", "read_only.cuh", "read_only", "Span", threads=1024)
ROW_GAINS = Kernel("row_gains", "row_gains.cuh", "row_gains<Decoder>")
DEQUANTIZE = Kernel("dequantize", "dequantize.cuh", "dequantize<Decoder>")
PREPARE_F16 = Kernel("prepare_f16", "prepare_f16.cuh", "prepare_f16", threads=512)
ADD_SPLITS = Kernel("add_splits", "add_splits.cuh", "add_splits")
ROUTE = Kernel("route", "route.cuh", "route", threads=1024)


def prepare_int8(group: int) -> Kernel:
    return Kernel(f"prepare_int8_g{group}", "prepare_int8.cuh", f"prepare_int8<{group}>", registers=32)


def mmvq(tokens: int, strips: int, bulk: bool, depth: int, registers: int) -> Kernel:
    """It quantizes exactly 1 or 2 tokens itself, or takes up to 4, 8 or 16 that are prepared."""
    if tokens == 4:
        columns = f"FoldedColumns<Decoder, {strips}>"
    else:
        columns = f"{'GroupColumns' if tokens <= FUSED_TOKENS else 'TokenColumns'}<Decoder, {tokens}, {strips}>"
    kind = "Bulk" if bulk else "Lane"
    ring = f"{kind}Ring<Decoder, {strips}, {depth}>"
    name = f"mmvq_tokens{tokens}_strips{strips}_{kind.lower()}{depth}_regs{registers}"
    return Kernel(name, "mmvq.cuh", f"mmvq<Decoder, {columns}, {ring}>", threads=1024, registers=registers)


def mmq_hopper(tokens: int, warps: int, stage_columns: int, depth: int, registers: int) -> Kernel:
    name = f"mmq_hopper_tokens{tokens}_warps{warps}_columns{stage_columns}_depth{depth}_regs{registers}"
    function = f"mmq_hopper<Decoder, {tokens}, {warps}, {stage_columns}, {depth}>"
    return Kernel(name, "mmq_hopper.cuh", function, threads=32 * warps, registers=registers)


def mmq_int8(tokens: int, warps: int, strips: int, registers: int) -> Kernel:
    name = f"mmq_int8_tokens{tokens}_warps{warps}_strips{strips}_regs{registers}"
    function = f"mmq_int8<Decoder, {tokens}, {warps}, {strips}>"
    return Kernel(name, "mmq_int8.cuh", function, threads=32 * warps, registers=registers)
