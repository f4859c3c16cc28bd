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

QGEN_DEVICE void prefetch_rows(const Product &p, const uint8_t *values, int own_type, int64_t index) {
    prefetch_to_l1(values + index * type_bytes(p.type_of(own_type)));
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

// Four rows of the residual, if there is one. Here a token is one of y's.
class Residual {
  public:
    // This waits for no load, unless the rows are not aligned.
    QGEN_DEVICE void fetch(const Product &p, int64_t token, int row) {
        if (!p.residual) return;
        const int64_t index = index_in(p, p.residual_gap, token, row);
        if (is_aligned(p)) return values.load(p.type_of(p.residual_type), p.residual, index);
        const float4 v = load_rows(p, p.residual, p.residual_type, index, row);
        values.raw = {as_bits(v.x), as_bits(v.y), as_bits(v.z), as_bits(v.w)};
    }

    QGEN_DEVICE float4 added_to(const Product &p, float4 v) const {
        return p.residual ? v + values.convert(is_aligned(p) ? p.type_of(p.residual_type) : FLOAT32) : v;
    }

  private:
    FourValues values = {};
};

// Adds the residual, and writes as many of the four rows as there are.
QGEN_DEVICE void store_result(const Product &p, int64_t token, int row, float4 v, const Residual &residual) {
    const int64_t index = index_in(p, p.y_gap, token, row);
    v = residual.added_to(p, v);
    if (is_aligned(p)) return store_aligned_four(p.type_of(p.y_type), p.y, index, v);
    const float values[] = {v.x, v.y, v.z, v.w};
    QGEN_UNROLL for (int i = 0; i < 4; i++)
        if (row + i < p.rows) store_one(p.type_of(p.y_type), p.y, index + i, values[i]);
}

QGEN_DEVICE float4 *unmixed(const Product &p, int64_t token, int row) {
    return p.in_scratch<float4>(p.unmixed_at) + (token * p.strips() * TILE_ROWS + row) / 4;
}

// One token's four rows on their way out: to y, or to mix.cuh. fetch() should come well before deliver().
class Delivery {
  public:
    QGEN_DEVICE void fetch(const Product &p, int64_t token, int row) {
        if (!p.unmixed_at) residual.fetch(p, token, row);
    }

    QGEN_DEVICE void deliver(const Product &p, int64_t token, int row, float4 v) const {
        if (p.unmixed_at)
            *unmixed(p, token, row) = v;
        else
            store_result(p, token, row, v, residual);
    }

  private:
    Residual residual;
};

// The biases and the gate of four rows of one expert, for any number of tokens.
class Finishing {
  public:
    QGEN_DEVICE Finishing(const Product &p, int expert, int row) : row(row) {
        const int64_t index = index_in(p, 0, expert, row);
        if (p.bias) bias = load_rows(p, p.bias, p.bias_type, index, row);
        if (p.gate_bias) gate_bias = load_rows(p, p.gate_bias, p.gate_bias_type, index, row);
    }

    // `sum_of(0)` gives the rows' sums, and `sum_of(1)` those of the gate.
    template <class Sums> QGEN_DEVICE float4 result(const Product &p, int64_t token, Sums sum_of) const {
        const float4 v = p.bias ? sum_of(0) + bias : sum_of(0);
        if (p.activation == UNGATED) return v;
        const int64_t index = index_in(p, p.gate_sums_gap, token, row);
        float4 g = p.gate_sums ? load_rows(p, p.gate_sums, p.gate_sums_type, index, row) : sum_of(1);
        if (p.gate_bias) g = g + gate_bias;
        return {gated(p.activation, v.x, g.x), gated(p.activation, v.y, g.y), gated(p.activation, v.z, g.z),
                gated(p.activation, v.w, g.w)};
    }

  private:
    float4 bias = {}, gate_bias = {};
    int row;
};

template <class Sums> QGEN_DEVICE void finish(const Product &p, int expert, int64_t token, int row, Sums sum_of) {
    if (row >= p.rows) return;
    const Finishing finishing(p, expert, row);
    Delivery delivery;
    delivery.fetch(p, token, row);
    delivery.deliver(p, token, row, finishing.result(p, token, sum_of));
}

// The same for every `step`th of some of a tile's LINES. `token_of` takes a line, and `sum_of` a line and the matrix.
// That also gets lines past the end, for which it may return anything.
// A kernel without facts has the code for every operand here, which is too long to be repeated often.
template <int LINES, class Tokens, class Sums>
QGEN_DEVICE void finish_tokens(const Product &p, int expert, Range lines, int step, int row, Tokens token_of,
                               Sums sum_of) {
    constexpr int MOST_IN_FLIGHT = HAS_FACTS ? 8 : 2;
    const int wanted = p.residual && !p.unmixed_at ? 8 : p.activation ? 2 : 4;
    const int in_flight = HAS_FACTS ? smaller(wanted, divide_up(LINES, step)) : MOST_IN_FLIGHT;
    if (row >= p.rows) return;
    const Finishing finishing(p, expert, row);
    QGEN_ROLLED for (int first = lines.begin; first < lines.end; first += in_flight * step) {
        Delivery deliveries[MOST_IN_FLIGHT];
        float4 results[MOST_IN_FLIGHT];
        int tokens[MOST_IN_FLIGHT];
        const auto line = [&](int i) { return first + i * step < lines.end ? first + i * step : first; };
        QGEN_UNROLL for (int i = 0; i < in_flight; i++) deliveries[i].fetch(p, tokens[i] = token_of(line(i)), row);
        QGEN_UNROLL for (int i = 0; i < in_flight; i++)
            results[i] = finishing.result(p, tokens[i], [&](int matrix) { return sum_of(first + i * step, matrix); });
        QGEN_UNROLL for (int i = 0; i < in_flight; i++)
            if (first + i * step < lines.end) deliveries[i].deliver(p, tokens[i], row, results[i]);
        if (in_flight * step >= LINES) break;
    }
}

}  // namespace qgen
