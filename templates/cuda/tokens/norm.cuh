// The RMS norm that a product may apply to its tokens first.
#pragma once
#include "token_share.cuh"

namespace qgen {

QGEN_DEVICE float sum_of_squares(const float (&v)[8]) {
    float sum = 0;
    QGEN_UNROLL for (int i = 0; i < 8; i++) sum = multiply_add(v[i], v[i], sum);
    return sum;
}
QGEN_DEVICE float inverse_rms(float squares, int count, float eps) {
    return inverse_root(multiply_add(squares, reciprocal(float(count)), eps));
}

QGEN_DEVICE void convert_gains(const EightValues &raw, Type type, float offset, float (&gains)[8]) {
    raw.convert(type, gains);
    QGEN_UNROLL for (int i = 0; i < 8; i++) gains[i] += offset;
}

// The gains are weights as a rule, and so are seldom in the cache.
QGEN_DEVICE void prefetch_gains(const Product &p) {
    if (const int64_t at = 128 * thread_in_grid(); p.norm && at < p.columns * type_bytes(p.type_of(p.norm_type)))
        prefetch_to_l2(p.norm + at);
}

// Eight activations with their gains.
struct GainedValues {
    EightValues raw, gains;

    QGEN_DEVICE void load(const Product &p, const TokenShare &share, int i) {
        raw = share.load(p, i), gains = share.load_gains(p, i);
    }
    QGEN_DEVICE float squares(const Product &p) const {
        float v[8];
        raw.convert(p.type, v);
        return sum_of_squares(v);
    }
    QGEN_DEVICE void convert(const Product &p, float (&v)[8], float factor = 1) const {
        float g[8];
        raw.convert(p.type, v), convert_gains(gains, p.type_of(p.norm_type), p.gain_offset, g);
        QGEN_UNROLL for (int i = 0; i < 8; i++) v[i] = v[i] * factor * g[i];
    }
};

// A thread block norms a token, with its warps taking the panels in turn. A warp's first KEPT panels stay in registers,
// and any others are read twice. The squares are added in one order whatever the number of warps.
// `squares(panel)` is a float in shared memory.
template <int KEPT> class NormedToken {
  public:
    QGEN_DEVICE void load(const Product &p, const TokenShare &from) {
        share = from;
        QGEN_UNROLL for (int i = 0; i < KEPT; i++) kept[i].load(p, share, i);
        sync_warp();  // the assembler would otherwise put the gains' loads off
    }

    // A sync_threads() must follow.
    template <class Squares> QGEN_DEVICE void measure(const Product &p, Squares squares) const {
        each_panel(p, [&](int panel, const GainedValues &values) {
            const float sum = sum_of_warp(values.squares(p));
            if (lane_index() == 0) squares(panel) = sum;
        });
    }

    // Calls `use` with each of the warp's panels and this lane's values of it.
    template <class Squares, class Use> QGEN_DEVICE void apply(const Product &p, Squares squares, Use use) const {
        float sum = 0;
        QGEN_ROLLED for (int panel = lane_index(); panel < p.panels(); panel += 32) sum += squares(panel);
        const float factor = inverse_rms(sum_of_warp(sum), p.columns, p.eps);
        each_panel(p, [&](int panel, const GainedValues &values) {
            float v[8];
            values.convert(p, v, factor);
            use(panel, v);
        });
    }

  private:
    template <class Visit> QGEN_DEVICE void each_panel(const Product &p, Visit visit) const {
        QGEN_UNROLL for (int i = 0; i < KEPT; i++)
            if (share.has(i)) visit(share.panel(i), kept[i]);
        QGEN_ROLLED for (int i = KEPT; share.has(i); i++) {
            GainedValues values;
            values.load(p, share, i);
            visit(share.panel(i), values);
        }
    }

    TokenShare share;
    GainedValues kept[KEPT];
};

}  // namespace qgen
