// Finds, once for each row, the power of two that brings its scales to the top of f16's range. A warp takes a strip.
#pragma once
#include "slots.cuh"
#include "values.cuh"

namespace qgen {

// The f16 kernel reads a byte as a subnormal, which is the byte times this.
constexpr float SUBNORMAL_UNIT = 0x1p-24f;

// The largest of this lane's terms in a row, as FloatDecoder computes them.
template <class F> QGEN_DEVICE float peak_of_floats(const typename F::Tile &w, const GroupValues<F> &values, int half) {
    using S = Slots<F::GROUP>;
    float peak = 0;
    QGEN_UNROLL for (int group = 0; group < 8; group++) {
        const float scale = S::fetch(values.scales[half], group, S::own_part());
        const float offset = F::HAS_OFFSET ? S::fetch(values.offsets[half], group, S::own_part()) : 0;
        if (F::HAS_HALVES) peak = larger_magnitude(peak, scale * F::HALF_UNIT);
        QGEN_UNROLL for (int i = 0; i < 8; i++)
            peak = larger_magnitude(peak, magnitude(scale * F::exact_level(w, group, half, i)) + magnitude(offset));
    }
    return peak;
}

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
        QGEN_UNROLL for (int half = 0; half < 2; half++) {
            if constexpr (F::FLOATS) peaks[half] = larger_magnitude(peaks[half], peak_of_floats(w, values, half));
            QGEN_UNROLL for (int slot = 0; slot < Slots<F::GROUP>::COUNT && !F::FLOATS; slot++) {
                peaks[half] = larger_magnitude(peaks[half], values.scales[half][slot] * (1.f / F::MULTIPLIER));
                peaks[half] = larger_magnitude(peaks[half], values.offsets[half][slot] * SUBNORMAL_UNIT);
            }
        }
    }
    QGEN_UNROLL for (int half = 0; half < 2; half++) {
        float peak = larger_magnitude(peaks[half], shuffle_xor(peaks[half], 1));
        peak = larger_magnitude(peak, shuffle_xor(peak, 2));
        // F::halves may give a number for a level that is none, so the gain takes that to the row's results.
        const float gain = !F::FLOATS || peak < infinity() ? gain_for(peak) : not_a_number();
        if (place_in_quad() == 0) p.weights.row_scales[strip * TILE_ROWS + 8 * half + quad_index()].y = gain;
    }
}

}  // namespace qgen
