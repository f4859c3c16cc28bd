// Quantizes tokens for the int8 kernels. A thread block takes one panel of 8 tokens, with a warp for each.
#pragma once
#include "int8.cuh"
#include "token_tiles.cuh"

namespace qgen {

template <int GROUP> QGEN_DEVICE void prepare_int8(const Product &p) {
    using S = Slots<GROUP>;
    let_next_kernel_start();
    const int group = quad_index(), t = place_in_quad();
    const int panel = blockIdx.x % p.panels(), token = blockIdx.x / p.panels() * 8 + warp_index();
    const int first_column = TILE_COLUMNS * panel + 8 * lane_index();
    const uint8_t *input = input_of(p, token);
    if (token < p.tokens && first_column < p.columns) prefetch_to_l2(input + first_column * type_bytes(p.type));
    wait_for_inputs();
    if (token >= p.tokens) return;

    EightValues raw;
    raw.load(p, input, first_column);
    const int place = place_of(p, token), column = place % 8;
    if (place < 0) return;
    const Quantized q = quantize(p.type, raw);
    const float sum = group_sum<GROUP>(q);
    PreparedPanel &to = p.in_scratch<PreparedPanel>(0)[int64_t(place / 8) * p.panels() + panel];
    to.levels[group / 2][4 * column + t][group % 2] = q.levels;
    if (t == 0) to.scales[group / 2][column / 2][group % 2][column % 2] = q.scale;
    if (t % (GROUP / 8) == 0) to.sums[4 * column + S::owner_of(group, S::own_part())][S::slot_of(group)] = sum;
}

}  // namespace qgen
