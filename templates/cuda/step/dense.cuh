// Matrices of plain floats: routers, and an embedding or an output layer that is not quantized.
//
// A thread block multiplies DENSE_ROWS rows by a tile of tokens, with its warps taking the panels in turn. For a
// router, the last one of each tile to end then chooses the experts.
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
    const auto row_of = [&](int i) {
        return d.matrix + int64_t(smaller(first_row + i, d.rows - 1)) * d.columns * bytes;
    };
    const auto input_of = [&](int token) { return d.x + int64_t(token) * d.columns * type_bytes(d.type); };
    QGEN_UNROLL for (int i = 0; i < DENSE_ROWS; i++)
        if (const int at = 128 * threadIdx.x; at < d.columns * bytes) prefetch_to_l2(row_of(i) + at);
    if (const int at = 128 * threadIdx.x; d.norm && at < d.columns * type_bytes(d.norm_type))
        prefetch_to_l2(d.norm + at);
    const int own_row = smaller<int>(first_row + threadIdx.x % DENSE_ROWS, d.rows - 1);
    const float bias = d.bias ? load_one(d.matrix_type, d.bias, own_row) : 0;
    wait_for_inputs();

    QGEN_ROLLED for (int first = warp_index() * TILE_COLUMNS; first < d.columns; first += warps * TILE_COLUMNS) {
        const int column = first + 8 * lane_index();
        EightValues raw[DENSE_ROWS], gains, next;
        next.load(d.type, input_of(tokens.begin), column, d.columns);
        gains.load(d.norm_type, d.norm, column, d.norm ? d.columns : 0);
        QGEN_UNROLL for (int i = 0; i < DENSE_ROWS; i++) raw[i].load(d.matrix_type, row_of(i), column, d.columns);
        float w[DENSE_ROWS][8], g[8];
        convert_gains(gains, d.norm_type, d.gain_offset, g);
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
        if (row < d.rows) d.y[int64_t(tokens.begin + n) * d.y_stride + row] = dot + bias;
    }
}

// An integer that is ordered as the logit is, and never 0. A NaN counts as infinity, which makes the weights NaN.
QGEN_DEVICE uint32_t rank_of(float logit) {
    const uint32_t bits = as_bits(logit == logit ? logit + 0 : infinity());
    return bits >> 31 ? ~bits : bits | 0x80000000;
}
QGEN_DEVICE float logit_of(uint32_t rank) { return as_float(rank >> 31 ? rank & 0x7fffffff : ~rank); }

// A warp chooses one token's experts, the highest first; of equal ones the first wins. A lane has every 32nd expert.
// `ranks` is y_stride words of shared memory, followed by top_k for the chosen logits.
QGEN_DEVICE void choose_experts(const Dense &d, int64_t token, uint32_t *ranks) {
    float *chosen = reinterpret_cast<float *>(ranks + d.y_stride);
    uint32_t best = 0, own = 0;
    const auto consider = [&](int expert, uint32_t rank) {
        if (rank > best) best = rank, own = expert;
    };
    QGEN_ROLLED for (int first = lane_index(); first < d.rows; first += 4 * 32) {
        uint32_t bits[4];
        QGEN_UNROLL for (int i = 0; i < 4; i++)
            bits[i] = load4(d.y + token * d.y_stride + smaller(first + 32 * i, d.rows - 1));
        QGEN_UNROLL for (int i = 0; i < 4; i++)
            if (const int expert = first + 32 * i; expert < d.rows)
                consider(expert, ranks[expert] = rank_of(as_float(bits[i])));
    }
    const float highest = logit_of(largest_of_warp(best));
    const auto weight = [&](float logit) { return power_of_two((logit - highest) * LOG2_E); };
    float total = 0;
    if (d.weighting == SOFTMAX) {
        for (int expert = lane_index(); expert < d.rows; expert += 32) total += weight(logit_of(ranks[expert]));
        total = sum_of_warp(total);
    }
    QGEN_ROLLED for (int slot = 0; slot < d.top_k; slot++) {
        const uint32_t rank = largest_of_warp(best), winner = ~largest_of_warp(best == rank ? ~own : 0);
        if (d.weighting != SOFTMAX) total += weight(logit_of(rank));
        if (winner % 32 != lane_index()) continue;
        d.ids[token * d.top_k + slot] = own, chosen[slot] = logit_of(rank);
        ranks[own] = best = 0;
        QGEN_IN_FOURS for (int expert = lane_index(); expert < d.rows; expert += 32) consider(expert, ranks[expert]);
    }
    sync_warp();
    QGEN_ROLLED for (int slot = lane_index(); slot < d.top_k; slot += 32)
        d.mix[token * d.top_k + slot] = d.weighting == SIGMOID ? reciprocal(1 + power_of_two(-chosen[slot] * LOG2_E))
                                                              : weight(chosen[slot]) * reciprocal(total);
}

QGEN_DEVICE void dense(const Dense &d) {
    const int shares = divide_up(d.rows, DENSE_ROWS), tile = blockIdx.x / shares;
    const Range tokens = {tile * d.tile_tokens, smaller((tile + 1) * d.tile_tokens, d.tokens)};
    multiply_dense(d, tokens, blockIdx.x % shares * DENSE_ROWS);
    if (!d.top_k || !is_last_to_arrive(d.counters + tile, shares)) return;
    QGEN_ROLLED for (int n = warp_index(); n < tokens.size(); n += warp_count())
        choose_experts(d, tokens.begin + n, reinterpret_cast<uint32_t *>(shared_memory()) + n * (d.y_stride + d.top_k));
}

// A thread takes one value. An id that names no row gives NaN.
QGEN_DEVICE void look_up_dense(const Dense &d) {
    wait_for_inputs();
    let_next_kernel_start();
    const int64_t token = thread_in_grid() / d.columns, column = thread_in_grid() % d.columns;
    if (token >= d.tokens) return;
    const uint32_t id = load4(d.x + 4 * token);
    d.y[token * d.y_stride + column] =
        id < uint32_t(d.rows) ? load_one(d.matrix_type, d.matrix, int64_t(id) * d.columns + column) : not_a_number();
}

}  // namespace qgen
