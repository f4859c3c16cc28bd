// The part of records.slang for int8. The values lie as [pair of groups][t][group of the pair].
#pragma once

static const uint CHUNK_WORDS = 2;
static const float MAGIC = 12582912.0;  // adding it leaves the nearest integer in the low bits

struct Rounded {
    uint2 levels;
    float scale, sum;
};

QGEN_DEVICE uint rounded_bytes(float4 v, float factor) {
    const uint4 bits = asuint(fma(v, float4(factor), float4(MAGIC)));
    return bits.x & 255 | (bits.y & 255) << 8 | (bits.z & 255) << 16 | bits.w << 24;
}

QGEN_DEVICE Rounded rounded(Eight v) {
    const uint peak = peak_of_quad(v);
    const float step = asfloat(max(peak, 0x04000000)) * (1.0 / 127), inverse = 1 / step;  // the floor keeps it normal
    const uint2 levels = uint2(rounded_bytes(v.low, inverse), rounded_bytes(v.high, inverse));
    const int sum = dot_signed(levels.x, 0x01010101, dot_signed(levels.y, 0x01010101, 0));
    const float scale = peak == 0 ? 0 : step;
    return {levels, scale, float(sum + int(shuffle_xor(uint(sum), 1))) * scale};
}

QGEN_DEVICE uint levels_word(uint chunk) { return chunk / 8 % 4 * 16 + chunk % 4 * 4 + chunk / 4 % 2 * 2; }
QGEN_DEVICE void store_levels(Address at, uint2 levels) { store8(at, levels); }
