// Turns a lane's part of a tile of float levels into f16: each weight times its row's gain.
#pragma once
#include "floats.slang"

struct HalfTile {
    F.Tile w;
#if HALF_LEVELS
    uint scales[SLOTS], offsets[SLOTS];  // rows g and g + 8, side by side

    [mutating] QGEN_DEVICE void take(F.Tile tile, float2 gains) {
        w = tile;
        QGEN_UNROLL for (int slot = 0; slot < SLOTS; slot++) {
            scales[slot] = to_f16x2(float2(F.scale(w, slot, 0), F.scale(w, slot, 1)) * F.HALF_UNIT * gains);
            offsets[slot] = to_f16x2(float2(F.offset(w, slot, 0), F.offset(w, slot, 1)) * gains);
        }
    }

    // For each half, the lane's 8 weights of a 32-group in their order.
    QGEN_DEVICE void decode(int group, Table table, out half2 words[2][4]) {
        const half2 scale = bit_cast<half2>(from_owner(scales, group));
        const half2 offset = F.HAS_OFFSET ? bit_cast<half2>(from_owner(offsets, group)) : half2(0);
        QGEN_UNROLL for (int row_half = 0; row_half < 2; row_half++) {
            const uint4 pairs = F.halves(w, group, row_half, table);
            QGEN_UNROLL for (int i = 0; i < 4; i++)
                words[row_half][i] = fma(bit_cast<half2>(pairs[i]), half2(scale[row_half]), half2(offset[row_half]));
        }
    }
#else
    RowValues rows[2];
    float2 row_gains;

    [mutating] QGEN_DEVICE void take(F.Tile tile, float2 gains) {
        w = tile;
        row_gains = gains;
        QGEN_UNROLL for (int row_half = 0; row_half < 2; row_half++) rows[row_half].take(w, row_half);
    }

    // The same, but each weight is computed in float32.
    QGEN_DEVICE void decode(int group, Table table, out half2 words[2][4]) {
        QGEN_UNROLL for (int row_half = 0; row_half < 2; row_half++) {
            const float4 scale = rows[row_half].scale(group), offset = rows[row_half].offset(group);
            const Eight levels = exact_levels(w, group, row_half);
            const Eight weights = {fma(levels.low, scale, offset), fma(levels.high, scale, offset)};
            const uint4 pairs = to_halves(times(weights, row_gains[row_half]));
            QGEN_UNROLL for (int i = 0; i < 4; i++) words[row_half][i] = bit_cast<half2>(pairs[i]);
        }
    }
#endif
};
