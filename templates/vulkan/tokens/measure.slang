// A workgroup reads a whole token, with the gains of its norm if it has one, and finds its size.
#pragma once
#include "gains.slang"

groupshared uint2 subgroup_sizes[THREADS / 4];

struct Sizes {
    uint peak;  // the bits of the largest magnitude, with the gains
    float squares;  // without them

    [mutating] QGEN_DEVICE void add(Eight raw, uint chunk) {
        peak = max(peak, peak_bits(gained(raw, chunk)));
        squares += dot(raw.low, raw.low) + dot(raw.high, raw.high);
    }

    // Gives every thread the sizes of the whole workgroup.
    [mutating] QGEN_DEVICE void join() {
        const uint2 own = uint2(WaveActiveMax(peak), asuint(WaveActiveSum(squares)));
        if (WaveGetLaneIndex() == 0) subgroup_sizes[subgroup_index()] = own;
        sync_threads();
        squares = 0;
        for (uint i = 0; i < subgroup_count(); i++) {
            peak = max(peak, subgroup_sizes[i].x);
            squares += asfloat(subgroup_sizes[i].y);
        }
    }

    // What the norm multiplies the token by, beside the gains.
    QGEN_DEVICE float norming() { return p.norm != 0 ? rsqrt(squares / float(p.columns) + p.eps) : 1; }
};
