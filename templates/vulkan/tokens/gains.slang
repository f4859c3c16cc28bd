// The gains of a token's norm.
#pragma once
#include "product.slang"

QGEN_DEVICE Eight gained(Eight v, uint chunk) {
    if (p.norm == 0) return v;
    const Eight gains = load_eight(type_of(p.norm_type), p.norm, chunk);
    return {v.low * gains.low, v.high * gains.high};
}
