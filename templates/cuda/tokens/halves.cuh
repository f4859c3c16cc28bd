// A warp rounds one panel of a token to f16, and rotates one. Each lane has 8 neighbouring values.
#pragma once
#include "operators.cuh"
#include "threads.cuh"

namespace qgen {

// The bits of magnitudes have their order, and a NaN's are the largest.
QGEN_DEVICE float peak_of_warp(float peak) { return as_float(largest_of_warp(as_bits(peak))); }

struct Halves {
    uint4 pairs;
    float scale;  // for the whole panel
};

template <uint32_t PAIR(float, float)> QGEN_DEVICE uint4 pairs_of(const float (&v)[8], float gain = 1) {
    const auto pair = [&](int i) { return PAIR(v[i] * gain, v[i + 1] * gain); };
    return {pair(0), pair(2), pair(4), pair(6)};
}

QGEN_DEVICE Halves to_halves(const float (&v)[8]) {
    float peak = 0;
    QGEN_UNROLL for (int i = 0; i < 8; i++) peak = larger_magnitude(peak, v[i]);
    const float gain = gain_for(peak_of_warp(peak));
    return {pairs_of<to_f16x2>(v, gain), inverse_of_power(gain)};
}

// One panel of 8 tokens, in the order of the fragments.
struct PreparedHalves {
    uint4 pairs[8][32];  // [group][4 * token + t]
    float scales[8];
    uint8_t padding[LINE_BYTES - sizeof(scales)];

    // As for a PreparedPanel.
    template <class, class Copy> QGEN_STATIC void each_run(bool quad_has_token, Copy copy) {
        QGEN_UNROLL for (int group = 0; group < 8; group++) copy(group * sizeof(pairs[0]), quad_has_token);
        copy(sizeof(pairs), 16 * lane_index() < sizeof(scales));
    }
};

// A lane's two entries of an 8 x 8 matrix, whose entries have the bits `size`. It is Hadamard's in an index's bits of
// MIXED, and the identity in the others.
template <int MIXED> QGEN_DEVICE uint32_t hadamard_pair(uint32_t size) {
    const auto entry = [&](int row, int column) {
        const uint32_t is_negative = 0x96 >> (row & column & MIXED) & 1;  // the parity of three bits
        return (row ^ column) & ~MIXED ? 0 : size | is_negative << 15;
    };
    return entry(quad_index(), 2 * place_in_quad()) | entry(quad_index(), 2 * place_in_quad() + 1) << 16;
}

// The fragment of the 16 x 16 matrix that also mixes bit 3.
QGEN_DEVICE uint4 hadamard_fragment(uint32_t pair) { return {pair, pair, pair, pair ^ 0x80008000}; }

// The two number types in which tokens are rotated. FIRST and SECOND are the entries of the two steps' matrices, and
// their product is 1 / UNDOING.
struct InF16 {
    static constexpr uint32_t FIRST = 0x2c00, SECOND = 0x2c00, UNDOING = 256;  // the results stay in f16's range

    QGEN_STATIC Halves of_panel(const float (&v)[8]) { return to_halves(v); }
    QGEN_STATIC uint32_t pair(float low, float high) { return to_f16x2(low, high); }
    QGEN_STATIC float4 product(uint4 rows, uint2 column) { return mma_f16({}, rows, column); }
};

// It needs no scaling, and so half the instructions. Its error is small only beside that of int8.
struct InBf16 {
    static constexpr uint32_t FIRST = 0x3d80, SECOND = 0x3f80, UNDOING = 16;

    QGEN_STATIC Halves of_panel(const float (&v)[8]) { return {pairs_of<to_bf16x2>(v), 1}; }
    QGEN_STATIC uint32_t pair(float low, float high) { return to_bf16x2(low, high); }
    QGEN_STATIC float4 product(uint4 rows, uint2 column) { return mma_bf16(rows, column); }
};

// Multiplies each run of SIZE values by the Hadamard matrix, on the tensor cores, since shuffles would take 40
// instructions more. The panel is a 16 x 16 matrix. A product mixes its rows, and leaves the lanes with its transpose,
// so a second product mixes its columns, and brings each value back to its lane.
template <int SIZE, class In> struct Rotation {
    uint4 within_quads = hadamard_fragment(hadamard_pair<7>(In::FIRST));
    uint4 between_quads = hadamard_fragment(hadamard_pair<SIZE / 32 - 1>(In::SECOND));

    // Returns the factor that the values then lack.
    QGEN_DEVICE float apply_unscaled(float (&v)[8]) const {
        const Halves x = In::of_panel(v);
        const float4 a = In::product(within_quads, {x.pairs.x, x.pairs.y});
        const float4 b = In::product(within_quads, {x.pairs.z, x.pairs.w});
        const float4 c = In::product(between_quads, {In::pair(a.x, a.y), In::pair(b.x, b.y)});
        const float4 d = In::product(between_quads, {In::pair(a.z, a.w), In::pair(b.z, b.w)});
        const float mixed[] = {c.x, c.y, d.x, d.y, c.z, c.w, d.z, d.w};
        QGEN_UNROLL for (int i = 0; i < 8; i++) v[i] = mixed[i];
        return x.scale * (In::UNDOING * rotation_factor(SIZE));
    }
};

template <int SIZE> QGEN_DEVICE void rotate(float (&v)[8]) {
    if constexpr (SIZE > 1) {
        const float factor = Rotation<SIZE, InF16>().apply_unscaled(v);
        QGEN_UNROLL for (int i = 0; i < 8; i++) v[i] *= factor;
    }
}

}  // namespace qgen
