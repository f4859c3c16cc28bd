"""The kernels' arguments, stated once. These tables give each target's structs and the host's mirrors of them."""

from enum import StrEnum, auto
from typing import Any, NamedTuple

from qgen.codegen.structs import FLOAT, INT, INT64, UINT32, Address, Enum, Member, Struct, members

TYPE = Enum("Type", ("float32", "float16", "bfloat16"))
ACTIVATION = Enum("Activation", ("ungated", "silu", "gelu", "gelu_tanh", "clamped_swiglu"))
FLOAT_TYPES, ACTIVATIONS = TYPE.values, ACTIVATION.values[1:]
MAX_DIMENSIONS, MAX_EXPERTS = 8, 4096


class Axes(StrEnum):
    """The shapes that an operand can have."""

    X = auto()  # [..., columns]
    IDS = auto()  # [..., k]
    ROWS = auto()  # the weights' shape without its columns
    COLUMNS = auto()
    Y = auto()  # the result's


class Operand(NamedTuple):
    """An array that a user passes to a product. Its pointer is null in the struct if it is absent."""

    name: str
    axes: Axes
    meaning: str
    has_own_type: bool = True  # any of the float types, which the struct's NAME_type gives

    @property
    def members(self) -> tuple[Member, ...]:
        own_type = [Member(f"{self.name}_type", INT)] * self.has_own_type
        gap = [Member(f"{self.name}_gap", INT)] * (self.axes is Axes.Y)
        return Member(self.name, Address(is_written=self.name == "y"), self.meaning), *own_type, *gap


OPERANDS = {
    operand.name: operand
    for operand in (
        Operand("x", Axes.X, "[tokens / sharing][columns], each aligned to 16 bytes", has_own_type=False),
        Operand("ids", Axes.IDS, "[tokens]: each token's expert, or its row in a look-up", has_own_type=False),
        Operand("norm", Axes.COLUMNS, "[columns], aligned to 16 bytes: the gains of an RMS norm of x"),
        Operand("bias", Axes.ROWS, "[experts][rows]"),
        Operand("gate_bias", Axes.ROWS, "[experts][rows]"),
        Operand("gate_sums", Axes.Y, "like y: the gate's result, if another product has computed it"),
        Operand("mix", Axes.IDS, "[tokens]: y is the sum of each `top_k` neighbouring tokens' results, times these"),
        Operand("residual", Axes.Y, "like y, which it may be: added last"),
        Operand("y", Axes.Y, "[tokens][rows]"),
    )
}

DIVISOR = Struct(
    "Divisor", "A number to divide by, and 2^31 over it.", (Member("value", INT), Member("reciprocal", UINT32))
)


