// Quantizes tokens for the int8 kernels. A thread block fills one PreparedBlock, with a warp for each token.
#pragma once
#include "int8.cuh"

namespace qgen {

template <int GROUP> QGEN_DEVICE void prepare_int8(const Product &p) {
    using S = Slots<GROUP>;
    let_next_kernel_start();
    const int column = warp_index(), group = quad_index(), t = place_in_quad();
    const int block = blockIdx.x % p.blocks(), token = blockIdx.x / p.blocks() * 8 + column;
    PreparedBlock &to = reinterpret_cast<PreparedBlock *>(p.prepared)[blockIdx.x];
    wait_for_inputs();
    if (token >= p.tokens) return;

    EightValues raw;
    raw.load(p, token, TILE_COLUMNS * block + 8 * lane_index());
    const Quantized q = quantize(p.type, raw);
    const float sum = group_sum<GROUP>(q);
    to.levels[group / 2][4 * column + t][group % 2] = q.levels;
    if (t == 0) to.scales[group / 2][column / 2][group % 2][column % 2] = q.scale;
    if (t % (GROUP / 8) == 0) to.sums[4 * column + S::owner_of(group, S::own_part())][S::slot_of(group)] = sum;
}

}  // namespace qgen
