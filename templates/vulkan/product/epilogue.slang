// The epilogue: what happens to a product's sums on their way to y. Every shader writes its results through it.
#pragma once
#include "product.slang"

QGEN_DEVICE int64_t index_in(int gap, uint token, uint row) { return int64_t(token) * (p.rows + gap) + row; }

// 1 + erf(u), from Numerical Recipes' fit of erfc, whose relative error is under 1.2e-7.
QGEN_DEVICE float one_plus_erf(float u) {
    static const float FIT[10] = {0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807,
                                  -0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223};
    const float t = 1 / (1 + 0.5 * abs(u));
    float sum = 0;
    QGEN_UNROLL for (int i = 0; i < 10; i++) sum = fma(sum, t, FIT[i]);
    const float tail = t * exp(sum - u * u);
    return u < 0 ? tail : 2 - tail;
}

QGEN_DEVICE float times_sigmoid(float v, float logit) {
    const float small = exp(-abs(logit));  // which cannot overflow
    return v * (logit < 0 ? small : 1) / (1 + small);
}

// The result `v` under its gate `g`. The comparisons let a NaN through.
QGEN_DEVICE float under_gate(float v, float g) {
    if (p.activation == SILU) return v * times_sigmoid(g, g);
    if (p.activation == GELU) return v * (0.5 * g * one_plus_erf(g * 0.70710678));
    if (p.activation == GELU_TANH)  // 1 + tanh(u) = 2 sigmoid(2u)
        return v * times_sigmoid(g, 1.59576912 * (g + 0.044715 * g * g * g));
    const float capped = g > 7 ? 7 : g;
    return ((v > 7 ? 7 : v < -7 ? -7 : v) + 1) * times_sigmoid(capped, 1.702 * capped);
}

// Adds the residual, and writes the result. Here a token is one of y's.
QGEN_DEVICE void store_result(uint token, uint row, float value) {
    float v = value;
    if (p.residual != 0) v += load_one(type_of(p.residual_type), p.residual, index_in(p.residual_gap, token, row));
    store_one(type_of(p.y_type), p.y, index_in(p.y_gap, token, row), v);
}

QGEN_DEVICE Address unmixed(uint token, uint row) { return p.scratch + p.unmixed_at + 4 * index_in(0, token, row); }

// Passes a token's finished row on: to y, or to mix.slang.
QGEN_DEVICE void deliver(uint token, uint row, float value) {
    if (p.unmixed_at != 0)
        store4(unmixed(token, row), asuint(value));
    else
        store_result(token, row, value);
}

// `sums` are the row's own, and its gate's.
QGEN_DEVICE void finish(uint expert, uint token, uint row, float2 sums) {
    float v = sums.x, gate = sums.y;
    if (p.bias != 0) v += load_one(type_of(p.bias_type), p.bias, index_in(0, expert, row));
    if (p.activation != UNGATED) {
        if (p.gate_sums != 0)
            gate = load_one(type_of(p.gate_sums_type), p.gate_sums, index_in(p.gate_sums_gap, token, row));
        if (p.gate_bias != 0) gate += load_one(type_of(p.gate_bias_type), p.gate_bias, index_in(0, expert, row));
        v = under_gate(v, gate);
    }
    deliver(token, row, v);
}
