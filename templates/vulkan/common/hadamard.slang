// The steps of `rotate hadamard HADAMARD`. In the order of codegen/codec/rotation.py, they give its bits.
#pragma once
#include "operators.slang"
#include "product.slang"

// The sum of a pair, or in its upper place the difference.
QGEN_DEVICE Eight butterfly(Eight own, Eight other, bool is_upper) {
    const float4 sign = is_upper ? -1 : 1;
    return {fma(own.low, sign, other.low), fma(own.high, sign, other.high)};
}

QGEN_DEVICE float4 within_four(float4 v) {
    const float4 pairs = v.xxzz + float4(v.y, -v.y, v.w, -v.w);
    return pairs.xyxy + float4(pairs.zw, -pairs.zw);
}

// The steps within runs of `threads` neighbouring threads, which hold neighbouring columns and share a subgroup.
QGEN_DEVICE Eight within_threads(Eight own, uint threads) {
    const float4 low = within_four(own.low), high = within_four(own.high);
    Eight v = {low + high, low - high};
    QGEN_INNER for (uint mask = 1; mask < HADAMARD / 8; mask *= 2) {
        if (mask >= threads) break;
        Eight other = v;
        QGEN_UNROLL for (int i = 0; i < 4; i++) {
            other.low[i] = shuffle_xor(v.low[i], mask);
            other.high[i] = shuffle_xor(v.high[i], mask);
        }
        v = butterfly(v, other, (WaveGetLaneIndex() & mask) != 0);
    }
    return v;
}
