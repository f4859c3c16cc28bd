// Rows of the weights to y[tokens][columns]: the rows that the ids name, or all of them. An id that names none gives
// NaN. A quad takes one panel of one row. In float32 the bits are those of the NumPy reference.
#pragma once
#include "slots.cuh"
#include "values.cuh"

namespace qgen {

// This lane's 8 levels of a 32-group, in row g or g + 8.
template <class F>
QGEN_DEVICE void exact_levels(const typename F::Tile &w, int group, int half, const uint32_t *table, float (&v)[8]) {
    if constexpr (F::FLOATS) {
        QGEN_UNROLL for (int i = 0; i < 8; i++)
            v[i] = half ? F::exact_level(w, group, 1, i) : F::exact_level(w, group, 0, i);
    } else {
        const uint2 row0 = F::levels(w, group, 0, table), row8 = F::levels(w, group, 1, table),
                    levels = half ? row8 : row0;
        QGEN_UNROLL for (int i = 0; i < 8; i++) {
            const uint32_t byte = (i < 4 ? levels.x : levels.y) >> i % 4 * 8;
            v[i] = float((F::SIGNED ? int8_t(byte) : int(uint8_t(byte))) / F::MULTIPLIER);
        }
    }
}

// A quad rotates a run of SIZE weights by the steps of codegen/codec/rotation.py. Each lane has 8 of every 32.
template <int SIZE> QGEN_DEVICE void rotate_exactly(float (&v)[SIZE / 32][8]) {
    const auto each = [](auto visit) { QGEN_UNROLL for (int n = 0; n < SIZE / 4; n++) visit(n); };
    const auto at = [&](int n) -> float & { return v[n / 8][n % 8]; };
    const auto within_lane = [&](int apart) {
        each([&](int n) {
            if (n & apart) return;
            const float low = at(n), high = at(n + apart);
            at(n) = low + high, at(n + apart) = low - high;
        });
    };
    QGEN_UNROLL for (int apart = 1; apart < 8; apart *= 2) within_lane(apart);
    QGEN_UNROLL for (int apart = 1; apart < 4; apart *= 2)
        each([&](int n) { at(n) = shuffle_xor(at(n), apart) + (lane_index() & apart ? -at(n) : at(n)); });
    QGEN_UNROLL for (int apart = 8; apart < SIZE / 4; apart *= 2) within_lane(apart);
    each([&](int n) { at(n) *= rotation_factor(SIZE); });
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
    constexpr int GROUPS = (F::ROTATION + 31) / 32;  // that are decoded together
    QGEN_UNROLL for (int first = 0; first < 8; first += GROUPS) {
        float weights[GROUPS][8];
        QGEN_UNROLL for (int n = 0; n < GROUPS; n++) {
            exact_levels<F>(w, first + n, half, table, weights[n]);
            const float scale = S::fetch(scales, first + n, S::own_part());
            const float offset = F::HAS_OFFSET ? S::fetch(offsets, first + n, S::own_part()) : 0;
            QGEN_UNROLL for (float &weight : weights[n]) weight = F::HAS_OFFSET ? scale * weight + offset : scale * weight;
        }
        if constexpr (F::ROTATION > 1) rotate_exactly<F::ROTATION>(weights);
        QGEN_UNROLL for (int n = 0; n < GROUPS; n++) {
            const int column = TILE_COLUMNS * panel + 32 * (first + n) + 8 * place_in_quad();
            const float (&v)[8] = weights[n];
            if (token >= p.tokens || column >= p.columns) continue;
            store_aligned_eight(p.type, p.y, token * p.columns + column, {v[0], v[1], v[2], v[3]},
                                {v[4], v[5], v[6], v[7]});
        }
    }
}

}  // namespace qgen
