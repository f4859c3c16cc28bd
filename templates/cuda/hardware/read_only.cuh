// The floor for benchmarks: reads some bytes and computes nothing.
#pragma once
#include "arguments.cuh"
#include "threads.cuh"

namespace qgen {

QGEN_DEVICE void read_only(const Span &span) {
    constexpr int IN_FLIGHT = 4;
    let_next_kernel_start();
    const int64_t stride = 16 * int64_t(gridDim.x) * blockDim.x;
    uint32_t seen = 0;
    for (int64_t at = 16 * thread_in_grid(); at < span.bytes; at += IN_FLIGHT * stride) {
        uint4 v[IN_FLIGHT] = {};
        QGEN_UNROLL for (int i = 0; i < IN_FLIGHT; i++)
            if (at + i * stride < span.bytes) v[i] = load16_once(span.begin + at + i * stride);
        QGEN_UNROLL for (int i = 0; i < IN_FLIGHT; i++) seen ^= v[i].x ^ v[i].y ^ v[i].z ^ v[i].w;
    }
    wait_for_inputs();
    if (seen == 0x9e3779b9) *span.sink = seen;  // a use that the compiler cannot rule out
}

}  // namespace qgen
