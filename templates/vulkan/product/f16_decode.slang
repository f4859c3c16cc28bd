// Turns a lane's part of a tile of int8 levels into f16: each weight times its row's gain. It needs UNSIGNED_BYTES.
#pragma once
#include "decoder.slang"

static const uint BIAS = 0x64006400;  // a byte in its low bits makes the f16 1024 + byte
static const int LOWEST = F.SIGNED ? -128 : 0;  // what the byte 0 stands for

QGEN_DEVICE half2 as_halves(uint pair) { return bit_cast<half2>(pair); }

struct HalfTile {
    F.Tile w;
    uint scales[SLOTS], offsets[SLOTS], zeros[SLOTS];  // rows g and g + 8, side by side

    [mutating] QGEN_DEVICE void take(F.Tile tile, float2 gains) {
        w = tile;
        QGEN_UNROLL for (int slot = 0; slot < SLOTS; slot++) {
            const float2 step = float2(F.scale(w, slot, 0), F.scale(w, slot, 1)) * (1.0 / F.MULTIPLIER);
            float2 offset = float2(F.offset(w, slot, 0), F.offset(w, slot, 1));
            // Where an offset cancels most of scale * level, rounding both to f16 would leave mostly noise. So the
            // bytes are counted from the one whose weight is nearest to zero, and the offset shrinks to that weight.
            uint2 zero = -LOWEST;
            if (F.CANCELS) {
                zero = uint2(clamp(select(step == 0, 0.0, 0.5 - LOWEST - offset / step), 0, 255));
                offset = fma(float2(int2(zero) + LOWEST), step, offset);
            }
            zeros[slot] = BIAS | zero.x | zero.y << 16;
            scales[slot] = to_f16x2(step * gains);
            offsets[slot] = to_f16x2(offset * gains);
        }
    }

    QGEN_STATIC half2 fetch(uint slots[SLOTS], int group) {
        const uint owner = owner_of_group(group, PARTS == 1 ? 0 : WaveGetLaneIndex() % 4 / 2, PARTS);
        return as_halves(shuffle_among(4, slots[slot_of_group(group, PARTS)], owner));
    }

    // For each half, the lane's 8 weights of a 32-group as the words (0, 2), (1, 3), (4, 6) and (5, 7).
    QGEN_DEVICE void decode(int group, Table table, out half2 words[2][4]) {
        const half2 scale = fetch(scales, group), offset = F.HAS_OFFSET ? fetch(offsets, group) : half2(0);
        const half2 zero = F.CANCELS ? fetch(zeros, group) : as_halves(zeros[0]);
        QGEN_UNROLL for (int row_half = 0; row_half < 2; row_half++) {
            const uint2 bytes = F.levels(w, group, row_half, table);
            QGEN_UNROLL for (int i = 0; i < 4; i++) {
                const half2 levels = as_halves(bytes[i / 2] >> i % 2 * 8 & 0x00ff00ff | BIAS) - zero[row_half];
                words[row_half][i] = F.HAS_OFFSET ? fma(levels, half2(scale[row_half]), half2(offset[row_half]))
                                                  : levels * scale[row_half];
            }
        }
    }
};
