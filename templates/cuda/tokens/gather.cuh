// Copies an array with any strides and any alignment to a contiguous one.
#pragma once
#include "arguments.cuh"
#include "threads.cuh"

namespace qgen {

QGEN_DEVICE void gather(const Gather &g) {
    let_next_kernel_start();
    wait_for_inputs();
    const int64_t item = thread_in_grid();
    if (item >= g.count) return;
    const uint8_t *from = g.source;
    int64_t rest = item;
    for (int axis = g.dimensions - 1; axis >= 0; axis--)
        from += rest % g.shape[axis] * g.strides[axis], rest /= g.shape[axis];
    for (int byte = 0; byte < g.item_bytes; byte++) g.target[item * g.item_bytes + byte] = uint8_t(load1(from + byte));
}

}  // namespace qgen
