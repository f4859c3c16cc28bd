// A quad's share-out of its rows' scales, which operators.cuh describes.
#pragma once
#include "arguments.cuh"
#include "decode.cuh"

namespace qgen {

template <int GROUP> struct Slots {
    static constexpr int PARTS = 32 / GROUP, COUNT = 2 * PARTS;

    QGEN_STATIC int slot_of(int group) { return slot_of_group(group, PARTS); }
    QGEN_STATIC int owner_of(int group, int part) { return owner_of_group(group, part, PARTS); }

    // The part that this lane's own weights lie in. Its slots belong to the same part.
    QGEN_STATIC int own_part() { return PARTS == 1 ? 0 : place_in_quad() / 2; }

    template <class T> QGEN_STATIC T fetch(const T (&slots)[COUNT], int group, int part) {
        return shuffle_in_quad(slots[slot_of(group)], owner_of(group, part));
    }
};

// The factor and the gain of row g of a strip; those of row g + 8 lie 8 further on.
QGEN_DEVICE const float2 *row_scales(const Product &p, int expert, int strip) {
    return p.matrix_of(strip).row_scales + p.index_of(expert, strip) * TILE_ROWS + quad_index();
}

// The part of the scale that comes from the headers of rows g and g + 8.
template <class F> QGEN_DEVICE float2 row_factors(const Product &p, int expert, int strip) {
    if constexpr (!F::HAS_ROW_FACTOR) return {1, 1};
    const float2 *row = row_scales(p, expert, strip);
    return {as_float(load4(row)), as_float(load4(row + 8))};
}

// This lane's slots of a tile, for rows g and g + 8.
template <class F> struct GroupValues {
    float scales[2][Slots<F::GROUP>::COUNT], offsets[2][Slots<F::GROUP>::COUNT];

    QGEN_DEVICE void decode(const typename F::Tile &w, float2 row_factors = {1, 1}) {
        QGEN_UNROLL for (int half = 0; half < 2; half++)
            QGEN_UNROLL for (int slot = 0; slot < Slots<F::GROUP>::COUNT; slot++) {
                scales[half][slot] = F::scale(w, slot, half, half ? row_factors.y : row_factors.x);
                offsets[half][slot] = F::offset(w, slot, half);
            }
    }
};

}  // namespace qgen
