// A warp's attention of some tiles of queries to tiles of positions, with the softmax kept up to date as those pass.
// All tiles are in shared memory. As an mma leaves them, a lane has queries g and g + 8 of each tile.
#pragma once
#include "heads.cuh"

namespace qgen {

constexpr float NO_PEAK = -1e30f;  // finite, so that a query that has seen nothing yet gives no NaN

// A head's sink takes a share of the softmax as one more position would. Like all scores, it is for powers of two.
QGEN_DEVICE float sink_of(const Attention &a, int head) {
    return a.sinks ? load_one(a.vector_type, a.sinks, head) * LOG2_E : 0;
}

// What a query's sums are multiplied by in the end.
QGEN_DEVICE float inverse_of_total(const Attention &a, float total, float peak, float sink) {
    return reciprocal(a.sinks ? total + power_of_two(sink - peak) : total);
}

template <int SIZE, int QUERY_TILES, int KEY_TILES> class Attending {
    using Tile = HeadTile<SIZE>;

  public:
    float4 sums[QUERY_TILES][Tile::UNITS] = {};  // of the values, times their weights
    float2 peaks[QUERY_TILES];                   // the highest scores, whose weight is 1

    QGEN_DEVICE Attending() {
        QGEN_UNROLL for (int q = 0; q < QUERY_TILES; q++) peaks[q] = {NO_PEAK, NO_PEAK};
    }

    QGEN_DEVICE void score(const Attention &a, const uint8_t *queries, const uint8_t *keys) {
        QGEN_UNROLL for (int i = 0; i < QUERY_TILES * 2 * KEY_TILES; i++) scores[i % QUERY_TILES][i / QUERY_TILES] = {};
        QGEN_UNROLL for (int unit = 0; unit < Tile::UNITS; unit += 2) {
            uint4 rows[QUERY_TILES];
            QGEN_UNROLL for (int q = 0; q < QUERY_TILES; q++) rows[q] = two_units<false>(queries, q, unit);
            QGEN_UNROLL for (int k = 0; k < KEY_TILES; k++) {
                const uint4 key = two_units<false>(keys, k, unit);
                QGEN_UNROLL for (int q = 0; q < QUERY_TILES; q++) {
                    scores[q][2 * k] = mma_f16(scores[q][2 * k], rows[q], {key.x, key.z});
                    scores[q][2 * k + 1] = mma_f16(scores[q][2 * k + 1], rows[q], {key.y, key.w});
                }
            }
        }
        QGEN_UNROLL for (int i = 0; i < QUERY_TILES * 2 * KEY_TILES && a.is_capped; i++) {
            float4 &c = scores[i % QUERY_TILES][i / QUERY_TILES];
            const float cap = a.cap * LOG2_E;
            c = {capped(c.x, cap), capped(c.y, cap), capped(c.z, cap), capped(c.w, cap)};
        }
    }

    // Hides what a query must not see. The first query stands `ahead` positions after the first key, and each other
    // one `step` positions after the one before.
    QGEN_DEVICE void mask(int ahead, int step, int window) {
        QGEN_UNROLL for (int q = 0; q < QUERY_TILES; q++)
            QGEN_UNROLL for (int k = 0; k < 2 * KEY_TILES; k++) {
                const int distance = ahead + step * (TILE_PLACES * q + quad_index()) - 8 * k - 2 * place_in_quad();
                const auto seen = [&](float score, int more) {
                    return uint32_t(distance + more) < uint32_t(window) ? score : negative_infinity();
                };
                float4 &c = scores[q][k];
                c = {seen(c.x, 0), seen(c.y, -1), seen(c.z, 8 * step), seen(c.w, 8 * step - 1)};
            }
    }

    QGEN_DEVICE void add(const uint8_t *values) {
        uint4 weights[QUERY_TILES][KEY_TILES];
        QGEN_UNROLL for (int q = 0; q < QUERY_TILES; q++) weigh(q, weights[q]);
        QGEN_UNROLL for (int k = 0; k < KEY_TILES; k++)
            QGEN_UNROLL for (int unit = 0; unit < Tile::UNITS; unit += 2) {
                const uint4 value = two_units<true>(values, k, unit);
                QGEN_UNROLL for (int q = 0; q < QUERY_TILES; q++) {
                    sums[q][unit] = mma_f16(sums[q][unit], weights[q][k], {value.x, value.y});
                    sums[q][unit + 1] = mma_f16(sums[q][unit + 1], weights[q][k], {value.z, value.w});
                }
            }
    }

    // The sums of the weights.
    QGEN_DEVICE float2 totals(int q) const {
        float2 v = own_totals[q];
        QGEN_UNROLL for (int mask = 1; mask < 4; mask *= 2)
            v = {v.x + shuffle_xor(v.x, mask), v.y + shuffle_xor(v.y, mask)};
        return v;
    }

  private:
    template <bool TRANSPOSED> QGEN_STATIC uint4 two_units(const uint8_t *tiles, int tile, int unit) {
        return load_matrices<TRANSPOSED>(tiles + tile * Tile::BYTES + Tile::unit_at(unit, lane_index()));
    }

    QGEN_DEVICE void weigh(int q, uint4 (&weights)[KEY_TILES]) {
        float2 peak = peaks[q];
        QGEN_UNROLL for (int k = 0; k < 2 * KEY_TILES; k++) {
            const float4 c = scores[q][k];
            peak = {maximum(peak.x, maximum(c.x, c.y)), maximum(peak.y, maximum(c.z, c.w))};
        }
        QGEN_UNROLL for (int mask = 1; mask < 4; mask *= 2)
            peak = {maximum(peak.x, shuffle_xor(peak.x, mask)), maximum(peak.y, shuffle_xor(peak.y, mask))};
        const float2 shrink = {power_of_two(peaks[q].x - peak.x), power_of_two(peaks[q].y - peak.y)};
        QGEN_UNROLL for (int unit = 0; unit < Tile::UNITS; unit++)
            sums[q][unit] = sums[q][unit] * float4{shrink.x, shrink.x, shrink.y, shrink.y};
        float2 total = {own_totals[q].x * shrink.x, own_totals[q].y * shrink.y};
        const auto pair = [](float a, float b, float peak, float &total) {
            a = power_of_two(a - peak), b = power_of_two(b - peak), total += a + b;
            return to_f16x2(a, b);
        };
        QGEN_UNROLL for (int k = 0; k < KEY_TILES; k++) {
            const float4 low = scores[q][2 * k], high = scores[q][2 * k + 1];
            weights[k] = {pair(low.x, low.y, peak.x, total.x), pair(low.z, low.w, peak.y, total.y),
                          pair(high.x, high.y, peak.x, total.x), pair(high.z, high.w, peak.y, total.y)};
        }
        peaks[q] = peak, own_totals[q] = total;
    }

    float4 scores[QUERY_TILES][2 * KEY_TILES];
    float2 own_totals[QUERY_TILES] = {};
};

}  // namespace qgen
