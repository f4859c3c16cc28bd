// Lays tokens out for wgmma, so that plain bulk copies bring them in. A thread block takes a token.
//
// A power of two brings the token into f16's range. The result is [token tile][64 columns][token][128 bytes, swizzled],
// and each 32-group is permuted to the order in which lanes hold weights: chunk c has columns 8t + 2c and 8t + 2c + 1.
#pragma once
#include "row_gains.cuh"
#include "token_tiles.cuh"

namespace qgen {

QGEN_DEVICE float peak_of(Type type, const EightValues &raw, float so_far) {
    float v[8];
    raw.convert(type, v);
    QGEN_UNROLL for (int i = 0; i < 8; i++) so_far = larger_magnitude(so_far, v[i]);
    return so_far;
}
QGEN_DEVICE float peak_of_warp(float peak) {
    QGEN_UNROLL for (int mask = 1; mask < 32; mask *= 2) peak = larger_magnitude(peak, shuffle_xor(peak, mask));
    return peak;
}
QGEN_DEVICE float peak_of_threads(float peak) {
    float *peaks = reinterpret_cast<float *>(shared_memory());
    peak = peak_of_warp(peak);
    if (lane_index() == 0) peaks[threadIdx.x / 32] = peak;
    sync_threads();
    return peak_of_warp(lane_index() < warp_count() ? peaks[lane_index()] : 0);
}

// Lanes `mask` apart swap: the lower one's `high` for the upper one's `low`.
QGEN_DEVICE void swap_across(uint32_t &low, uint32_t &high, int mask) {
    const bool upper = lane_index() & mask;
    const uint32_t other = shuffle_xor(upper ? low : high, mask);
    low = upper ? other : low, high = upper ? high : other;
}

// Lane t of a quad brings columns 8t to 8t + 7, and gets chunk t.
QGEN_DEVICE uint4 to_chunk(Type type, const EightValues &raw, float gain) {
    float v[8];
    raw.convert(type, v);
    uint32_t pairs[4];
    QGEN_UNROLL for (int i = 0; i < 4; i++) pairs[i] = to_f16x2(v[2 * i] * gain, v[2 * i + 1] * gain);
    swap_across(pairs[0], pairs[1], 1), swap_across(pairs[2], pairs[3], 1);
    swap_across(pairs[0], pairs[2], 2), swap_across(pairs[1], pairs[3], 2);
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

QGEN_DEVICE void prepare_f16(const Product &p) {
    constexpr int KEPT = 4;  // chunks that stay in a thread's registers; the rest of a longer token is read twice
    let_next_kernel_start();
    const int token = blockIdx.x, chunks = p.panels() * TILE_COLUMNS / 8;
    const uint8_t *input = input_of(p, token);
    for (int at = 128 * threadIdx.x; at < p.columns * type_bytes(p.type); at += 128 * blockDim.x)
        prefetch_to_l2(input + at);
    wait_for_inputs();

    EightValues kept[KEPT], extra;
    QGEN_UNROLL for (int i = 0; i < KEPT; i++) kept[i].load(p, input, 8 * (threadIdx.x + i * blockDim.x));
    const int place = place_of(p, token), line = place % p.tile_tokens;
    if (place < 0) return;
    float peak = 0;
    QGEN_UNROLL for (int i = 0; i < KEPT; i++) peak = peak_of(p.type, kept[i], peak);
    QGEN_ROLLED for (int chunk = threadIdx.x + KEPT * blockDim.x; chunk < chunks; chunk += blockDim.x) {
        extra.load(p, input, 8 * chunk);
        peak = peak_of(p.type, extra, peak);
    }
    const float gain = gain_for(peak_of_threads(peak));
    if (threadIdx.x == 0) p.in_scratch<float>(p.token_scales_at)[place] = inverse_of_power(gain);

    uint4 *tile = p.in_scratch<uint4>(0) + int64_t(place - line) * chunks;
    const auto store = [&](int chunk, const EightValues &raw) {
        tile[(int64_t(chunk / 8) * p.tile_tokens + line) * 8 + (chunk ^ line) % 8] = to_chunk(p.type, raw, gain);
    };
    QGEN_UNROLL for (int i = 0; i < KEPT; i++)
        if (const int chunk = threadIdx.x + i * blockDim.x; chunk < chunks) store(chunk, kept[i]);
    QGEN_ROLLED for (int chunk = threadIdx.x + KEPT * blockDim.x; chunk < chunks; chunk += blockDim.x) {
        extra.load(p, input, 8 * chunk);
        store(chunk, extra);
    }
}

}  // namespace qgen
