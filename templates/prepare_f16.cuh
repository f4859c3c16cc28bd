// Lays tokens out for wgmma, so that plain bulk copies bring them in. A thread block takes a token.
//
// A power of two brings the token into f16's range. The result is [token tile][64 columns][token][128 bytes, swizzled],
// and each 32-group is permuted to the order in which lanes hold weights: chunk c has columns 8t + 2c and 8t + 2c + 1.
#pragma once
#include "row_gains.cuh"
#include "values.cuh"

namespace qgen {

// The values of one 16-byte chunk.
struct Chunk {
    uint2 pairs[4];

    QGEN_DEVICE void load(const Product &p, const uint8_t *token, int chunk) {
        QGEN_UNROLL for (int t = 0; t < 4; t++) {
            const int column = chunk / 4 * 32 + 8 * t + chunk % 4 * 2;
            pairs[t] = {};
            if (column < p.columns && p.type == FLOAT32) pairs[t] = load8(token + 4 * int64_t(column));
            if (column < p.columns && p.type != FLOAT32) pairs[t].x = load4(token + 2 * int64_t(column));
        }
    }
    QGEN_DEVICE float2 values(Type type, int t) const {
        return type == FLOAT32 ? float2{as_float(pairs[t].x), as_float(pairs[t].y)} : widen(type, pairs[t].x);
    }
    QGEN_DEVICE float peak(Type type, float so_far) const {
        QGEN_UNROLL for (int t = 0; t < 4; t++) so_far = larger_magnitude(so_far, larger_magnitude(values(type, t).x, values(type, t).y));
        return so_far;
    }
    QGEN_DEVICE uint4 scaled(Type type, float gain) const {
        uint32_t halves[4];
        QGEN_UNROLL for (int t = 0; t < 4; t++) halves[t] = to_f16x2(values(type, t).x * gain, values(type, t).y * gain);
        return {halves[0], halves[1], halves[2], halves[3]};
    }
};

QGEN_DEVICE float peak_of_warp(float peak) {
    QGEN_UNROLL for (int mask = 1; mask < 32; mask *= 2) peak = larger_magnitude(peak, shuffle_xor(peak, mask));
    return peak;
}
QGEN_DEVICE float peak_of_block(float peak) {
    float *peaks = reinterpret_cast<float *>(shared_memory());
    peak = peak_of_warp(peak);
    if (lane_index() == 0) peaks[threadIdx.x / 32] = peak;
    sync_block();
    return peak_of_warp(lane_index() < warp_count() ? peaks[lane_index()] : 0);
}

QGEN_DEVICE void prepare_f16(const Product &p) {
    constexpr int KEPT = 4;  // chunks that stay in a thread's registers; the rest of a longer token is read twice
    let_next_kernel_start();
    const int token = blockIdx.x, line = token % p.tile_tokens, chunks = p.blocks() * TILE_COLUMNS / 8;
    const uint8_t *from = p.x + token * p.x_stride;
    uint4 *tile = reinterpret_cast<uint4 *>(p.prepared) + int64_t(token - line) * chunks;
    const auto place = [&](int chunk) { return tile + (int64_t(chunk / 8) * p.tile_tokens + line) * 8 + (chunk ^ line) % 8; };
    wait_for_inputs();

    Chunk kept[KEPT], extra;
    float peak = 0;
    QGEN_UNROLL for (int i = 0; i < KEPT; i++) kept[i].load(p, from, threadIdx.x + i * blockDim.x);
    QGEN_UNROLL for (int i = 0; i < KEPT; i++) peak = kept[i].peak(p.type, peak);
    QGEN_ROLLED for (int chunk = threadIdx.x + KEPT * blockDim.x; chunk < chunks; chunk += blockDim.x) {
        extra.load(p, from, chunk);
        peak = extra.peak(p.type, peak);
    }
    const float gain = gain_for(peak_of_block(peak));
    if (threadIdx.x == 0) p.token_scales[token] = inverse_of_power(gain);

    QGEN_UNROLL for (int i = 0; i < KEPT; i++)
        if (const int chunk = threadIdx.x + i * blockDim.x; chunk < chunks) *place(chunk) = kept[i].scaled(p.type, gain);
    QGEN_ROLLED for (int chunk = threadIdx.x + KEPT * blockDim.x; chunk < chunks; chunk += blockDim.x) {
        extra.load(p, from, chunk);
        *place(chunk) = extra.scaled(p.type, gain);
    }
}

}  // namespace qgen
