// Rows of the weights to y[tokens][columns]: the rows that the ids name, or all of them. An id that names none gives
// NaN. A quad takes one panel (y) of one row. In float32 the bits are those of the NumPy reference.
#pragma once
#define EXACT_QUOTIENTS 1
#include "decoder.slang"
#include "product.slang"
#if FLOAT_LEVELS
#include "floats.slang"
#endif
#if HADAMARD
#include "hadamard.slang"
#endif

// The value of a group that this lane's weights lie in, from the lane of the quad that has decoded it.
QGEN_DEVICE float fetch(float2 slots[SLOTS], int group, uint row_half) {
    const uint owner = owner_of_group(group, PARTS == 1 ? 0 : thread_index() % 4 / 2, PARTS);
    const float2 own = slots[slot_of_group(group, PARTS)];
    return asfloat(shuffle_among(4, asuint(row_half != 0 ? own.y : own.x), owner));
}

#if FLOAT_LEVELS
QGEN_DEVICE Eight levels_in(F.Tile w, int group, uint row_half, Table table) {
    const Eight upper = exact_levels(w, group, 0), lower = exact_levels(w, group, 1);
    return {select(row_half != 0, lower.low, upper.low), select(row_half != 0, lower.high, upper.high)};
}
#else
QGEN_DEVICE uint2 bytes_in(F.Tile w, int group, uint row_half, Table table) {
    return select(row_half != 0, F.levels(w, group, 1, table), F.levels(w, group, 0, table));
}

QGEN_DEVICE int4 multiples_in(uint word) {
    return (int4(uint4(word) << uint4(24, 16, 8, 0)) >> 24) + (F.SIGNED ? 0 : 128);
}

QGEN_DEVICE Eight levels_in(F.Tile w, int group, uint row_half, Table table) {
    const uint2 bytes = bytes_in(w, group, row_half, table);
    return {float4(multiples_in(bytes.x) / F.MULTIPLIER), float4(multiples_in(bytes.y) / F.MULTIPLIER)};
}
#endif

#if HADAMARD
// A quad rotates one run of 32-groups.
QGEN_DEVICE void rotate_exactly(inout Eight v[HADAMARD / 32]) {
    QGEN_UNROLL for (int n = 0; n < HADAMARD / 32; n++) v[n] = within_threads(v[n], 4);
    QGEN_UNROLL for (int apart = 1; apart < HADAMARD / 32; apart *= 2) {
        const Eight before[HADAMARD / 32] = v;
        QGEN_UNROLL for (int n = 0; n < HADAMARD / 32; n++)
            v[n] = butterfly(before[n], before[n ^ apart], (n & apart) != 0);
    }
    QGEN_UNROLL for (int n = 0; n < HADAMARD / 32; n++) v[n] = times(v[n], rotation_factor(HADAMARD));
}
#endif

QGEN_DEVICE void store_four(int64_t index, float4 v) {
    if (p.type == FLOAT32)
        store16(p.y + 4 * index, asuint(v));
    else
        store8(p.y + 2 * index, uint2(narrow(p.type, v.x) | narrow(p.type, v.y) << 16,
                                      narrow(p.type, v.z) | narrow(p.type, v.w) << 16));
}

void dequantize() {
    const Table table = stage_table();
    const uint token = (workgroup().x * THREADS + thread_index()) / 4, panel = workgroup().y, t = thread_index() % 4;
    if (token >= p.tokens) return;
    int64_t id = token;
    if (p.ids != 0) id = id_of(token);
    const bool exists = uint64_t(id) < uint64_t(p.rows);
    const uint row = exists ? uint(id) : 0, strip = row / TILE_ROWS, row_half = row / 8 % 2;

    F.Tile w = {};
    F.load(w, tiles_of(0, strip, F.TILE_BYTES) + panel * F.TILE_BYTES, row % 8 * 4 + t);
    const float factor = asfloat(load4(row_scales_of(0, strip, row % TILE_ROWS)));
    float2 scales[SLOTS], offsets[SLOTS];
    QGEN_UNROLL for (int slot = 0; slot < SLOTS; slot++) {
        scales[slot] =
            exists ? float2(F.scale(w, slot, 0, factor), F.scale(w, slot, 1, factor)) : float2(not_a_number());
        offsets[slot] = float2(F.offset(w, slot, 0), F.offset(w, slot, 1));
    }
#if FLOAT_LEVELS || HADAMARD
    static const int GROUPS = (F.ROTATION + 31) / 32;  // that are decoded together
    QGEN_UNROLL for (int first = 0; first < 8; first += GROUPS) {
        Eight weights[GROUPS];
        QGEN_UNROLL for (int n = 0; n < GROUPS; n++) {
            weights[n] = times(levels_in(w, first + n, row_half, table), fetch(scales, first + n, row_half));
            if (F.HAS_OFFSET) {
                const float offset = fetch(offsets, first + n, row_half);
                weights[n] = {weights[n].low + offset, weights[n].high + offset};
            }
        }
#if HADAMARD
        rotate_exactly(weights);
#endif
        QGEN_INNER for (int n = 0; n < 2 * GROUPS; n++) {
            const uint column = TILE_COLUMNS * panel + 32 * (first + n / 2) + 8 * t + n % 2 * 4;
            const float4 v = n % 2 != 0 ? weights[n / 2].high : weights[n / 2].low;
            if (column < p.columns) store_four(int64_t(token) * p.columns + column, v);
        }
    }
#else
    uint2 levels[8];
    float2 values[8];
    QGEN_UNROLL for (int group = 0; group < 8; group++) {
        levels[group] = bytes_in(w, group, row_half, table);
        values[group] = float2(fetch(scales, group, row_half), F.HAS_OFFSET ? fetch(offsets, group, row_half) : 0);
    }
    QGEN_INNER for (uint i = 0; i < 16; i++) {
        const uint column = TILE_COLUMNS * panel + i / 2 * 32 + 8 * t + i % 2 * 4;
        if (column >= p.columns) break;
        const int4 multiples = multiples_in(i % 2 != 0 ? levels[i / 2].y : levels[i / 2].x);
        float4 v = values[i / 2].x * float4(multiples / F.MULTIPLIER);
        if (F.HAS_OFFSET) v += values[i / 2].y;
        store_four(int64_t(token) * p.columns + column, v);
    }
#endif
}
QGEN_SHADER(dequantize)
