// Finds, once for each row, the power of two with which any byte times the row's scales, and its offsets, fit in f16.
// With float levels, the row's weights fit. 32 threads take a strip.
#pragma once
#include "decoder.slang"
#include "product.slang"
#if FLOAT_LEVELS
#include "floats.slang"

// The largest of this lane's terms in a row, as float_decode.slang computes them.
QGEN_DEVICE uint peak_of_floats(F.Tile w, int row_half) {
    RowValues row = {};
    row.take(w, row_half);
    uint peak = 0;
    QGEN_UNROLL for (int group = 0; group < 8; group++) {
        const float scale = row.scale(group), level = asfloat(peak_bits(exact_levels(w, group, row_half)));
        const uint weight = size_bits(abs(scale) * level + abs(row.offset(group)));
        peak = max(peak, max(weight, size_bits(scale * F.HALF_UNIT)));
    }
    return peak;
}
#endif

// F.halves may give a number for a level that is none, so the gain takes that to the row's results.
QGEN_DEVICE float gain_of_row(uint peak) {
    return F.FLOATS && peak >= 0x7f800000 ? not_a_number() : gain_for(asfloat(peak));
}

void row_gains() {
    const uint strip = (workgroup().x * THREADS + thread_index()) / 32, lane = thread_index() % 32;
    if (strip >= strips()) return;
    uint peaks[2] = {0, 0};
    for (uint panel = 0; panel < panels(); panel++) {
        F.Tile w = {};
        F.load(w, tiles_of(0, strip, F.TILE_BYTES) + panel * F.TILE_BYTES, lane);
#if FLOAT_LEVELS
        QGEN_UNROLL for (int i = 0; i < 2; i++) peaks[i] = max(peaks[i], peak_of_floats(w, i));
#else
        QGEN_UNROLL for (int i = 0; i < 2 * SLOTS; i++) {
            const float scale = F.scale(w, i / 2, i % 2) * (256.0 / F.MULTIPLIER),
                        offset = 2 * F.offset(w, i / 2, i % 2);
            peaks[i % 2] = max(peaks[i % 2], max(size_bits(scale), size_bits(offset)));
        }
#endif
    }
    QGEN_UNROLL for (int row_half = 0; row_half < 2; row_half++) {
        uint peak = max(peaks[row_half], shuffle_xor(peaks[row_half], 1));
        peak = max(peak, shuffle_xor(peak, 2));
        if (lane % 4 == 0)
            store4(row_scales_of(0, strip, 8 * row_half + lane / 4) + 4, asuint(gain_of_row(peak)));
    }
}
QGEN_SHADER(row_gains)
