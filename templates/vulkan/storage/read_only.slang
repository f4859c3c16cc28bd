// Reads some bytes as fast as the device can, which is a benchmark's floor. A thread takes PIECES of 16 bytes.
#pragma once
#include "arguments.slang"

void read_only() {
    uint4 seen = 0;
    QGEN_UNROLL for (uint i = 0; i < PIECES; i++) {
        const int64_t at = 16 * ((int64_t(workgroup().x) * PIECES + i) * THREADS + thread_index());
        seen ^= load16(p.begin + min(at, p.bytes - 16));
    }
    if (all(seen == 0x12345678)) store4(p.sink, 0);  // so that the loads are not dropped
}
QGEN_SHADER(read_only)
