"""The arguments of the kernels that a model needs beside its products, and the state that they keep on the device."""

from qgen.codegen.arguments import TYPE
from qgen.codegen.structs import FLOAT, INT, INT64, UINT32, Address, Enum, Member, Struct, members

TILE_PLACES = 16  # the positions, or the queries, of one tile of attention
MAX_BANS = 1024
CHOSEN_STEPS = 4  # that the host may be behind the device

SEQUENCE = Struct(
    "Sequence",
    "One text. Only a step's last kernel changes it, so the others may read it before they wait.",
    (
        Member("cache", Address(is_written=True), "[layer][key head][tile of 16 positions][keys, values] (heads.cuh)"),
        Member("head_bytes", INT64, "of one key head in one layer"),
        Member("length", INT, "the positions in the cache"),
        Member("written", INT, "the tokens that have been chosen"),
    ),
)
PIECE = Struct(
    "Piece",
    "Neighbouring tokens of one prompt.",
    (
        *members(INT, "sequence position count"),
        Member("first_token", INT, "among those of the pass"),
        Member("first_tile", INT, "of the queries"),
    ),
)
ATTENTION = Struct(
    "Attention",
    "One layer's attention, for a token of every sequence or for pieces of prompts.",
    (
        Member("qkv", Address(), "[tokens][heads + 2 * key_heads][size]"),
        Member("y", Address(is_written=True), "[tokens][heads][size]"),
        Member("sequences", Address("Sequence", is_constant=True)),
        Member("pieces", Address("Piece", is_constant=True)),
        Member("frequencies", Address("float", is_constant=True), "[rotated / 2], in radians a position"),
        *members(
            Address(is_constant=True), "q_bias k_bias v_bias q_norm k_norm", "the biases may be null, and both norms"
        ),
        Member("sinks", Address(is_constant=True), "[heads], or null: a further score, which has no value"),
        Member("scratch", Address(is_written=True), "the splits' parts, or the prompts' queries as [head][tile]"),
        Member("counters", Address("uint32_t", is_written=True), "zeros, which a kernel leaves as zeros"),
        Member("type", TYPE, "of qkv and y"),
        Member("vector_type", TYPE, "of the biases, norms and sinks"),
        *members(INT, "heads key_heads layer"),
        Member("window", INT, "a query sees so many positions, its own included"),
        Member("rotated", INT, "the first values of a query or a key, which positions rotate"),
        Member("scale", FLOAT, "of the scores"),
        Member("growth_period", INT, "0, or else the scale grows by `growth` times the logarithm of the periods begun"),
        Member("growth", FLOAT),
        Member("is_capped", INT, "whether a score s then becomes cap * tanh(s / cap)"),
        Member("cap", FLOAT),
        Member("turn_factor", FLOAT, "of the rotated values"),
        *members(FLOAT, "eps gain_offset", "of the norms, as in a product"),
        Member("splits", INT, "decoding: the thread blocks that share out one key head's positions"),
        Member("in_cluster", INT, "whether those form a cluster"),
        *members(INT, "piece_count query_tiles"),
    ),
)

WEIGHTING = Enum("Weighting", ("softmax", "softmax_of_chosen", "sigmoid"))
DENSE = Struct(
    "Dense",
    "A product with a matrix of plain floats, which may go on to choose each token's experts.",
    (
        Member("x", Address(), "[tokens][columns], or the int32 ids of a look-up"),
        Member("matrix", Address(), "[rows][columns]"),
        Member("norm", Address(), "[columns], or null"),
        Member("bias", Address(is_constant=True), "[rows] of the matrix's type, or null"),
        Member("y", Address("float", is_written=True), "[tokens][y_stride]"),
        Member("ids", Address("int", is_written=True), "[tokens][top_k], from the highest y"),
        Member("mix", Address("float", is_written=True), "[tokens][top_k]"),
        Member("counters", Address("uint32_t", is_written=True), "a zero for each tile of tokens"),
        *(Member(name, TYPE) for name in ("type", "matrix_type", "norm_type")),
        *members(INT, "rows columns tokens tile_tokens y_stride"),
        Member("top_k", INT, "0 for no choice"),
        Member("weighting", WEIGHTING),
        *members(FLOAT, "eps gain_offset", "of the norm, as in a product"),
    ),
)

BAN = Struct("Ban", "A token that cannot be among the first so many that are chosen.", members(INT, "token steps"))
SAMPLING = Struct(
    "Sampling",
    "How tokens are chosen. It lies in memory, so that a graph need not be captured again when it changes.",
    (
        Member("penalty", FLOAT, "for a token that the text already has; 1 for none"),
        Member("temperature", FLOAT),
        Member("top_p", FLOAT, "1 keeps all"),
        Member("least_share", FLOAT, "min-p: of the highest probability"),
        Member("top_k", INT, "0 keeps all"),
        *members(UINT32, "seed_low seed_high"),
        Member("ban_count", INT),
        Member("bans", BAN, length=MAX_BANS),
    ),
)
CHOICE = Struct(
    "Choice",
    "Chooses each sequence's next token, and ends the step.",
    (
        Member("logits", Address("float", is_written=True), "[sequences][stride], aligned to 16 bytes"),
        Member("rests", Address("float"), "null, or more of the same shape, which is first added to them"),
        Member("sampling", Address("Sampling")),
        Member("sequences", Address("Sequence", is_written=True)),
        Member("seen", Address("uint32_t", is_written=True), "[sequences][stride / 32]: a bit for each token"),
        Member("tokens", Address("int", is_written=True), "[sequences]; -1 if the logits are not finite"),
        Member("chosen", Address("int", is_written=True), "[sequences][CHOSEN_STEPS]: the same, in the host's memory"),
        Member("parts", Address("float2", is_written=True), "[sequences][splits]"),
        Member("counters", Address("uint32_t", is_written=True), "a zero for each sequence"),
        *members(INT, "vocabulary stride splits is_greedy"),
        Member("divisor", FLOAT, "of the logits, or 0 for none"),
        Member("cap", FLOAT, "0, or else a logit x then becomes cap * tanh(x / cap)"),
    ),
)

STRUCTS = (SEQUENCE, PIECE, ATTENTION, DENSE, BAN, SAMPLING, CHOICE)
