// The arithmetic of the int8 kernels. Activations become int8 with one float32 scale for 32.
// Every kernel that uses these steps in the same order gives the same bits.
#pragma once
#include "slots.cuh"
#include "values.cuh"

namespace qgen {

// An int32 sum that starts from these bits reads as the float MAGIC + sum, which saves a conversion.
constexpr int MAGIC_BITS = 0x4b400000;
constexpr float MAGIC = 12582912.f;

QGEN_DEVICE int4 magic_sums() { return {MAGIC_BITS, MAGIC_BITS, MAGIC_BITS, MAGIC_BITS}; }

// Two spare bits keep MAGIC * scale exact.
QGEN_DEVICE float fit_for_magic(float scale) { return as_float(as_bits(scale) & ~3u); }

// sum + dot * x_scale * scale
QGEN_DEVICE float add_term(float sum, int magic_dot, float x_scale, float scale) {
    return multiply_add(multiply_add(as_float(magic_dot), x_scale, -MAGIC * x_scale), scale, sum);
}

// The same for an mma's result: two rows of two tokens.
QGEN_DEVICE void add_terms(float4 &sum, int4 c, float2 x_scales, float2 scales) {
    sum = {add_term(sum.x, c.x, x_scales.x, scales.x), add_term(sum.y, c.y, x_scales.y, scales.x),
           add_term(sum.z, c.z, x_scales.x, scales.y), add_term(sum.w, c.w, x_scales.y, scales.y)};
}

// One group's share of what is stored for a pair.
QGEN_DEVICE uint2 of_group(uint4 v, int group) { return group % 2 ? uint2{v.z, v.w} : uint2{v.x, v.y}; }
QGEN_DEVICE float2 of_group(float4 v, int group) { return group % 2 ? float2{v.z, v.w} : float2{v.x, v.y}; }

// The levels if `wanted` is 1, and zeros if it is 0. A product spares the logic unit, which a selection would use, so
// the compiler must not know that `wanted` is one of the two.
QGEN_DEVICE uint2 only_if(uint32_t wanted, uint2 levels) { return {levels.x * wanted, levels.y * wanted}; }

// Lanes t and t + 2 of a quad swap a word, so that each has one of the first 16 levels, and one of the last 16.
QGEN_DEVICE uint2 by_parts(uint2 levels) {
    const bool is_upper = lane_index() & 2;
    const uint32_t other = shuffle_xor(is_upper ? levels.x : levels.y, 2);
    return is_upper ? uint2{other, levels.y} : uint2{levels.x, other};
}

// Adds offset * (sum of activations) for a whole tile. `x_sums` are those of this lane's slots, for the token of column
// g.
template <class F> QGEN_DEVICE void add_offsets(float4 &c, const GroupValues<F> &values, const float *x_sums) {
    const auto pair = [](const float *v) { return float2{v[0], v[1]}; };
    QGEN_UNROLL for (int slot = 0; slot < Slots<F::GROUP>::COUNT; slot += 2)
        c = mma_float(c, pair(values.offsets[0] + slot), pair(values.offsets[1] + slot), pair(x_sums + slot));
}

// One 32-group of a strip, ready to be multiplied by any number of tokens.
template <class F> struct DecodedGroup {
    using S = Slots<F::GROUP>;
    uint2 row0, row8;
    float2 scales[S::PARTS];

    QGEN_DEVICE void decode(const typename F::Tile &w, const GroupValues<F> &values, const uint32_t *table, int group) {
        row0 = F::levels(w, group, 0, table), row8 = F::levels(w, group, 1, table);
        QGEN_UNROLL for (int part = 0; part < S::PARTS; part++)
            scales[part] = {S::fetch(values.scales[0], group, part), S::fetch(values.scales[1], group, part)};
    }

    // One part's dot products with 8 tokens. With two parts, it sees the activations of one and zeros for the other.
    QGEN_DEVICE int4 dots(int part, uint2 column) const {
        return mma_int8<F::SIGNED>(magic_sums(), row0, row8, S::own_part() == part ? column : uint2{});
    }
};

struct Quantized {
    uint2 levels;
    float scale;
};

// A quad quantizes one 32-group, 8 values a lane. A NaN or an infinity ends up in the scale.
QGEN_DEVICE Quantized quantize(const float (&v)[8]) {
    float peak = 0;
    QGEN_UNROLL for (int i = 0; i < 8; i++) peak = larger_magnitude(peak, v[i]);
    peak = larger_magnitude(peak, shuffle_xor(peak, 1));
    peak = larger_magnitude(peak, shuffle_xor(peak, 2));
    const float scale = fit_for_magic(larger_magnitude(peak, 0x1p-119f) * (1.f / 127));  // the floor keeps it normal
    const float inverse = reciprocal(scale);
    uint32_t rounded[8];
    QGEN_UNROLL for (int i = 0; i < 8; i++) rounded[i] = as_bits(multiply_add(v[i], inverse, MAGIC));
    return {low_bytes(rounded), peak == 0 ? 0 : scale};
}

// The sum of the quantized activations under this lane's scale group.
template <int GROUP> QGEN_DEVICE float group_sum(const Quantized &q) {
    int sum = signed_bytesum(q.levels.x, signed_bytesum(q.levels.y, 0));
    sum += shuffle_xor(sum, 1);
    if (GROUP == 32) sum += shuffle_xor(sum, 2);
    return float(sum) * q.scale;
}

// One panel of 8 tokens, in the order of the fragments. A pair is two 32-groups.
struct alignas(16) PreparedPanel {
    uint2 levels[4][32][2];    // [pair][4 * token + t][group of the pair]
    float scales[4][4][2][2];  // [pair][token / 2][group of the pair][token % 2]
    float sums[32][4];         // [4 * token + owner][slot]

    // Calls `copy` with the offset of each run of up to 512 bytes, and whether this lane's 16 of them are needed.
    template <class F, class Copy> QGEN_STATIC void each_run(bool quad_has_token, Copy copy) {
        QGEN_UNROLL for (int pair = 0; pair < 4; pair++) copy(pair * sizeof(levels[0]), quad_has_token);
        copy(sizeof(levels), 16 * lane_index() < sizeof(scales));
        if (F::HAS_OFFSET) copy(sizeof(levels) + sizeof(scales), quad_has_token);
    }
};

template <class F, class Tokens> QGEN_DEVICE void fetch_sums(float *sums, const PreparedPanel &from, int lane) {
    QGEN_UNROLL for (int slot = 0; slot < Slots<F::GROUP>::COUNT && F::HAS_OFFSET; slot += 2) {
        const uint2 pair = Tokens::read8(&from.sums[lane][slot]);
        sums[slot] = as_float(pair.x), sums[slot + 1] = as_float(pair.y);
    }
}

}  // namespace qgen
