// Adds MMQ's partial sums in a fixed order: no atomics, so the same bits on every run.
#pragma once
#include "epilogue.cuh"

namespace qgen {

QGEN_DEVICE void add_splits(const Product &p) {
    constexpr int IN_FLIGHT = 8;
    let_next_kernel_start();
    const int quarters = p.strips() * 4;
    const int64_t token = thread_in_grid() / quarters, all_rows = TILE_ROWS * p.all_strips();
    const int row = 4 * int(thread_in_grid() - token * quarters);
    const float *partials = p.in_scratch<float>(p.partials_at) + token * all_rows +
                            (row / TILE_ROWS * TILE_ROWS << p.gated()) + row % TILE_ROWS;
    const auto sum_of = [&](int matrix) {
        float4 sum = {};
        QGEN_ROLLED for (int first = 0; first < p.parts; first += IN_FLIGHT) {
            uint4 parts[IN_FLIGHT] = {};
            QGEN_UNROLL for (int n = 0; n < IN_FLIGHT; n++)
                if (first + n < p.parts)
                    parts[n] = load16(partials + (first + n) * all_rows * p.tokens + TILE_ROWS * matrix);
            QGEN_UNROLL for (int n = 0; n < IN_FLIGHT; n++) sum = sum + as_floats(parts[n]);
        }
        return sum;
    };
    wait_for_inputs();
    if (token < p.tokens) finish(p, 0, token, row, sum_of);
}

}  // namespace qgen
