// Matrices of plain floats: routers, and an embedding or an output layer that is not quantized.
//
// A thread block multiplies DENSE_ROWS rows by a tile of tokens, with its warps taking the panels in turn. For a router,
// the last one of each tile to end then chooses the experts.
#pragma once
#include "norm.cuh"
#include "step_arguments.cuh"

namespace qgen {

constexpr int DENSE_ROWS = 8;

// Each quad ends with the warp's sum of one of the eight values: quad g with that of v[g].
QGEN_DEVICE float sums_of_warp(float (&v)[DENSE_ROWS]) {
    QGEN_UNROLL for (int count = DENSE_ROWS / 2; count; count /= 2) {
        const bool upper = lane_index() & 4 * count;
        QGEN_UNROLL for (int i = 0; i < count; i++)
            v[i] = (upper ? v[i + count] : v[i]) + shuffle_xor(upper ? v[i] : v[i + count], 4 * count);
    }
    v[0] += shuffle_xor(v[0], 1);
    return v[0] + shuffle_xor(v[0], 2);
}

// One warp's sums for one token. Shared memory holds [token][warp].
struct DenseSums {
    float rows[DENSE_ROWS], squares;
};

QGEN_DEVICE void multiply_dense(const Dense &d, Range tokens, int first_row) {
    DenseSums *sums = reinterpret_cast<DenseSums *>(shared_memory());
    const int warps = warp_count(), bytes = type_bytes(d.matrix_type);
    const auto row_of = [&](int i) { return d.matrix + int64_t(smaller(first_row + i, d.rows - 1)) * d.columns * bytes; };
    const auto input_of = [&](int token) { return d.x + int64_t(token) * d.columns * type_bytes(d.type); };
    QGEN_UNROLL for (int i = 0; i < DENSE_ROWS; i++)
        if (const int at = 128 * threadIdx.x; at < d.columns * bytes) prefetch_to_l2(row_of(i) + at);
    if (const int at = 128 * threadIdx.x; d.norm && at < d.columns * type_bytes(d.norm_type)) prefetch_to_l2(d.norm + at);
    wait_for_inputs();

    QGEN_ROLLED for (int first = warp_index() * TILE_COLUMNS; first < d.columns; first += warps * TILE_COLUMNS) {
        const int column = first + 8 * lane_index();
        EightValues raw[DENSE_ROWS], gains, next;
        next.load(d.type, input_of(tokens.begin), column, d.columns);
        gains.load(d.norm_type, d.norm, column, d.norm ? d.columns : 0);
        QGEN_UNROLL for (int i = 0; i < DENSE_ROWS; i++) raw[i].load(d.matrix_type, row_of(i), column, d.columns);
        float w[DENSE_ROWS][8], g[8];
        gains.convert(d.norm_type, g);
        QGEN_UNROLL for (int i = 0; i < DENSE_ROWS; i++) raw[i].convert(d.matrix_type, w[i]);
        QGEN_ROLLED for (int n = 0; n < tokens.size(); n++) {
            float x[8], dots[DENSE_ROWS] = {};
            next.convert(d.type, x);
            if (n + 1 < tokens.size()) next.load(d.type, input_of(tokens.begin + n + 1), column, d.columns);
            const float squares = sum_of_warp(sum_of_squares(x));
            QGEN_UNROLL for (int j = 0; j < 8; j++) {
                const float value = d.norm ? x[j] * g[j] : x[j];
                QGEN_UNROLL for (int i = 0; i < DENSE_ROWS; i++) dots[i] = multiply_add(w[i][j], value, dots[i]);
            }
            const float dot = sums_of_warp(dots);
            DenseSums &to = sums[n * warps + warp_index()];
            const bool is_first = first < warps * TILE_COLUMNS;
            if (place_in_quad() == 0) to.rows[quad_index()] = dot + (is_first ? 0 : to.rows[quad_index()]);
            if (lane_index() == 0) to.squares = squares + (is_first ? 0 : to.squares);
        }
    }
    let_next_kernel_start();
    sync_threads();
    QGEN_ROLLED for (int i = threadIdx.x; i < tokens.size() * DENSE_ROWS; i += blockDim.x) {
        const int n = i / DENSE_ROWS, row = first_row + i % DENSE_ROWS;
        float dot = 0, squares = 0;
        QGEN_IN_FOURS for (int warp = 0; warp < warps; warp++)
            dot += sums[n * warps + warp].rows[i % DENSE_ROWS], squares += sums[n * warps + warp].squares;
        if (d.norm) dot *= inverse_rms(squares, d.columns, d.eps);
        if (row < d.rows) d.y[int64_t(tokens.begin + n) * d.y_stride + row] = dot;
    }
}

// Each expert counts those that beat it, and so finds its slot. Of equal ones the first wins, and a NaN counts as
// infinity, which makes the weights NaN. Shared memory: the logits as [token][y_stride], then the chosen ones.
QGEN_DEVICE void choose_experts(const Dense &d, Range tokens) {
    float *logits = reinterpret_cast<float *>(shared_memory()), *chosen = logits + tokens.size() * d.y_stride;
    const int count = tokens.size() * d.y_stride;
    QGEN_ROLLED for (int i = threadIdx.x; i < count; i += blockDim.x) {
        const float logit = as_float(load4(d.y + int64_t(tokens.begin) * d.y_stride + i));
        logits[i] = i % d.y_stride >= d.rows ? negative_infinity() : logit == logit ? logit : infinity();
    }
    sync_threads();
    QGEN_ROLLED for (int i = threadIdx.x; i < count; i += blockDim.x) {
        const int n = i / d.y_stride, expert = i % d.y_stride;
        const float own = logits[i];
        int slot = 0;
        QGEN_IN_FOURS for (int first = 0; first < d.y_stride; first += 4) {
            const float4 v = *reinterpret_cast<const float4 *>(logits + n * d.y_stride + first);
            const auto beats = [&](float other, int j) { return other > own || (other == own && first + j < expert); };
            slot += beats(v.x, 0) + beats(v.y, 1) + beats(v.z, 2) + beats(v.w, 3);
        }
        if (slot < d.top_k) chosen[n * d.top_k + slot] = own, d.ids[int64_t(tokens.begin + n) * d.top_k + slot] = expert;
    }
    sync_threads();
    QGEN_ROLLED for (int n = warp_index(); n < tokens.size(); n += warp_count()) {
        const float *best = chosen + n * d.top_k, *all = d.weighting == SOFTMAX ? logits + n * d.y_stride : best;
        const auto weight = [&](float logit) { return power_of_two((logit - best[0]) * LOG2_E); };
        float total = 0;
        for (int i = lane_index(); i < (d.weighting == SOFTMAX ? d.rows : d.top_k); i += 32) total += weight(all[i]);
        total = sum_of_warp(total);
        for (int slot = lane_index(); slot < d.top_k; slot += 32)
            d.mix[int64_t(tokens.begin + n) * d.top_k + slot] = d.weighting == SIGMOID
                ? reciprocal(1 + power_of_two(-best[slot] * LOG2_E))
                : weight(best[slot]) * reciprocal(total);
    }
}

QGEN_DEVICE void dense(const Dense &d) {
    const int shares = divide_up(d.rows, DENSE_ROWS), tile = blockIdx.x / shares;
    const Range tokens = {tile * d.tile_tokens, smaller((tile + 1) * d.tile_tokens, d.tokens)};
    multiply_dense(d, tokens, blockIdx.x % shares * DENSE_ROWS);
    if (d.top_k && is_last_to_arrive(d.counters + tile, shares)) choose_experts(d, tokens);
}

// A thread takes one value. An id that names no row gives NaN.
QGEN_DEVICE void look_up_dense(const Dense &d) {
    wait_for_inputs();
    const int64_t token = thread_in_grid() / d.columns, column = thread_in_grid() % d.columns;
    if (token >= d.tokens) return;
    const uint32_t id = load4(d.x + 4 * token);
    d.y[token * d.y_stride + column] =
        id < uint32_t(d.rows) ? load_one(d.matrix_type, d.matrix, int64_t(id) * d.columns + column) : not_a_number();
}

}  // namespace qgen
