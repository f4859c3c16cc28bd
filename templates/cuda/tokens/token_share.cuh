// A warp's share of one token: every `step`th of some panels, of which each lane has 8 neighbouring values.
#pragma once
#include "values.cuh"

namespace qgen {

class TokenShare {
  public:
    // This comes before wait_for_inputs(), so that no arithmetic stands between that and the loads.
    QGEN_DEVICE void aim(const Product &p, const uint8_t *token, Range some, int every) {
        panels = some, step = every;
        values = worked_out(token + column(0) * type_bytes(p.type));
        if (p.norm) gains = worked_out(p.norm + column(0) * type_bytes(p.type_of(p.norm_type)));
    }
    // The thread block's warps take all panels in turn.
    QGEN_DEVICE void aim(const Product &p, const uint8_t *token) {
        aim(p, token, {warp_index(), p.panels()}, warp_count());
    }

    // These count the warp's own panels.
    QGEN_DEVICE int panel(int i) const { return panels.begin + i * step; }
    QGEN_DEVICE bool has(int i) const { return panel(i) < panels.end; }
    QGEN_DEVICE EightValues load(const Product &p, int i) const { return load(p, p.type, values, i); }
    QGEN_DEVICE EightValues load_gains(const Product &p, int i) const {
        return load(p, p.type_of(p.norm_type), gains, i);
    }
    QGEN_DEVICE void prefetch_first(const Product &p) const {
        if (is_inside(p, 0)) prefetch_to_l2(values);
    }

  private:
    QGEN_DEVICE int column(int i) const { return TILE_COLUMNS * panel(i) + 8 * lane_index(); }
    QGEN_DEVICE bool is_inside(const Product &p, int i) const {
        return has(i) && (p.columns % TILE_COLUMNS == 0 || column(i) < p.columns);
    }

    QGEN_DEVICE EightValues load(const Product &p, Type type, const uint8_t *first, int i) const {
        EightValues raw;
        raw.load(type, first + TILE_COLUMNS * i * step * type_bytes(type), is_inside(p, i));
        return raw;
    }

    Range panels;
    int step;
    const uint8_t *values, *gains = nullptr;
};

}  // namespace qgen
