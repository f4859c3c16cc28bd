// Turns a tile of float levels into f16 fragments: each weight times its row's gain.
#pragma once
#include "slots.cuh"

namespace qgen {

// The first or the second of a 32-group's two products. `x` is this lane's 8 values of token g.
QGEN_DEVICE float4 multiply_halves(float4 sum, const uint32_t (&rows)[4], uint4 x, bool is_second) {
    return mma_f16(sum, {rows[0], rows[1], rows[2], rows[3]}, is_second ? uint2{x.z, x.w} : uint2{x.x, x.y});
}

// With IS_BARE it gives the levels alone.
template <class F, bool IS_BARE = false> class FloatDecoder {
    using S = Slots<F::GROUP>;

  public:
    QGEN_DEVICE void start(const typename F::Tile &w, float2 row_gains) {
        gains = row_gains;
        values.decode(w);
        QGEN_UNROLL for (int slot = 0; slot < S::COUNT && F::HAS_HALVES; slot++) {
            const auto gained = [&](const auto &rows, float unit) {
                return to_f16x2(rows[0][slot] * unit * gains.x, rows[1][slot] * unit * gains.y);
            };
            scales[slot] = gained(values.scales, F::HALF_UNIT), offsets[slot] = gained(values.offsets, 1);
        }
    }

    // A 32-group makes the fragments of two products, each 16 deep.
    QGEN_DEVICE void decode(const typename F::Tile &w, int group, const uint32_t *table, uint32_t (&first)[4],
                            uint32_t (&second)[4]) const {
        uint4 rows[2];
        if constexpr (IS_BARE)
            rows[0] = F::halves(w, group, 0, table), rows[1] = F::halves(w, group, 1, table);
        else if constexpr (F::HAS_HALVES)
            from_halves(w, group, table, rows);
        else
            from_exact_levels(w, group, rows);
        QGEN_UNROLL for (int half = 0; half < 2; half++) {
            first[half] = rows[half].x, first[half + 2] = rows[half].y;
            second[half] = rows[half].z, second[half + 2] = rows[half].w;
        }
    }

    // What bare levels lack, for rows g and g + 8. With IS_OWN it is right only in the lane that has decoded the scale.
    template <bool IS_OWN> QGEN_DEVICE float2 left_out(int group) const {
        const auto of_row = [&](int half, float gain) {
            const float own = values.scales[half][S::slot_of(group)] * F::HALF_UNIT * gain;
            return IS_OWN ? own : shuffle_in_quad(own, S::owner_of(group, 0));
        };
        return {of_row(0, gains.x), of_row(1, gains.y)};
    }

  private:
    QGEN_DEVICE void from_halves(const typename F::Tile &w, int group, const uint32_t *table, uint4 (&rows)[2]) const {
        const uint32_t scale = S::fetch(scales, group, S::own_part());
        const uint32_t offset = F::HAS_OFFSET ? S::fetch(offsets, group, S::own_part()) : 0;
        QGEN_UNROLL for (int half = 0; half < 2; half++) {
            const auto weights = [&](uint32_t pair) {
                return multiply_add_f16x2(pair, twice(scale, half), twice(offset, half));
            };
            const uint4 levels = F::halves(w, group, half, table);
            rows[half] = {weights(levels.x), weights(levels.y), weights(levels.z), weights(levels.w)};
        }
    }

    QGEN_DEVICE void from_exact_levels(const typename F::Tile &w, int group, uint4 (&rows)[2]) const {
        QGEN_UNROLL for (int half = 0; half < 2; half++) {
            const float scale = S::fetch(values.scales[half], group, S::own_part()), gain = half ? gains.y : gains.x;
            const float offset = F::HAS_OFFSET ? S::fetch(values.offsets[half], group, S::own_part()) : 0;
            const auto weight = [&](int i) {
                return multiply_add(F::exact_level(w, group, half, i), scale, offset) * gain;
            };
            const auto pair = [&](int i) { return to_f16x2(weight(i), weight(i + 1)); };
            rows[half] = {pair(0), pair(2), pair(4), pair(6)};
        }
    }

    float2 gains;
    GroupValues<F> values;
    uint32_t scales[S::COUNT], offsets[S::COUNT];  // rows g and g + 8, side by side
};

}  // namespace qgen
