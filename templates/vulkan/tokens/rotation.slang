// Rotates a token as the weights are rotated. Neighbouring threads must hold neighbouring chunks of 8 columns.
#pragma once
#include "gains.slang"
#include "hadamard.slang"

// The chunk of the rotated token, with the gains of its norm and times `factor`. `raw` is that chunk of `input`.
//
// Where a subgroup has too few threads for a whole run, each thread first reads the chunks that lie in its place in
// the other subgroups of the run. So no shared memory is needed, and no barrier.
QGEN_DEVICE Eight rotated(Eight raw, Address input, uint chunk, float factor) {
    const uint threads = min(WaveGetLaneCount(), HADAMARD / 8), far = chunk % (HADAMARD / 8) & ~(threads - 1);
    const float size = factor * rotation_factor(HADAMARD);
    Eight v = times(gained(raw, chunk), countbits(far) % 2 != 0 ? -size : size);
    QGEN_ROLLED for (uint distance = threads; distance < HADAMARD / 8; distance += threads) {
        const Eight other = times(gained(load_eight(p.type, input, chunk ^ distance), chunk ^ distance), size);
        v = butterfly(other, v, countbits(far & ~distance) % 2 != 0);
    }
    return within_threads(v, threads);
}
