// The host's twin of wgmma.cuh. A warp's 16 rows do not depend on the rest of its warpgroup.
#pragma once
#include "ptx.cuh"

namespace qgen {

QGEN_FROM_LIBRARY void wgmma(float *d, int token_count, const uint32_t (&a)[4], uint64_t descriptor);
template <int COUNT> void wgmma(float (&d)[COUNT], const uint32_t (&a)[4], uint64_t descriptor) {
    wgmma(d, 2 * COUNT, a, descriptor);
}

}  // namespace qgen
