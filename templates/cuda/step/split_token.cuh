// The output layer's input can have outliers, which would leave their neighbours few of the levels of an int8 kernel.
// This norms each token and writes it as two: itself, and what the product's rounding loses of it, times p.factor.
#pragma once
#include "norm.cuh"
#include "rounding.cuh"

namespace qgen {

// A thread block takes a token, and y is [2][tokens][columns] of float32. Shared memory: a float for each panel.
template <int ROTATION> QGEN_DEVICE void split_token(const Product &p) {
    const auto squares = [](int panel) -> float & { return reinterpret_cast<float *>(shared_memory())[panel]; };
    let_next_kernel_start();
    prefetch_gains(p);
    TokenShare share;
    share.aim(p, p.x + blockIdx.x * p.x_stride);
    wait_when_ready();

    NormedToken<2> token;
    token.load(p, share);
    token.measure(p, squares);
    sync_threads();
    token.apply(p, squares, [&](int panel, const float (&v)[8]) {
        float values[8];
        QGEN_UNROLL for (int i = 0; i < 8; i++) values[i] = v[i];
        const Quantized q = Rounding<false, 32, ROTATION>().rounded(values);
        QGEN_UNROLL for (int i = 0; i < 8; i++)
            values[i] = int8_t((i < 4 ? q.levels.x : q.levels.y) >> i % 4 * 8) * q.scale;
        rotate<ROTATION>(values);  // back, since the product rotates them again
        const int column = TILE_COLUMNS * panel + 8 * lane_index();
        float *whole = reinterpret_cast<float *>(p.y) + int64_t(blockIdx.x) * p.columns + column;
        float *lost = whole + int64_t(p.tokens) * p.columns;
        QGEN_UNROLL for (int i = 0; i < 8; i++)
            if (column + i < p.columns) whole[i] = v[i], lost[i] = (v[i] - values[i]) * p.factor;
    });
}

}  // namespace qgen
