// Turns a tile into f16 fragments: each weight times its row's gain, and with int8 levels times SUBNORMAL_UNIT.
// A byte under a zero byte is an f16 subnormal, so one fused multiply-add gives two weights.
#pragma once
#include "float_decode.cuh"
#include "row_gains.cuh"

namespace qgen {

template <class F, bool = F::FLOATS> class HalfDecoder : public FloatDecoder<F> {};

template <class F> class HalfDecoder<F, false> {
    using S = Slots<F::GROUP>;
    static constexpr uint32_t ONES = 0x3c003c00, MINUS_128_UNITS = 0x80808080;

  public:
    QGEN_DEVICE void start(const typename F::Tile &w, float2 gains) {
        GroupValues<F> values;
        values.decode(w);
        QGEN_UNROLL for (int slot = 0; slot < S::COUNT && F::CANCELS; slot++)
            zeros[slot] = move_to_zero(values, 0, slot) | move_to_zero(values, 1, slot) << 16;
        const float2 scaling = {gains.x * (1.f / F::MULTIPLIER), gains.y * (1.f / F::MULTIPLIER)};
        const float2 offsetting = {gains.x * SUBNORMAL_UNIT, gains.y * SUBNORMAL_UNIT};
        QGEN_UNROLL for (int slot = 0; slot < S::COUNT; slot++) {
            scales[slot] = to_f16x2(values.scales[0][slot] * scaling.x, values.scales[1][slot] * scaling.y);
            offsets[slot] = to_f16x2(values.offsets[0][slot] * offsetting.x, values.offsets[1][slot] * offsetting.y);
        }
    }

    // A 32-group makes the fragments of two products, each 16 deep.
    QGEN_DEVICE void decode(const typename F::Tile &w, int group, const uint32_t *table, uint32_t (&first)[4],
                            uint32_t (&second)[4]) const {
        const uint32_t scale = S::fetch(scales, group, S::own_part());
        // Signed bytes are read with 128 added. Without an offset, the addend takes that off again.
        const uint32_t addend = F::HAS_OFFSET ? S::fetch(offsets, group, S::own_part())
                                : F::SIGNED   ? multiply_add_f16x2(scale, MINUS_128_UNITS, 0)
                                              : 0;
        const uint32_t zero = F::CANCELS ? S::fetch(zeros, group, S::own_part()) : 0;
        QGEN_UNROLL for (int half = 0; half < 2; half++) {
            const uint2 levels = F::template levels<F::SIGNED ? 0x80808080 : 0>(w, group, half, table);
            QGEN_UNROLL for (int i = 0; i < 4; i++) {
                uint32_t pair = prmt(i < 2 ? levels.x : levels.y, 0, i % 2 ? 0x4342 : 0x4140);
                if (F::CANCELS || (F::SIGNED && F::HAS_OFFSET))
                    pair = multiply_add_f16x2(pair, ONES, F::CANCELS ? twice(zero, half) : MINUS_128_UNITS);
                (i < 2 ? first : second)[half + i % 2 * 2] =
                    multiply_add_f16x2(pair, twice(scale, half), twice(addend, half));
            }
        }
    }

  private:
    // Where an offset cancels most of scale * level, rounding both to f16 would leave mostly noise. So the bytes are
    // counted from the one whose weight is nearest to zero, and the offset shrinks to that weight.
    // Returns minus that byte, as a subnormal.
    QGEN_STATIC uint32_t move_to_zero(GroupValues<F> &values, int half, int slot) {
        constexpr int LOWEST = F::SIGNED ? -128 : 0;
        const float step = values.scales[half][slot] * (1.f / F::MULTIPLIER);
        float &offset = values.offsets[half][slot];
        const int byte = int(smaller(larger(0.5f - LOWEST - offset * reciprocal(step), 0.f), 255.f));
        offset = multiply_add(float(byte + LOWEST), step, offset);
        return 0x8000 | byte;
    }

    uint32_t scales[S::COUNT], offsets[S::COUNT], zeros[S::COUNT];  // rows g and g + 8, side by side
};

}  // namespace qgen
