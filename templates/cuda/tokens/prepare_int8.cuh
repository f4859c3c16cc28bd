// Quantizes tokens for the int8 kernels. A warp takes one panel of one token at a time.
#pragma once
#include "int8.cuh"
#include "norm.cuh"
#include "token_tiles.cuh"

namespace qgen {

template <int GROUP> QGEN_DEVICE void store_prepared(const Product &p, int place, int panel, const Quantized &q) {
    using S = Slots<GROUP>;
    const int group = quad_index(), t = place_in_quad(), column = place % 8;
    const float sum = group_sum<GROUP>(q);
    PreparedPanel &to = p.in_scratch<PreparedPanel>(0)[int64_t(place / 8) * p.panels() + panel];
    to.levels[group / 2][4 * column + t][group % 2] = q.levels;
    if (t == 0) to.scales[group / 2][column / 2][group % 2][column % 2] = q.scale;
    if (t % (GROUP / 8) == 0) to.sums[4 * column + S::owner_of(group, S::own_part())][S::slot_of(group)] = sum;
}

// A thread block takes one panel of 8 tokens.
template <int GROUP> QGEN_DEVICE void prepare_int8(const Product &p) {
    let_next_kernel_start();
    const int panel = blockIdx.x % p.panels(), token = blockIdx.x / p.panels() * 8 + warp_index();
    const int first_column = TILE_COLUMNS * panel + 8 * lane_index();
    const uint8_t *input = input_of(p, token);
    if (token < p.tokens && first_column < p.columns) prefetch_to_l2(input + first_column * type_bytes(p.type));
    wait_for_inputs();
    if (token >= p.tokens) return;

    EightValues raw;
    raw.load(p, input, first_column);
    if (const int place = place_of(p, token); place >= 0) store_prepared<GROUP>(p, place, panel, quantize(p.type, raw));
}

// With a norm, a thread block takes a token. Shared memory: a float for each panel.
template <int GROUP> QGEN_DEVICE void prepare_normed_int8(const Product &p) {
    const auto squares = [](int panel) -> float & { return reinterpret_cast<float *>(shared_memory())[panel]; };
    let_next_kernel_start();
    prefetch_gains(p);
    wait_for_inputs();

    NormedToken<2> token;
    token.load(p, input_of(p, blockIdx.x));
    const int place = place_of(p, blockIdx.x);
    if (place < 0) return;
    token.measure(p, squares);
    sync_threads();
    token.apply(p, squares, [&](int panel, const float (&v)[8]) { store_prepared<GROUP>(p, place, panel, quantize(v)); });
}

}  // namespace qgen
