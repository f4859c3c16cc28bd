// Finds, once for each row, the power of two that brings its scales to the top of f16's range. A warp takes a strip.
#pragma once
#include "slots.cuh"

namespace qgen {

// The f16 kernel reads a byte as a subnormal, which is the byte times this.
constexpr float SUBNORMAL_UNIT = 0x1p-24f;

template <class F> QGEN_DEVICE void row_gains(const Product &p) {
    const int64_t strip = thread_in_grid() / 32;
    wait_for_inputs();
    if (strip >= p.strips()) return;
    float peaks[2] = {};
    for (int panel = 0; panel < p.panels(); panel++) {
        typename F::Tile w;
        F::load(w, p.weights.tiles + (strip * p.panels() + panel) * F::TILE_BYTES, lane_index());
        GroupValues<F> values;
        values.decode(w);
        QGEN_UNROLL for (int half = 0; half < 2; half++)
            QGEN_UNROLL for (int slot = 0; slot < Slots<F::GROUP>::COUNT; slot++) {
                peaks[half] = larger_magnitude(peaks[half], values.scales[half][slot] * (1.f / F::MULTIPLIER));
                peaks[half] = larger_magnitude(peaks[half], values.offsets[half][slot] * SUBNORMAL_UNIT);
            }
    }
    QGEN_UNROLL for (int half = 0; half < 2; half++) {
        float peak = larger_magnitude(peaks[half], shuffle_xor(peaks[half], 1));
        peak = larger_magnitude(peak, shuffle_xor(peak, 2));
        if (place_in_quad() == 0) p.weights.row_scales[strip * TILE_ROWS + 8 * half + quad_index()].y = gain_for(peak);
    }
}

}  // namespace qgen
