// Adds up each token's experts, times their weights, in a fixed order. A thread takes one row of a token (y).
#pragma once
#include "epilogue.slang"

void mix_experts() {
    const uint row = workgroup().x * THREADS + thread_index(), token = workgroup().y;
    if (row >= p.rows) return;
    float sum = 0;
    for (uint pair = token * p.top_k; pair < (token + 1) * p.top_k; pair++)
        sum += asfloat(load4(unmixed(pair, row))) * load_one(type_of(p.mix_type), p.mix, pair);
    store_result(token, row, sum);
}
QGEN_SHADER(mix_experts)
