// The part of records.slang for f16. The values lie in the order of their columns.
#pragma once

static const uint CHUNK_WORDS = 4;

struct Rounded {
    uint4 levels;
    float scale, sum;
};

// The largest value comes to lie between 2 and 4, which leaves float32 room for products with huge levels.
QGEN_DEVICE Rounded rounded(Eight v) {
    const uint peak = peak_of_quad(v);
    const float gain = gain_for(asfloat(peak)) * (1.0 / 8192);
    const uint4 levels = to_halves(times(v, gain));
    const Eight kept = from_halves(levels);
    const float4 fours = kept.low + kept.high;
    const float sum = (fours.x + fours.y) + (fours.z + fours.w);
    const float scale = peak < 0x7f800000 ? inverse_of_power(gain) : not_a_number();
    return {levels, scale, (sum + shuffle_xor(sum, 1)) * scale};
}

QGEN_DEVICE uint levels_word(uint chunk) { return chunk % 32 * 4; }
QGEN_DEVICE void store_levels(Address at, uint4 levels) { store16(at, levels); }
