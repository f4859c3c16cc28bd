// The epilogue: what happens to a product's sums on their way to y. Every kernel writes its results through finish().
#pragma once
#include "values.cuh"

namespace qgen {

QGEN_DEVICE float4 with_bias(const Product &p, const uint8_t *bias, int expert, int row, float4 v) {
    if (!bias) return v;
    const auto at = [&](int i) {
        return load_one(p.type, bias, int64_t(expert) * p.rows + smaller(row + i, p.rows - 1));
    };
    return v + float4{at(0), at(1), at(2), at(3)};
}

QGEN_DEVICE float activated(Activation activation, float v) {
    if (activation == GELU) return 0.5f * v * (1 + error_function(v * 0.70710678f));
    const float logit =
        activation == SILU ? v : 1.59576912f * (v + 0.044715f * v * v * v);  // 1 + tanh(u) = 2 sigmoid(2u)
    return v * reciprocal(1 + exponential(-logit));
}

// Writes four rows of a token's result. `sum_of(0)` gives their sums, and `sum_of(1)` those of the gate.
// A caller that has seen p.is_plain may say so, which takes every branch out of its loop.
template <bool IS_PLAIN = false, class Sums>
QGEN_DEVICE void finish(const Product &p, int expert, int64_t token, int row, Sums sum_of) {
    if constexpr (IS_PLAIN) return store_aligned_four(p, token * p.rows + row, sum_of(0));
    float4 v = with_bias(p, p.bias, expert, row, sum_of(0));
    if (p.gated()) {
        const float4 g = with_bias(p, p.gate_bias, expert, row, sum_of(1));
        const auto gate = [&](float sum) { return activated(p.activation, sum); };
        v = {v.x * gate(g.x), v.y * gate(g.y), v.z * gate(g.z), v.w * gate(g.w)};
    }
    store_four(p, token, row, v);
}

}  // namespace qgen
