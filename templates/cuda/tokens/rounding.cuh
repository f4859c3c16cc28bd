// How a warp rounds one panel of a token for a format: after any rotation, to f16 for float levels and else to int8.
#pragma once
#include "halves.cuh"
#include "int8.cuh"

namespace qgen {

template <bool FLOATS, int GROUP_, int ROTATION> struct Rounding {
    static constexpr int GROUP = GROUP_;

    QGEN_STATIC auto rounded(float (&v)[8]) {
        if constexpr (ROTATION == 1 && FLOATS) {
            return to_halves(v);
        } else if constexpr (ROTATION == 1) {
            return quantize(v);
        } else if constexpr (FLOATS) {
            const float factor = rotate_unscaled<ROTATION, InF16>(v);
            return Halves{pairs_of<to_f16x2>(v), factor};
        } else {
            const float factor =
                HAS_BF16_MMA ? rotate_unscaled<ROTATION, InBf16>(v) : rotate_unscaled<ROTATION, InF16>(v);
            const Quantized q = quantize(v);
            return Quantized{q.levels, fit_for_magic(q.scale * factor)};
        }
    }
    QGEN_STATIC auto rounded(Type type, const EightValues &raw) {
        float v[8];
        raw.convert(type, v);
        return rounded(v);
    }
};

template <class F> using RoundingOf = Rounding<F::FLOATS, F::GROUP, F::ROTATION>;

}  // namespace qgen
