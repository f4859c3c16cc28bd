// Tiles to y[rows][columns], a warp for each tile. In float32 the bits are those of the NumPy reference.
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
    const uint32_t *table = stage_table<F>(shared_memory());
    sync_block();
    wait_for_inputs();
    const int64_t tile = thread_in_grid() / 32;
    const int strip = int(tile / p.blocks()), block = int(tile % p.blocks());
    if (strip >= p.strips()) return;

    typename F::Tile w;
    F::load(w, p.tiles + tile * F::TILE_BYTES, lane_index());
    GroupValues<F> values;
    values.decode(w, row_factors<F>(p, strip));
    QGEN_UNROLL for (int half = 0; half < 2; half++) {
        uint2 levels[8];
        float scales[8], offsets[8];
        QGEN_UNROLL for (int group = 0; group < 8; group++) {
            levels[group] = F::levels(w, group, half, table);
            scales[group] = S::fetch(values.scales[half], group, S::own_part());
            offsets[group] = F::HAS_OFFSET ? S::fetch(values.offsets[half], group, S::own_part()) : 0;
        }
        const int row = TILE_ROWS * strip + 8 * half + quad_index();
        QGEN_UNROLL for (int i = 0; i < 16; i++) {
            const uint32_t bytes = i % 2 ? levels[i / 2].y : levels[i / 2].x;
            float v[4];
            QGEN_UNROLL for (int byte = 0; byte < 4; byte++) v[byte] = weight_of<F>(bytes, byte, scales[i / 2], offsets[i / 2]);
            const int column = TILE_COLUMNS * block + i / 2 * 32 + 8 * place_in_quad() + i % 2 * 4;
            if (row < p.rows && column < p.columns) store_aligned_four(p, int64_t(row) * p.columns + column, {v[0], v[1], v[2], v[3]});
        }
    }
}

}  // namespace qgen
