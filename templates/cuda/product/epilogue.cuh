// The epilogue: what happens to a product's sums on their way to y. Every kernel writes its results through it.
// A thread handles four rows of one token at a time, from a row that is a multiple of 4.
#pragma once
#include "values.cuh"

namespace qgen {

QGEN_DEVICE bool is_aligned(const Product &p) { return !p.is_ragged && p.rows % 4 == 0; }
QGEN_DEVICE int64_t index_in(const Product &p, int gap, int64_t token, int row) { return token * (p.rows + gap) + row; }

// Four rows of an operand, from `index` on. Past the last row, that one is repeated.
QGEN_DEVICE float4 load_rows(const Product &p, const uint8_t *values, int own_type, int64_t index, int row) {
    const auto at = [&](int i) { return load_one(p.type_of(own_type), values, index + smaller(i, p.rows - 1 - row)); };
    return {at(0), at(1), at(2), at(3)};
}

QGEN_DEVICE float activated(Activation activation, float v) {
    if (activation == GELU) return 0.5f * v * (1 + error_function(v * 0.70710678f));
    const float logit =
        activation == SILU ? v : 1.59576912f * (v + 0.044715f * v * v * v);  // 1 + tanh(u) = 2 sigmoid(2u)
    return v * reciprocal(1 + exponential(-logit));
}

// Adds the residual, and writes as many of the four rows as there are. Here a token is one of y's.
QGEN_DEVICE void store_result(const Product &p, int64_t token, int row, float4 v) {
    if (p.residual) v = v + load_rows(p, p.residual, p.residual_type, index_in(p, p.residual_gap, token, row), row);
    const int64_t index = index_in(p, p.y_gap, token, row);
    if (is_aligned(p)) return store_aligned_four(p.type_of(p.y_type), p.y, index, v);
    const float values[] = {v.x, v.y, v.z, v.w};
    QGEN_UNROLL for (int i = 0; i < 4; i++)
        if (row + i < p.rows) store_one(p.type_of(p.y_type), p.y, index + i, values[i]);
}

QGEN_DEVICE float4 *unmixed(const Product &p, int64_t token, int row) {
    return p.in_scratch<float4>(p.unmixed_at) + (token * p.strips() * TILE_ROWS + row) / 4;
}

// Passes a token's finished rows on: to y, or to mix.cuh.
QGEN_DEVICE void deliver(const Product &p, int64_t token, int row, float4 v) {
    if (p.unmixed_at)
        *unmixed(p, token, row) = v;
    else
        store_result(p, token, row, v);
}

// `sum_of(0)` gives the rows' sums, and `sum_of(1)` those of the gate.
template <class Sums> QGEN_DEVICE void finish(const Product &p, int expert, int64_t token, int row, Sums sum_of) {
    if (row >= p.rows) return;
    const int64_t bias_index = index_in(p, 0, expert, row);
    float4 v = sum_of(0);
    if (p.bias) v = v + load_rows(p, p.bias, p.bias_type, bias_index, row);
    if (p.activation != UNGATED) {
        const int64_t index = index_in(p, p.gate_sums_gap, token, row);
        float4 g = p.gate_sums ? load_rows(p, p.gate_sums, p.gate_sums_type, index, row) : sum_of(1);
        if (p.gate_bias) g = g + load_rows(p, p.gate_bias, p.gate_bias_type, bias_index, row);
        const auto gate = [&](float sum) { return activated(p.activation, sum); };
        v = v * float4{gate(g.x), gate(g.y), gate(g.z), gate(g.w)};
    }
    deliver(p, token, row, v);
}

// The same for the tokens n = first, first + step, ... below `count` of a tile. `sum_of` takes n and the matrix.
// A plain product's loops have no branch but on types, and keep many loads of its residual in flight.
template <class Tile, class Sums>
QGEN_DEVICE void finish_tokens(const Product &p, const Tile &tile, int first, int step, int row, Sums sum_of) {
    constexpr int IN_FLIGHT = 8;
    if (row >= p.rows) return;
    const auto store = [&](int n, float4 v) {
        store_aligned_four(p.type_of(p.y_type), p.y, index_in(p, p.y_gap, tile.first + n, row), v);
    };
    if (!p.is_plain) {
        QGEN_ROLLED for (int n = first; n < tile.count; n += step)
            finish(p, tile.expert, tile.token(p, n), row, [&](int matrix) { return sum_of(n, matrix); });
    } else if (!p.residual) {
        QGEN_IN_FOURS for (int n = first; n < tile.count; n += step) store(n, sum_of(n, 0));
    } else {
        const Type type = p.type_of(p.residual_type);
        QGEN_ROLLED for (; first < tile.count; first += IN_FLIGHT * step) {
            FourValues residuals[IN_FLIGHT] = {};
            QGEN_UNROLL for (int i = 0; i < IN_FLIGHT; i++)
                if (const int n = first + i * step; n < tile.count)
                    residuals[i].load(type, p.residual, index_in(p, p.residual_gap, tile.first + n, row));
            QGEN_UNROLL for (int i = 0; i < IN_FLIGHT; i++)
                if (const int n = first + i * step; n < tile.count) store(n, sum_of(n, 0) + residuals[i].convert(type));
        }
    }
}

}  // namespace qgen
