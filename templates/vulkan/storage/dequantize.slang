// Rows of the weights to y[tokens][columns]: the rows that the ids name, or all of them. An id that names none gives
// NaN. A quad takes one panel (y) of one row. In float32 the bits are those of the NumPy reference.
#pragma once
#define EXACT_QUOTIENTS 1
#include "decoder.slang"
#include "product.slang"

// The value of a group that this lane's weights lie in, from the lane of the quad that has decoded it.
QGEN_DEVICE float fetch(float2 slots[SLOTS], int group, uint row_half) {
    const uint owner = owner_of_group(group, PARTS == 1 ? 0 : thread_index() % 4 / 2, PARTS);
    const float2 own = slots[slot_of_group(group, PARTS)];
    return asfloat(shuffle_among(4, asuint(row_half != 0 ? own.y : own.x), owner));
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
    uint2 levels[8];
    float2 values[8];
    QGEN_UNROLL for (int group = 0; group < 8; group++) {
        levels[group] = select(row_half != 0, F.levels(w, group, 1, table), F.levels(w, group, 0, table));
        values[group] = float2(fetch(scales, group, row_half), F.HAS_OFFSET ? fetch(offsets, group, row_half) : 0);
    }
    QGEN_INNER for (uint i = 0; i < 16; i++) {
        const uint column = TILE_COLUMNS * panel + i / 2 * 32 + 8 * t + i % 2 * 4;
        if (column >= p.columns) break;
        const uint4 bytes = uint4(i % 2 != 0 ? levels[i / 2].y : levels[i / 2].x) << uint4(24, 16, 8, 0);
        const int4 multiples = (int4(bytes) >> 24) + (F.SIGNED ? 0 : 128);
        float4 v = values[i / 2].x * float4(multiples / F.MULTIPLIER);
        if (F.HAS_OFFSET) v += values[i / 2].y;
        const int64_t index = int64_t(token) * p.columns + column;
        if (p.type == FLOAT32)
            store16(p.y + 4 * index, asuint(v));
        else
            store8(p.y + 2 * index, uint2(narrow(p.type, v.x) | narrow(p.type, v.y) << 16,
                                          narrow(p.type, v.z) | narrow(p.type, v.w) << 16));
    }
}
QGEN_SHADER(dequantize)
