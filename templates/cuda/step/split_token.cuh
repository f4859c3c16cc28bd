// The output layer's input can have outliers, which would leave their neighbours few of the levels of an int8 kernel.
// This norms each token and writes it as two: the values that rounding keeps, and what it would lose.
#pragma once
#include "int8.cuh"
#include "norm.cuh"

namespace qgen {

// A thread block takes a token, and y is [2][tokens][columns] of float32. Shared memory: a float for each panel.
QGEN_DEVICE void split_token(const Product &p) {
    const auto squares = [](int panel) -> float & { return reinterpret_cast<float *>(shared_memory())[panel]; };
    let_next_kernel_start();
    prefetch_gains(p);
    wait_for_inputs();

    NormedToken<2> token;
    token.load(p, p.x + blockIdx.x * p.x_stride);
    token.measure(p, squares);
    sync_threads();
    token.apply(p, squares, [&](int panel, const float (&v)[8]) {
        const Quantized rounded = quantize(v);
        const int column = TILE_COLUMNS * panel + 8 * lane_index();
        float *kept = reinterpret_cast<float *>(p.y) + int64_t(blockIdx.x) * p.columns + column;
        float *lost = kept + int64_t(p.tokens) * p.columns;
        QGEN_UNROLL for (int i = 0; i < 8; i++) {
            const float value = int8_t((i < 4 ? rounded.levels.x : rounded.levels.y) >> i % 4 * 8) * rounded.scale;
            if (column + i < p.columns) kept[i] = value, lost[i] = v[i] - value;
        }
    });
}

}  // namespace qgen