def divisor(value: int) -> Any:
    return DIVISOR(value=value, reciprocal=(1 << 31) // value + 1)


MATRIX = Struct(
    "Matrix",
    "Weights, as the repack leaves them.",
    (
        Member("tiles", Address(is_constant=True), "[experts][strips][panels]"),
        Member(
            "row_scales",
            Address("float2", is_written=True, is_constant=True),
            "for each row of each strip: the factor from its header, and its gain (row_gains.cuh)",
        ),
    ),
)

PRODUCT = Struct(
    "Product",
    "Every kernel of one product gets the same struct. With experts, each (token, id) pair counts as a token.",
    (
        *members(MATRIX, "weights gate"),
        *(member for operand in OPERANDS.values() for member in operand.members),
        Member("scratch", Address(is_written=True), "starts with the tokens as the kernel wants them"),
        Member("x_stride", INT64, "bytes"),
        Member("token_scales_at", INT64, "in scratch: what undoes the tokens' scaling to f16"),
        Member("partials_at", INT64, "in scratch, or 0: [parts][tokens][16 * all_strips()]"),
        Member("routes_at", INT64, "in scratch, or 0: the tokens sorted by expert (token_tiles.cuh)"),
        Member("unmixed_at", INT64, "in scratch, or 0: [tokens][16 * strips()], until mix.cuh adds them up"),
        *members(INT, "rows columns tokens experts top_k"),
        Member("type", TYPE, "of x"),
        Member("eps", FLOAT, "of the norm"),
        Member("gain_offset", FLOAT, "the fused step: what is added to each of the norm's gains"),
        Member("factor", FLOAT, "the fused step: of what add_result.cuh adds, or of split_token.cuh's second token"),
        Member("activation", ACTIVATION),
        Member("id_bytes", INT),
        Member("sharing", DIVISOR, "neighbouring tokens that have the same input"),
        Member("splits", DIVISOR, "the panels are cut into so many runs, each summed by a warp or a thread block"),
        Member("shares", DIVISOR, "thread blocks for each tile of tokens"),
        Member("expert_splits", DIVISOR, "mixed MMVQ: `splits` over `top_k`"),
        Member("teams", DIVISOR, "MMVQ: a thread block's warps, over `splits`"),
        *members(INT, "tile_tokens token_tiles", "a thread block multiplies one tile of tokens"),
        *members(INT, "stages weight_stages", "Hopper's MMQ: those of the tokens and of the weights in shared memory"),
        Member("staged_at", INT, "Hopper's MMQ: where in shared memory the results pass through"),
        Member("stride", INT, "Hopper's MMQ: from one of a thread block's tiles to its next"),
        Member("parts", INT, "MMQ: the thread blocks that share a tile's splits"),
        Member("in_cluster", INT, "MMQ: whether those form a cluster, which adds up their sums"),
        Member("is_half_deep", INT, "whether the int8 tokens are laid out for products that are 16 deep"),
        Member("window", INT, "the panels of a token that are held at once while they become f16"),
        Member("fan_out", INT, "with experts: the tokens for which an input is prepared at once"),
        Member("is_routed_ahead", INT, "whether the tokens are sorted by expert before they are prepared"),
        Member("late", INT, "MMVQ: whether the next kernel must wait until this one has nearly ended"),
        Member("ids_are_settled", INT, "mixed MMVQ: whether the ids are int32, and complete before it can start"),
        Member("first_place", INT, "of its thread blocks, in a launch of several products (segments.cuh)"),
        Member("is_ragged", INT, "whether y, or an operand like it, has a token that is not aligned to 4 values"),
        Member("is_plain", INT, "Vulkan: whether the epilogue leaves the sums as they are, and y is aligned"),
    ),
)

MAP_PLACE = Struct("MapPlace", "A byte in a map of codegen/lowering/repack.py.", members(INT, "offset rows"))
MAP_OUTPUT = Struct(
    "MapOutput",
    "A byte that the repack writes.",
    (Member("place", MAP_PLACE), *members(INT, "first_term end_term inverted ternary")),
)
MAP_TERM = Struct(
    "MapTerm",
    "Some bits that are XORed into an output.",
    (Member("place", MAP_PLACE), *members(INT, "power_of_three shift mask")),
)
REPACK = Struct(
    "Repack",
    "Whole strips, between their packed rows and their tiles.",
    (
        *members(Address(is_written=True), "packed tiles"),
        Member("outputs", Address("MapOutput")),
        Member("terms", Address("MapTerm")),
        Member("strip_bytes", INT64),
        *members(INT, "output_count rows periods"),
        *members(INT, "header_bytes body_bytes", "of a packed row"),
        *members(INT, "period_bytes period_tile_bytes", "of a period, in a packed row and as tiles"),
    ),
)
GATHER = Struct(
    "Gather",
    "An array with any strides, and the place for its contiguous copy.",
    (
        Member("source", Address()),
        Member("target", Address(is_written=True)),
        Member("count", INT64),
        Member("shape", INT64, length=MAX_DIMENSIONS),
        Member("strides", INT64, length=MAX_DIMENSIONS),
        *members(INT, "dimensions item_bytes"),
    ),
)
SPAN = Struct(
    "Span",
    "Bytes to be read for a benchmark's floor.",
    (
        Member("begin", Address(is_constant=True)),
        Member("sink", Address("uint32_t", is_written=True)),
        Member("bytes", INT64),
    ),
)

ENUMS = (TYPE, ACTIVATION)
OTHERS = (MAP_PLACE, MAP_OUTPUT, MAP_TERM, REPACK, GATHER, SPAN)
