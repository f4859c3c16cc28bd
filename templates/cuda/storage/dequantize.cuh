// Rows of the weights to y[tokens][columns]: the rows that the ids name, or all of them. An id that names none gives
// NaN. A quad takes one panel of one row. In float32 the bits are those of the NumPy reference.
#pragma once
#include "slots.cuh"
#include "values.cuh"

namespace qgen {

template <class F> QGEN_DEVICE float weight_of(uint32_t bytes, int byte, float scale, float offset) {
    const int multiple = F::SIGNED ? int8_t(bytes >> 8 * byte) : int(uint8_t(bytes >> 8 * byte));
    const float scaled = scale * float(multiple / F::MULTIPLIER);
    return F::HAS_OFFSET ? scaled + offset : scaled;
}

template <class F> QGEN_DEVICE void dequantize(const Product &p) {
    using S = Slots<F::GROUP>;
    const uint32_t *table = TableCopy<F>().finish(shared_memory());
    sync_threads();
    wait_for_inputs();
    let_next_kernel_start();  // no sooner: a step begins here, and its kernels read the sequences before they wait
    const int64_t warp = thread_in_grid() / 32, token = warp / p.panels() * 8 + quad_index();
    const int panel = int(warp % p.panels());
    const int64_t id = token >= p.tokens ? 0 : p.ids ? id_of(p, token) : token;
    const bool exists = uint64_t(id) < uint64_t(p.rows);
    const int row = exists ? int(id) : 0, half = row / 8 % 2;

    typename F::Tile w;
    F::load(w, p.weights.tiles + (int64_t(row / TILE_ROWS) * p.panels() + panel) * F::TILE_BYTES,
            row % 8 * 4 + place_in_quad());
    const float factor = F::HAS_ROW_FACTOR ? as_float(load4(p.weights.row_scales + row)) : 1;
    GroupValues<F> values;
    values.decode(w, {factor, factor});
    float scales[S::COUNT], offsets[S::COUNT];
    QGEN_UNROLL for (int slot = 0; slot < S::COUNT; slot++) {
        scales[slot] = !exists ? not_a_number() : half ? values.scales[1][slot] : values.scales[0][slot];
        offsets[slot] = half ? values.offsets[1][slot] : values.offsets[0][slot];
    }
    QGEN_UNROLL for (int group = 0; group < 8; group++) {
        const uint2 row0 = F::levels(w, group, 0, table), row8 = F::levels(w, group, 1, table),
                    levels = half ? row8 : row0;
        const float scale = S::fetch(scales, group, S::own_part());
        const float offset = F::HAS_OFFSET ? S::fetch(offsets, group, S::own_part()) : 0;
        const int column = TILE_COLUMNS * panel + 32 * group + 8 * place_in_quad();
        if (token >= p.tokens || column >= p.columns) continue;
        const auto four = [&](uint32_t bytes) {
            const auto weight = [&](int byte) { return weight_of<F>(bytes, byte, scale, offset); };
            return float4{weight(0), weight(1), weight(2), weight(3)};
        };
        store_aligned_eight(p.type, p.y, token * p.columns + column, four(levels.x), four(levels.y));
    }
}

}  // namespace qgen
