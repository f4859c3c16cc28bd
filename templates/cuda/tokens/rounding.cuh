// How a warp rounds one panel of a token for a format: after any rotation, to f16 for float levels and else to int8.
#pragma once
#include "halves.cuh"
#include "int8.cuh"

namespace qgen {

template <bool FLOATS, int GROUP_, int ROTATION> struct Rounding {
    static constexpr int GROUP = GROUP_;

    QGEN_STATIC auto rounded(float (&v)[8]) {
        rotate<ROTATION>(v);
        if constexpr (FLOATS)
            return to_halves(v);
        else
            return quantize(v);
    }
    QGEN_STATIC auto rounded(Type type, const EightValues &raw) {
        float v[8];
        raw.convert(type, v);
        return rounded(v);
    }
};

template <class F> using RoundingOf = Rounding<F::FLOATS, F::GROUP, F::ROTATION>;

}  // namespace qgen
