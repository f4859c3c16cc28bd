// Activations as int8, with one float32 scale for 32.
#pragma once
#include "operators.slang"
#include "product.slang"

// One panel of one token is a record of 16-byte pieces: the levels as [pair of groups][t][group of the pair], the
// groups' scales, and the sums of each 16 rounded activations. Records lie as [tile][panel][token of the tile].
static const uint SCALES_PIECE = 16, SUMS_PIECE = 18, RECORD_PIECES = 22;

QGEN_DEVICE Address record_of(uint tile, uint panel) {
    return p.scratch + (uint64_t(tile) * panels() + panel) * p.tile_tokens * (16 * RECORD_PIECES);
}

static const float MAGIC = 12582912.0;  // adding it leaves the nearest integer in the low bits

struct Rounded {
    uint2 levels;
    float scale, sum;
};

QGEN_DEVICE uint rounded_bytes(float4 v, float factor) {
    const uint4 bits = asuint(fma(v, float4(factor), float4(MAGIC)));
    return bits.x & 255 | (bits.y & 255) << 8 | (bits.z & 255) << 16 | bits.w << 24;
}

// A quad rounds one 32-group, 8 values a thread. A NaN or an infinity ends up in the scale.
QGEN_DEVICE Rounded round_to_int8(Eight v) {
    uint peak = peak_bits(v);
    peak = max(peak, shuffle_xor(peak, 1));
    peak = max(peak, shuffle_xor(peak, 2));
    const float step = asfloat(max(peak, 0x04000000)) * (1.0 / 127), inverse = 1 / step;  // the floor keeps it normal
    const uint2 levels = uint2(rounded_bytes(v.low, inverse), rounded_bytes(v.high, inverse));
    const int sum = dot_signed(levels.x, 0x01010101, dot_signed(levels.y, 0x01010101, 0));
    const float scale = peak == 0 ? 0 : step;
    return {levels, scale, float(sum + int(shuffle_xor(uint(sum), 1))) * scale};
}

// The places in a record of what a thread has made of the panel's chunk, in words.
QGEN_DEVICE uint levels_word(uint chunk) { return chunk / 8 % 4 * 16 + chunk % 4 * 4 + chunk / 4 % 2 * 2; }
QGEN_DEVICE uint scale_word(uint chunk) { return 4 * SCALES_PIECE + chunk / 4 % 8; }
QGEN_DEVICE uint sum_word(uint chunk) { return 4 * SUMS_PIECE + chunk / 2 % 16; }
