// Finds, once for each row, the power of two with which any byte times the row's scales, and its offsets, fit in f16.
// 32 threads take a strip.
#pragma once
#include "decoder.slang"
#include "product.slang"

void row_gains() {
    const uint strip = (workgroup().x * THREADS + thread_index()) / 32, lane = thread_index() % 32;
    if (strip >= strips()) return;
    uint peaks[2] = {0, 0};
    for (uint panel = 0; panel < panels(); panel++) {
        F.Tile w = {};
        F.load(w, tiles_of(0, strip, F.TILE_BYTES) + panel * F.TILE_BYTES, lane);
        QGEN_UNROLL for (int i = 0; i < 2 * SLOTS; i++) {
            const float scale = F.scale(w, i / 2, i % 2) * (256.0 / F.MULTIPLIER),
                        offset = 2 * F.offset(w, i / 2, i % 2);
            peaks[i % 2] = max(peaks[i % 2], max(size_bits(scale), size_bits(offset)));
        }
    }
    QGEN_UNROLL for (int row_half = 0; row_half < 2; row_half++) {
        uint peak = max(peaks[row_half], shuffle_xor(peaks[row_half], 1));
        peak = max(peak, shuffle_xor(peak, 2));
        if (lane % 4 == 0)
            store4(row_scales_of(0, strip, 8 * row_half + lane / 4) + 4, asuint(gain_for(asfloat(peak))));
    }
}
QGEN_SHADER(row_gains)
