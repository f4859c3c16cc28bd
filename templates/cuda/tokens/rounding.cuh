// How a warp rounds one panel of a token for a format: after any rotation, to f16 for float levels and else to int8.
#pragma once
#include "halves.cuh"
#include "int8.cuh"

namespace qgen {

template <bool IN_BF16> struct RotatedIn : InF16 {};
template <> struct RotatedIn<true> : InBf16 {};

template <bool FLOATS, int GROUP_, int ROTATION> struct Rounding {
    static constexpr int GROUP = GROUP_;
    Rotation<ROTATION, RotatedIn<!FLOATS && HAS_BF16_MMA>> rotation;

    // For use before wait_for_inputs().
    QGEN_STATIC Rounding worked_out() {
        Rounding own;
        if constexpr (ROTATION > 1) {
            own.rotation.within_quads = qgen::worked_out(own.rotation.within_quads);
            own.rotation.between_quads = qgen::worked_out(own.rotation.between_quads);
        }
        return own;
    }

    QGEN_DEVICE auto rounded(float (&v)[8]) const {
        if constexpr (ROTATION == 1 && FLOATS) {
            return to_halves(v);
        } else if constexpr (ROTATION == 1) {
            return quantize(v);
        } else if constexpr (FLOATS) {
            const float factor = rotation.apply_unscaled(v);
            return Halves{pairs_of<to_f16x2>(v), factor};
        } else {
            const float factor = rotation.apply_unscaled(v);
            const Quantized q = quantize(v);
            return Quantized{q.levels, fit_for_magic(q.scale * factor)};
        }
    }
    QGEN_DEVICE auto rounded(Type type, const EightValues &raw) const {
        float v[8];
        raw.convert(type, v);
        return rounded(v);
    }
};

template <class F> using RoundingOf = Rounding<F::FLOATS, F::GROUP, F::ROTATION>;

}  // namespace qgen
