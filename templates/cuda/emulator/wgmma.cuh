// The host's twin of wgmma.cuh. A warp's 16 rows do not depend on the rest of its warpgroup.
#pragma once
#include "ptx.cuh"

namespace qgen {

template <int COUNT> void wgmma(float (&d)[COUNT], const uint32_t (&a)[4], uint64_t descriptor) {
    const uint4 *quad = emulator::meet(uint4{a[0], a[1], a[2], a[3]}) + (threadIdx.x & 28);
    float row0[16], row8[16];
    for (int k = 0; k < 16; k++) {
        const uint4 &from = quad[k % 8 / 2];
        row0[k] = from_f16((k < 8 ? from.x : from.z) >> k % 2 * 16),
        row8[k] = from_f16((k < 8 ? from.y : from.w) >> k % 2 * 16);
    }
    for (int i = 0; i < COUNT / 2; i++) {
        const int token = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
        for (int k = 0; k < 16; k++) {
            const uint64_t address = 16 * descriptor + 128 * token + 2 * k, swizzled = address ^ (address >> 3 & 0x70);
            const float b = from_f16(*reinterpret_cast<const uint16_t *>(shared_memory() + swizzled));
            d[i / 2 * 4 + i % 2] += row0[k] * b, d[i / 2 * 4 + 2 + i % 2] += row8[k] * b;
        }
    }
}

}  // namespace qgen
