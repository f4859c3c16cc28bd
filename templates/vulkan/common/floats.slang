// Eight float levels at once: those of a lane's 32-group in row g + 8 * half.
#pragma once
#include "decoder.slang"
#include "product.slang"

QGEN_DEVICE Eight exact_levels(F.Tile w, int group, int row_half) {
    Eight v = {};
    QGEN_UNROLL for (int i = 0; i < 4; i++) {
        v.low[i] = F.exact_level(w, group, row_half, i);
        v.high[i] = F.exact_level(w, group, row_half, 4 + i);
    }
    return v;
}

// The levels that a product takes, over LEVEL_UNIT. Only finite ones are right, which row_gains.slang makes up for.
static const float LEVEL_UNIT = F.HAS_HALVES ? F.HALF_UNIT : 1;
QGEN_DEVICE Eight quick_levels(F.Tile w, int group, int row_half, Table table) {
#if HALF_LEVELS
    return from_halves(F.halves(w, group, row_half, table));
#else
    return exact_levels(w, group, row_half);
#endif
}

// In a fixed order, which a driver's own dot product need not keep.
QGEN_DEVICE float add_products(Eight a, Eight b, float start) {
    float sum = start;
    QGEN_UNROLL for (int i = 0; i < 4; i++) sum = fma(a.high[i], b.high[i], fma(a.low[i], b.low[i], sum));
    return sum;
}

// The scale or the offset of this lane's weights in a 32-group, from the lane of its quad that has decoded it.
QGEN_DEVICE uint from_owner(uint slots[SLOTS], int group) {
    const uint owner = owner_of_group(group, PARTS == 1 ? 0 : WaveGetLaneIndex() % 4 / 2, PARTS);
    return shuffle_among(4, slots[slot_of_group(group, PARTS)], owner);
}

// The scales and the offsets of one row, as this lane decodes them for its quad.
struct RowValues {
    uint scales[SLOTS], offsets[SLOTS];

    [mutating] QGEN_DEVICE void take(F.Tile w, int row_half) {
        QGEN_UNROLL for (int slot = 0; slot < SLOTS; slot++) {
            scales[slot] = asuint(F.scale(w, slot, row_half));
            offsets[slot] = asuint(F.offset(w, slot, row_half));
        }
    }

    QGEN_DEVICE float scale(int group) { return asfloat(from_owner(scales, group)); }
    QGEN_DEVICE float offset(int group) { return F.HAS_OFFSET ? asfloat(from_owner(offsets, group)) : 0; }
};
