// The part of the product that one thread block of an MMQ kernel computes, and how it is written out.
#pragma once
#include "values.cuh"

namespace qgen {

template <int TOKENS, int STRIPS> struct OutputTile {
    static constexpr int ROWS = TILE_ROWS * STRIPS;
    static constexpr int PITCH = ROWS + 4;  // the four lanes of a quad then write to different banks

    int first_token, first_strip, split;
    Range blocks;

    // Neighbouring blocks share weights, so that L2 reads them from memory once.
    QGEN_DEVICE explicit OutputTile(const Product &p) {
        const uint32_t token_tiles = divide_up(p.tokens, TOKENS);
        first_token = blockIdx.x % token_tiles * TOKENS;
        split = blockIdx.x / token_tiles % p.splits;
        first_strip = blockIdx.x / token_tiles / p.splits * STRIPS;
        blocks = Range{0, p.blocks()}.part(split, p.splits);
    }

    // Puts an mma's result, for one strip and 8 tokens, in shared memory as [token][row].
    QGEN_STATIC void stage(float *staged, int strip, int token, float4 c) {
        float *to = staged + (token + 2 * place_in_quad()) * PITCH + TILE_ROWS * strip + quad_index();
        to[0] = c.x, to[PITCH] = c.y, to[8] = c.z, to[PITCH + 8] = c.w;
    }

    // Writes the staged tile in whole lines: to y, or to this split's partial sums.
    QGEN_DEVICE void write(const Product &p, const float *staged) const {
        const int count = smaller(TOKENS, p.tokens - first_token) * (ROWS / 4), all_rows = TILE_ROWS * p.strips();
        for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
            const int line = i / (ROWS / 4), at = i % (ROWS / 4) * 4, row = TILE_ROWS * first_strip + at;
            const float4 v = *reinterpret_cast<const float4 *>(staged + line * PITCH + at);
            const int64_t token = first_token + line;
            if (p.splits == 1) store_four(p, token, row, v);
            else if (row < all_rows) *reinterpret_cast<float4 *>(p.partials + (int64_t(split) * p.tokens + token) * all_rows + row) = v;
        }
    }
};

}  // namespace qgen
