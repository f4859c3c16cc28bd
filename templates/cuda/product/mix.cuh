// Adds up each token's experts, times their weights, in a fixed order. A thread takes four rows.
#pragma once
#include "epilogue.cuh"

namespace qgen {

QGEN_DEVICE void mix(const Product &p) {
    let_next_kernel_start();
    const int quarters = p.strips() * 4;
    const int64_t token = thread_in_grid() / quarters, first = token * p.top_k;
    const int row = 4 * int(thread_in_grid() - token * quarters);
    wait_for_inputs();
    if (first >= p.tokens || row >= p.rows) return;
    Residual residual;
    residual.fetch(p, token, row);
    float4 sum = {};
    QGEN_IN_FOURS for (int slot = 0; slot < p.top_k; slot++) {
        const float weight = load_one(p.type_of(p.mix_type), p.mix, first + slot);
        sum = sum + as_floats(load16(unmixed(p, first + slot, row))) * weight;
    }
    store_result(p, token, row, sum, residual);
}

}  // namespace qgen
