// MMVQ that also adds up a token's experts. A thread block owns a few strips of one token's result, and each of the
// token's experts has an equal number of its splits, so adding the splits adds the experts.
//
// Shared memory is laid out as in mmvq.cuh, with a quantized input for each expert.
#pragma once
#include "mmvq.cuh"

namespace qgen {

// To the warp's own results, which are its expert's first split.
QGEN_DEVICE void add_bias(const Product &p, const MmvqWork &work, int expert, float factor, float *results) {
    const int end = smaller(TILE_ROWS * work.strips.end, p.rows);
    sync_warp();
    QGEN_ROLLED for (int row = TILE_ROWS * work.strips.begin + lane_index(); row < end; row += 32) {
        const int strip = row / TILE_ROWS - work.block_strips.begin;
        results[(strip * p.splits + work.split) * TILE_ROWS + row % TILE_ROWS] +=
            factor * load_one(p.type_of(p.bias_type), p.bias, index_in(p, 0, expert, row));
    }
}

template <class F, class Columns, class Ring> QGEN_DEVICE void mixed_mmvq(const Product &p) {
    static_assert(Columns::TOKENS == 1);
    if (!p.late) let_next_kernel_start();
    const MmvqWork work(p, blockIdx.x);
    const int token = p.shares.quotient(blockIdx.x), slot = p.expert_splits.quotient(work.split);
    const int pair = token * p.top_k + slot, input_bytes = p.panels() * Columns::SHARED_BYTES_A_BLOCK;
    const Range panels = Range{0, p.panels()}.part(p.expert_splits.remainder(work.split), p.expert_splits);
    uint8_t *rings = shared_memory() + F::SHARED_TABLE_BYTES, *quantized = rings + mmvq_warps(p) * Ring::BYTES;
    float *results = reinterpret_cast<float *>(quantized + p.top_k * input_bytes);
    const uint32_t *table = TableCopy<F>(32 * mmvq_warps(p)).finish(shared_memory());

    // An id that names no expert reads the first, with no panels and a factor of 0 or NaN.
    if (!p.ids_are_settled) wait_for_inputs();
    const int64_t id = p.ids_are_settled ? int32_t(load4_past_l1(p.ids + 4 * pair)) : id_of(p, pair);
    const bool exists = shuffle(int(names_expert(p, id)), 0);
    const int expert = shuffle(exists ? int(id) : 0, 0);
    Columns columns(p, TokenTile(pair, 1, expert), quantized + slot * input_bytes);
    Ring ring(rings + work.warp * Ring::BYTES, p, expert, exists ? work.strips : Range{}, panels);
    ring.fill_up();
    prefetch_row_gains<F>(p, expert, work.strips);
    if (p.bias) prefetch_rows(p, p.bias, p.bias_type, index_in(p, 0, expert, TILE_ROWS * work.block_strips.begin));
    columns.aim(p, {panels.begin + work.team, panels.end}, p.teams);
    wait_when_ready();

    const float factor = exists ? load_one(p.type_of(p.mix_type), p.mix, pair) : unrouted_value(id);
    columns.round_plain(p, p.expert_splits.quotient(p.panels() + p.expert_splits - 1), [] {});
    sync_threads();
    const TokenTile tile(token, 1, expert);
    prefetch_addends<1>(p, tile, work.block_strips);
    multiply_strips<F>(p, work, exists ? panels : Range{}, expert, columns, ring, table, results, factor);
    if (p.bias && exists && panels.begin == 0) add_bias(p, work, expert, factor, results);
    add_own_splits<1>(p, tile, results, work.block_strips, [&](int, int row, SplitSums<1> sum_of) {
        Residual residual;
        residual.fetch(p, token, row);
        store_result(p, token, row, sum_of(0), residual);
    });
}

}  // namespace qgen
