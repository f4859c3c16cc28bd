// Lays tokens out for wgmma, so that plain bulk copies bring them in. A thread block takes a token.
//
// A power of two brings the token into f16's range. The result is [token tile][64 columns][token][128 bytes, swizzled],
// and each 32-group is permuted to the order in which lanes hold weights: chunk c has columns 8t + 2c and 8t + 2c + 1.
#pragma once
#include "norm.cuh"
#include "row_gains.cuh"
#include "token_tiles.cuh"

namespace qgen {

// Eight values of a token, with their gains if it has a norm.
template <bool HAS_NORM> struct Chunk : GainedValues {
    QGEN_DEVICE void load(const Product &p, const uint8_t *token, int chunk) {
        HAS_NORM ? GainedValues::load(p, token, 8 * chunk) : raw.load(p, token, 8 * chunk);
    }
    QGEN_DEVICE void convert(const Product &p, float (&v)[8]) const {
        HAS_NORM ? GainedValues::convert(p, v) : raw.convert(p.type, v);
    }
};

QGEN_DEVICE float peak_of_warp(float peak) {
    QGEN_UNROLL for (int mask = 1; mask < 32; mask *= 2) peak = larger_magnitude(peak, shuffle_xor(peak, mask));
    return peak;
}

// The largest magnitude and the sum of squares, over the thread block. Shared memory: a pair for each warp.
template <bool HAS_NORM> QGEN_DEVICE float2 sizes_of_threads(float2 own) {
    const auto of_warp = [](float2 v) { return float2{peak_of_warp(v.x), HAS_NORM ? sum_of_warp(v.y) : 0}; };
    float2 *all = reinterpret_cast<float2 *>(shared_memory());
    own = of_warp(own);
    if (lane_index() == 0) all[threadIdx.x / 32] = own;
    sync_threads();
    return of_warp(lane_index() < warp_count() ? all[lane_index()] : float2{});
}

// Lanes `mask` apart swap: the lower one's `high` for the upper one's `low`.
QGEN_DEVICE void swap_across(uint32_t &low, uint32_t &high, int mask) {
    const bool upper = lane_index() & mask;
    const uint32_t other = shuffle_xor(upper ? low : high, mask);
    low = upper ? other : low, high = upper ? high : other;
}

// Lane t of a quad brings columns 8t to 8t + 7, and gets chunk t.
QGEN_DEVICE uint4 transposed(const float (&v)[8], float gain) {
    uint32_t pairs[4];
    QGEN_UNROLL for (int i = 0; i < 4; i++) pairs[i] = to_f16x2(v[2 * i] * gain, v[2 * i + 1] * gain);
    swap_across(pairs[0], pairs[1], 1), swap_across(pairs[2], pairs[3], 1);
    swap_across(pairs[0], pairs[2], 2), swap_across(pairs[1], pairs[3], 2);
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// Calls `visit` with each of this thread's chunks. The first ones are in registers, and any others are read again.
template <bool HAS_NORM, int KEPT, class Visit>
QGEN_DEVICE void each_chunk(const Product &p, const uint8_t *input, const Chunk<HAS_NORM> (&kept)[KEPT], Visit visit) {
    const int chunks = p.panels() * TILE_COLUMNS / 8;
    QGEN_UNROLL for (int i = 0; i < KEPT; i++)
        if (const int chunk = threadIdx.x + i * blockDim.x; chunk < chunks) visit(chunk, kept[i]);
    QGEN_ROLLED for (int chunk = threadIdx.x + KEPT * blockDim.x; chunk < chunks; chunk += blockDim.x) {
        Chunk<HAS_NORM> values;
        values.load(p, input, chunk);
        visit(chunk, values);
    }
}

// A norm's division by the RMS joins the token's scale.
template <bool HAS_NORM> QGEN_DEVICE void prepare_f16(const Product &p) {
    constexpr int KEPT = HAS_NORM ? 2 : 4;
    let_next_kernel_start();
    const int token = blockIdx.x, chunks = p.panels() * TILE_COLUMNS / 8;
    const uint8_t *input = input_of(p, token);
    for (int at = 128 * threadIdx.x; at < p.columns * type_bytes(p.type); at += 128 * blockDim.x)
        prefetch_to_l2(input + at);
    if (HAS_NORM) prefetch_gains(p);
    wait_for_inputs();

    Chunk<HAS_NORM> kept[KEPT];
    QGEN_UNROLL for (int i = 0; i < KEPT; i++) kept[i].load(p, input, threadIdx.x + i * blockDim.x);
    const int place = place_of(p, token), line = place % p.tile_tokens;
    if (place < 0) return;

    float v[8];
    float2 sizes = {};
    each_chunk(p, input, kept, [&](int, const Chunk<HAS_NORM> &values) {
        values.convert(p, v);
        QGEN_UNROLL for (int i = 0; i < 8; i++) sizes.x = larger_magnitude(sizes.x, v[i]);
        if (HAS_NORM) sizes.y += values.squares(p);
    });
    sizes = sizes_of_threads<HAS_NORM>(sizes);
    const float gain = gain_for(sizes.x), norming = HAS_NORM ? inverse_rms(sizes.y, p.columns, p.eps) : 1;
    if (threadIdx.x == 0) p.in_scratch<float>(p.token_scales_at)[place] = inverse_of_power(gain) * norming;

    uint4 *tile = p.in_scratch<uint4>(0) + int64_t(place - line) * chunks;
    each_chunk(p, input, kept, [&](int chunk, const Chunk<HAS_NORM> &values) {
        values.convert(p, v);
        tile[(int64_t(chunk / 8) * p.tile_tokens + line) * 8 + (chunk ^ line) % 8] = transposed(v, gain);
    });
}

}  // namespace qgen
