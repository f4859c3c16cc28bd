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

// sum + dot * x_scale * scale
QGEN_DEVICE float add_term(float sum, int magic_dot, float x_scale, float scale) {
    return multiply_add(multiply_add(as_float(magic_dot), x_scale, -MAGIC * x_scale), scale, sum);
}

QGEN_DEVICE float2 below_tf32(float2 v) {
    return {v.x - as_float(as_bits(v.x) & 0xffffe000), v.y - as_float(as_bits(v.y) & 0xffffe000)};
}

// Adds offset * (sum of activations) for a whole tile. `x_sums` are those of this lane's slots, for the token of
// column g. Three tf32 products give float32 accuracy.
template <class F>
QGEN_DEVICE void add_offsets(float4 &c, const GroupValues<F> &values, const float (&x_sums)[Slots<F::GROUP>::COUNT]) {
    QGEN_UNROLL for (int slot = 0; slot < Slots<F::GROUP>::COUNT; slot += 2) {
        const float2 row0 = {values.offsets[0][slot], values.offsets[0][slot + 1]};
        const float2 row8 = {values.offsets[1][slot], values.offsets[1][slot + 1]};
        const float2 column = {x_sums[slot], x_sums[slot + 1]};
        c = mma_tf32(c, row0, row8, column);
        c = mma_tf32(c, row0, row8, below_tf32(column));
        c = mma_tf32(c, below_tf32(row0), below_tf32(row8), column);
    }
}

struct Quantized {
    uint2 levels;
    float scale;
};

// A quad quantizes one 32-group, 8 values a lane. A NaN or an infinity ends up in the scale.
QGEN_DEVICE Quantized quantize(Type type, const EightValues &raw) {
    float v[8];
    raw.convert(type, v);
    float peak = 0x1p-119f;  // keeps the scale a normal number
    QGEN_UNROLL for (int i = 0; i < 8; i++) peak = larger_magnitude(peak, v[i]);
    peak = larger_magnitude(peak, shuffle_xor(peak, 1));
    peak = larger_magnitude(peak, shuffle_xor(peak, 2));
    const float scale = as_float(as_bits(peak * (1.f / 127)) & ~3u);  // two spare bits keep MAGIC * scale exact
    const float inverse = reciprocal(scale);
    uint32_t rounded[8];
    QGEN_UNROLL for (int i = 0; i < 8; i++) rounded[i] = as_bits(multiply_add(v[i], inverse, MAGIC));
    return {{low_bytes(rounded), low_bytes(rounded + 4)}, scale};
}

// The sum of the quantized activations under this lane's scale group.
template <int GROUP> QGEN_DEVICE float group_sum(const Quantized &q) {
    int sum = signed_bytesum(q.levels.x, signed_bytesum(q.levels.y, 0));
    sum += shuffle_xor(sum, 1);
    if (GROUP == 32) sum += shuffle_xor(sum, 2);
    return float(sum) * q.scale;
}

// One block of 8 tokens, in the order of the fragments. A pair is two 32-groups.
struct PreparedBlock {
    uint2 levels[4][32][2];    // [pair][4 * token + t][group of the pair]
    float scales[4][4][2][2];  // [pair][token / 2][group of the pair][token % 2]
    float sums[32][4];         // [4 * token + owner][slot]
};

}  // namespace qgen
