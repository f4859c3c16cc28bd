// Several products of the same tokens in one launch. Each has a run of the thread blocks, and may have its own format.
#pragma once
#include "arguments.cuh"

namespace qgen {

template <int COUNT> struct Segments {
    Product parts[COUNT];

    // The part that this thread block belongs to.
    QGEN_DEVICE int own() const {
        int index = 0;
        QGEN_UNROLL for (int n = 1; n < COUNT; n++) index += int(blockIdx.x) >= parts[n].first_place;
        return index;
    }
};

}  // namespace qgen
