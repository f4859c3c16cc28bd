// A warp rounds one panel of a token to f16, and rotates one. Each lane has 8 neighbouring values.
#pragma once
#include "operators.cuh"
#include "threads.cuh"

namespace qgen {

// The bits of magnitudes have their order, and a NaN's are the largest.
QGEN_DEVICE float peak_of_warp(float peak) { return as_float(largest_of_warp(as_bits(peak))); }

struct Halves {
    uint4 pairs;
    float scale;  // a power of two, for the whole panel
};

QGEN_DEVICE Halves to_halves(const float (&v)[8]) {
    float peak = 0;
    QGEN_UNROLL for (int i = 0; i < 8; i++) peak = larger_magnitude(peak, v[i]);
    const float gain = gain_for(peak_of_warp(peak));
    const auto pair = [&](int i) { return to_f16x2(v[i] * gain, v[i + 1] * gain); };
    return {{pair(0), pair(2), pair(4), pair(6)}, inverse_of_power(gain)};
}

// One panel of 8 tokens, in the order of the fragments.
struct PreparedHalves {
    uint4 pairs[8][32];  // [group][4 * token + t]
    float scales[8];
};

// The fragment of a 16 x 16 matrix, over 16. It is Hadamard's in an index's bit 3 and in the lower bits of MIXED, and
// the identity in the others.
template <int MIXED> QGEN_DEVICE uint4 hadamard_fragment() {
    const auto entry = [](int row, int column) {
        const uint32_t is_negative = 0x96 >> (row & column & MIXED) & 1;  // the parity of three bits
        return (row ^ column) & ~MIXED ? 0 : 0x2c00 | is_negative << 15;
    };
    const uint32_t pair = entry(quad_index(), 2 * place_in_quad()) | entry(quad_index(), 2 * place_in_quad() + 1) << 16;
    return {pair, pair, pair, pair ^ 0x80008000};
}

// Multiplies each run of SIZE values by the Hadamard matrix, on the tensor cores, since shuffles would take 40
// instructions more. The panel is a 16 x 16 matrix. A product mixes its rows, and leaves the lanes with its transpose,
// so a second product mixes its columns, and brings each value back to its lane.
template <int SIZE> QGEN_DEVICE void rotate(float (&v)[8]) {
    if constexpr (SIZE > 1) {
        const Halves x = to_halves(v);
        const uint4 within_quads = hadamard_fragment<7>(), between_quads = hadamard_fragment<SIZE / 32 - 1>();
        const float4 a = mma_f16({}, within_quads, {x.pairs.x, x.pairs.y});
        const float4 b = mma_f16({}, within_quads, {x.pairs.z, x.pairs.w});
        const float4 c = mma_f16({}, between_quads, {to_f16x2(a.x, a.y), to_f16x2(b.x, b.y)});
        const float4 d = mma_f16({}, between_quads, {to_f16x2(a.z, a.w), to_f16x2(b.z, b.w)});
        const float mixed[] = {c.x, c.y, d.x, d.y, c.z, c.w, d.z, d.w};
        const float factor = x.scale * (256 * rotation_factor(SIZE));
        QGEN_UNROLL for (int i = 0; i < 8; i++) v[i] = mixed[i] * factor;
    }
}

}  // namespace qgen
