// Tokens as mmvq.slang reads them: rounded to int8, or for float levels to f16, with one float32 scale for 32 values.
#pragma once
#include "operators.slang"
#include "product.slang"

// A quad rounds one 32-group, 8 values a thread. A NaN or an infinity ends up in the scale.
QGEN_DEVICE uint peak_of_quad(Eight v) {
    uint peak = peak_bits(v);
    peak = max(peak, shuffle_xor(peak, 1));
    return max(peak, shuffle_xor(peak, 2));
}

#if FLOAT_LEVELS
#include "halves.slang"
#else
#include "int8.slang"
#endif

// One panel of one token is a record of 16-byte pieces: the rounded values, the groups' scales, and the sums of each 16
// rounded values. Records lie as [tile][panel][token of the tile].
static const uint SCALES_PIECE = 8 * CHUNK_WORDS, SUMS_PIECE = SCALES_PIECE + 2, RECORD_PIECES = SUMS_PIECE + 4;

QGEN_DEVICE Address record_of(uint tile, uint panel) {
    return p.scratch + (uint64_t(tile) * panels() + panel) * p.tile_tokens * (16 * RECORD_PIECES);
}

// The places in a record of what a thread has made of the panel's chunk, in words, beside its `levels_word`.
QGEN_DEVICE uint scale_word(uint chunk) { return 4 * SCALES_PIECE + chunk / 4 % 8; }
QGEN_DEVICE uint sum_word(uint chunk) { return 4 * SUMS_PIECE + chunk / 2 % 16; }
