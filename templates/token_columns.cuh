// MMVQ's inner step for prepared tokens, one in each column of the mma.
// A sum is kept for each lane that owns scales, so that it adds the same terms in the same order as GroupColumns.
#pragma once
#include "int8.cuh"

namespace qgen {

template <class F, int TOKENS_, int STRIPS_> class TokenColumns {
    using S = Slots<F::GROUP>;

  public:
    static constexpr int TOKENS = TOKENS_, STRIPS = STRIPS_, COLUMN_TILES = TOKENS / 8;

    QGEN_DEVICE void fetch(const Product &p, int block) {
        QGEN_UNROLL for (int pair = 0; pair < 4; pair++) fetch_pair(p, block, pair);
        fetch_sums(p, block);
    }

    QGEN_DEVICE void clear() { results = {}; }

    // Adds the fetched block's products. Each part of it is replaced by the next block's as soon as it has been used.
    QGEN_DEVICE void multiply(const Product &p, const typename F::Tile (&w)[STRIPS], const uint32_t *table, int next_block) {
        GroupValues<F> values[STRIPS];
        QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) {
            values[strip].decode(w[strip]);
            QGEN_UNROLL for (int tile = 0; tile < COLUMN_TILES && F::HAS_OFFSET; tile++)
                add_offsets(results.offsets[strip][tile], values[strip], x[tile].sums);
        }
        fetch_sums(p, next_block);
        QGEN_UNROLL for (int group = 0; group < 8; group++) {
            QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) multiply_group(w[strip], values[strip], table, strip, group);
            if (group % 2) fetch_pair(p, next_block, group / 2);
        }
    }

    // Rows g and g + 8 of tokens 2t and 2t + 1 of a column tile.
    QGEN_DEVICE float4 products(int strip, int tile) const {
        const float4(&sums)[4] = results.sums[strip][tile];
        return (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
    QGEN_DEVICE float4 offsets(int strip, int tile) const { return results.offsets[strip][tile]; }

  private:
    QGEN_DEVICE void multiply_group(const typename F::Tile &w, const GroupValues<F> &values, const uint32_t *table, int strip, int group) {
        const uint2 row0 = F::levels(w, group, 0, table), row8 = F::levels(w, group, 1, table);
        QGEN_UNROLL for (int part = 0; part < S::PARTS; part++) {
            const float scale0 = S::fetch(values.scales[0], group, part), scale8 = S::fetch(values.scales[1], group, part);
            QGEN_UNROLL for (int tile = 0; tile < COLUMN_TILES; tile++) {
                const uint4 levels = x[tile].levels[group / 2];
                const float4 scales = x[tile].scales[group / 2];
                const uint2 column = group % 2 ? uint2{levels.z, levels.w} : uint2{levels.x, levels.y};
                const float2 x_scales = group % 2 ? float2{scales.z, scales.w} : float2{scales.x, scales.y};
                // With two parts, each mma sees the activations of one and zeros for the other.
                const int4 c = mma_int8<F::SIGNED>(magic_sums(), row0, row8, S::own_part() == part ? column : uint2{});
                float4 &sum = results.sums[strip][tile][S::owner_of(group, part)];
                sum = {add_term(sum.x, c.x, x_scales.x, scale0), add_term(sum.y, c.y, x_scales.y, scale0),
                       add_term(sum.z, c.z, x_scales.x, scale8), add_term(sum.w, c.w, x_scales.y, scale8)};
            }
        }
    }

    QGEN_STATIC const PreparedBlock &prepared(const Product &p, int tile, int block) {
        return reinterpret_cast<const PreparedBlock *>(p.prepared)[tile * p.blocks() + block];
    }
    // Columns past the last token repeat the tile's first, which costs no traffic.
    QGEN_STATIC int source_lane(const Product &p, int tile) {
        return 8 * tile + quad_index() < p.tokens ? lane_index() : place_in_quad();
    }

    QGEN_DEVICE void fetch_pair(const Product &p, int block, int pair) {
        QGEN_UNROLL for (int tile = 0; tile < COLUMN_TILES; tile++) {
            x[tile].levels[pair] = load16(prepared(p, tile, block).levels[pair][source_lane(p, tile)]);
            x[tile].scales[pair] = as_floats(load16(prepared(p, tile, block).scales[pair][place_in_quad()]));
        }
    }
    QGEN_DEVICE void fetch_sums(const Product &p, int block) {
        QGEN_UNROLL for (int tile = 0; tile < COLUMN_TILES && F::HAS_OFFSET; tile++)
            QGEN_UNROLL for (int slot = 0; slot < S::COUNT; slot += 2) {
                const uint2 sums = load8(&prepared(p, tile, block).sums[source_lane(p, tile)][slot]);
                x[tile].sums[slot] = as_float(sums.x), x[tile].sums[slot + 1] = as_float(sums.y);
            }
    }

    struct {
        uint4 levels[4];
        float4 scales[4];
        float sums[S::COUNT];
    } x[COLUMN_TILES];
    struct {
        float4 sums[STRIPS][COLUMN_TILES][4], offsets[STRIPS][COLUMN_TILES];
    } results;
};

}  // namespace qgen
