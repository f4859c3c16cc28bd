// Adds MMQ's partial sums in a fixed order: no atomics, so the same bits on every run.
#pragma once
#include "values.cuh"

namespace qgen {

QGEN_DEVICE void add_splits(const Product &p) {
    constexpr int IN_FLIGHT = 4;
    let_next_kernel_start();
    const int quarters = p.strips() * TILE_ROWS / 4;
    const int64_t i = thread_in_grid(), count = int64_t(p.tokens) * quarters, token = i / quarters;
    wait_for_inputs();
    if (i >= count) return;
    float4 sum = {};
    QGEN_ROLLED for (int first = 0; first < p.splits; first += IN_FLIGHT) {
        uint4 parts[IN_FLIGHT] = {};
        QGEN_UNROLL for (int n = 0; n < IN_FLIGHT; n++)
            if (first + n < p.splits) parts[n] = load16(p.partials + 4 * ((first + n) * count + i));
        QGEN_UNROLL for (int n = 0; n < IN_FLIGHT; n++) sum = sum + as_floats(parts[n]);
    }
    store_four(p, token, 4 * int(i - token * quarters), sum);
}

}  // namespace qgen
