// Adds up the splits that mmq.slang has left, undoes the gains, and finishes. A thread takes 4 rows of a token (y).
#pragma once
#include "operators.slang"
#include "token_tiles.slang"

QGEN_DEVICE float4 sums_of(uint expert, uint place, uint strip, uint row) {
    float4 sum = 0;
    [unroll(4)] for (uint split = 0; split < p.splits.value; split++)
        sum += asfloat(load16(partials_of(split, place) + 4 * (TILE_ROWS * strip + row)));
    const Address scales = row_scales_of(expert, strip, row);
    const float4 low = asfloat(load16(scales)), high = asfloat(load16(scales + 16));
    sum *= float4(inverse_of_power(low.y), inverse_of_power(low.w), inverse_of_power(high.y), inverse_of_power(high.w));
    return sum * float4(low.xz, high.xz) * asfloat(load4(p.scratch + p.token_scales_at + 4 * place));
}

void add_splits() {
    const uint row = 4 * (workgroup().x * THREADS + thread_index()), token = workgroup().y;
    const int place = place_of(token);
    if (row >= p.rows || place < 0) return;
    uint expert = 0;
    if (p.ids != 0) expert = uint(id_of(token));
    const uint strip = row / TILE_ROWS << gated();
    float4 sums = sums_of(expert, place, strip, row % TILE_ROWS), gates = 0;
    if (gated() != 0) gates = sums_of(expert, place, strip + 1, row % TILE_ROWS);
    if (p.is_plain != 0 && type_of(p.y_type) == FLOAT32) {
        store16(p.y + 4 * index_in(p.y_gap, token, row), asuint(sums));
        return;
    }
    QGEN_ROLLED for (uint own = row; own < min(row + 4, p.rows); own++) {
        finish(expert, token, own, float2(sums.x, gates.x));
        sums = sums.yzwx;
        gates = gates.yzwx;
    }
}
QGEN_SHADER(add_splits)
