// Adds a block's result to the residual stream, for the models that first norm that result or scale it.
#pragma once
#include "epilogue.cuh"
#include "norm.cuh"

namespace qgen {

// y = residual + factor * norm(x), where the residual and the norm may be absent. A thread block takes a token.
// Shared memory: a float for each panel.
QGEN_DEVICE void add_result(const Product &p) {
    const auto squares = [](int panel) -> float & { return reinterpret_cast<float *>(shared_memory())[panel]; };
    const auto add = [&](int panel, const float (&v)[8]) {
        const int row = TILE_COLUMNS * panel + 8 * lane_index();
        if (row >= p.rows) return;
        Residual low, high;
        low.fetch(p, blockIdx.x, row), high.fetch(p, blockIdx.x, row + 4);
        store_result(p, blockIdx.x, row, float4{v[0], v[1], v[2], v[3]} * p.factor, low);
        store_result(p, blockIdx.x, row + 4, float4{v[4], v[5], v[6], v[7]} * p.factor, high);
    };
    let_next_kernel_start();
    prefetch_gains(p);
    TokenShare share;
    share.aim(p, p.x + blockIdx.x * p.x_stride);
    wait_when_ready();

    if (!p.norm) {
        QGEN_ROLLED for (int i = 0; share.has(i); i++) {
            float v[8];
            share.load(p, i).convert(p.type, v);
            add(share.panel(i), v);
        }
        return;
    }
    NormedToken<2> token;
    token.load(p, share);
    QGEN_ROLLED for (int row = 8 * threadIdx.x; p.residual && row < p.rows; row += 8 * blockDim.x)
        prefetch_rows(p, p.residual, p.residual_type, index_in(p, 0, blockIdx.x, row));
    token.measure(p, squares);
    sync_threads();
    token.apply(p, squares, add);
}

}  // namespace qgen
