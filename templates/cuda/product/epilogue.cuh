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

QGEN_DEVICE float times_sigmoid(float v, float logit) { return v * reciprocal(1 + exponential(-logit)); }

// The result `v` under its gate `g`. The comparisons let a NaN through.
QGEN_DEVICE float gated(Activation activation, float v, float g) {
    if (activation == GELU) return v * (0.5f * g * (1 + error_function(g * 0.70710678f)));
    if (activation == CLAMPED_SWIGLU) v = (v > 7 ? 7 : v < -7 ? -7 : v) + 1, g = g > 7 ? 7 : g;
    // 1 + tanh(u) = 2 sigmoid(2u)
    const float logit = activation == SILU        ? g
                        : activation == GELU_TANH ? 1.59576912f * (g + 0.044715f * g * g * g)
                                                  : 1.702f * g;
    return v * times_sigmoid(g, logit);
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

QGEN_DEVICE float4 gated(Activation activation, float4 v, float4 g) {
    return {gated(activation, v.x, g.x), gated(activation, v.y, g.y), gated(activation, v.z, g.z),
            gated(activation, v.w, g.w)};
}

// The usual case, p.is_plain, in few instructions that lie together.
struct PlainEnding {
    FourValues residual = {};

    QGEN_DEVICE void fetch(const Product &p, int64_t token, int row) {
        residual.load(p.type_of(p.residual_type), p.residual, index_in(p, p.residual_gap, token, row));
    }
    template <class Sums>
    QGEN_DEVICE void finish(const Product &p, int64_t token, int row, bool has_gate, bool has_residual,
                            Sums sum_of) const {
        float4 v = sum_of(0);
        if (has_gate) v = gated(SILU, v, sum_of(1));
        if (has_residual) v = v + residual.convert(p.type_of(p.residual_type));
        store_aligned_four(p.type_of(p.y_type), p.y, index_in(p, p.y_gap, token, row), v);
    }
};

QGEN_DEVICE void finish_any(const Product &p, int expert, int64_t token, int row, float4 v, float4 g) {
    const int64_t bias_index = index_in(p, 0, expert, row), index = index_in(p, p.gate_sums_gap, token, row);
    if (p.bias) v = v + load_rows(p, p.bias, p.bias_type, bias_index, row);
    if (p.activation != UNGATED) {
        if (QGEN_RARELY(p.gate_sums)) g = load_rows(p, p.gate_sums, p.gate_sums_type, index, row);
        if (QGEN_RARELY(p.gate_bias)) g = g + load_rows(p, p.gate_bias, p.gate_bias_type, bias_index, row);
        v = gated(p.activation, v, g);
    }
    deliver(p, token, row, v);
}

// `sum_of(0)` gives the rows' sums, and `sum_of(1)` those of the gate.
template <class Sums> QGEN_DEVICE void finish(const Product &p, int expert, int64_t token, int row, Sums sum_of) {
    if (row >= p.rows) return;
    PlainEnding ending;
    if (p.is_plain && p.residual) ending.fetch(p, token, row);
    const float4 v = sum_of(0), g = p.gated() ? sum_of(1) : float4{};
    if (QGEN_RARELY(!p.is_plain)) return finish_any(p, expert, token, row, v, g);
    ending.finish(p, token, row, p.activation, p.residual, [&](int matrix) { return matrix ? g : v; });
}

// The same for every `step`th of some lines of a tile. `token_of` takes a line, and `sum_of` a line and the matrix.
// A plain product has a loop of its own, which keeps many loads in flight and has no branch but on types.
template <class Tokens, class Sums>
QGEN_DEVICE void finish_tokens(const Product &p, int expert, Range lines, int step, int row, Tokens token_of,
                               Sums sum_of) {
    constexpr int IN_FLIGHT = 8;
    const auto sums_of = [&](int n) { return [=](int matrix) { return sum_of(n, matrix); }; };
    if (row >= p.rows) return;
    if (QGEN_RARELY(!p.is_plain || (p.activation && p.residual))) {
        QGEN_ROLLED for (int n = lines.begin; n < lines.end; n += step)
            finish_any(p, expert, token_of(n), row, sum_of(n, 0), p.gated() ? sum_of(n, 1) : float4{});
    } else if (p.activation) {
        QGEN_IN_TWOS for (int n = lines.begin; n < lines.end; n += step)
            PlainEnding().finish(p, token_of(n), row, true, false, sums_of(n));
    } else if (!p.residual) {
        QGEN_IN_FOURS for (int n = lines.begin; n < lines.end; n += step)
            PlainEnding().finish(p, token_of(n), row, false, false, sums_of(n));
    } else {
        QGEN_ROLLED for (int first = lines.begin; first < lines.end; first += IN_FLIGHT * step) {
            PlainEnding endings[IN_FLIGHT];
            QGEN_UNROLL for (int i = 0; i < IN_FLIGHT; i++)
                if (const int n = first + i * step; n < lines.end) endings[i].fetch(p, token_of(n), row);
            QGEN_UNROLL for (int i = 0; i < IN_FLIGHT; i++)
                if (const int n = first + i * step; n < lines.end)
                    endings[i].finish(p, token_of(n), row, false, true, sums_of(n));
        }
    }
}

}  // namespace qgen
