// MMVQ's inner step for very few tokens, which it quantizes itself. The columns of the mma stand for the scale groups of
// one token, so a lane ends up with the dot products of its own slots, and scales are applied once a tile.
#pragma once
#include "int8.cuh"

namespace qgen {

template <class F, int TOKENS_, int STRIPS_> class GroupColumns {
    using S = Slots<F::GROUP>;
    static constexpr int CHAIN_LENGTH = 8 / S::PARTS;  // the 32-groups whose scales fill 8 columns

  public:
    static constexpr int TOKENS = TOKENS_, STRIPS = STRIPS_, COLUMN_TILES = 1;

    QGEN_DEVICE void fetch(const Product &p, int block) {
        QGEN_UNROLL for (int token = 0; token < TOKENS; token++)
            raw[token].load(p, token, TILE_COLUMNS * block + 8 * lane_index());
    }

    QGEN_DEVICE void clear() { results = {}; }

    // Adds the fetched block's products, and fetches another.
    QGEN_DEVICE void multiply(const Product &p, const typename F::Tile (&w)[STRIPS], const uint32_t *table, int next_block) {
        Quantized x[TOKENS];
        QGEN_UNROLL for (int token = 0; token < TOKENS; token++) x[token] = quantize(p.type, raw[token]);
        fetch(p, next_block);

        int4 dots[STRIPS][TOKENS][S::PARTS];
        uint2 levels[TOKENS], columns[TOKENS];
        QGEN_UNROLL for (int group = 0; group < 8; group++) {
            // Column 2t + i of a chain collects slot i of lane t's pair of slots; the other columns get zeros.
            const int chain = group / CHAIN_LENGTH, column = 2 * S::owner_of(group, S::own_part()) + group % 2;
            QGEN_UNROLL for (int token = 0; token < TOKENS; token++) {
                if (group % CHAIN_LENGTH == 0) levels[token] = levels_for(x[token].levels, chain);
                columns[token] = quad_index() == column ? levels[token] : uint2{};
            }
            QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) {
                const uint2 row0 = F::levels(w[strip], group, 0, table), row8 = F::levels(w[strip], group, 1, table);
                QGEN_UNROLL for (int token = 0; token < TOKENS; token++) {
                    int4 &c = dots[strip][token][chain];
                    c = mma_int8<F::SIGNED>(group % CHAIN_LENGTH ? c : magic_sums(), row0, row8, columns[token]);
                }
            }
        }
        apply_scales(w, x, dots);
    }

    // Rows g and g + 8 of tokens 2t and 2t + 1, as an mma leaves them.
    QGEN_DEVICE float4 products(int strip, int) const {
        float c[4] = {};
        QGEN_UNROLL for (int token = 0; token < TOKENS; token++)
            QGEN_UNROLL for (int half = 0; half < 2; half++) {
                float sum = results.sums[strip][token][half];
                sum += shuffle_xor(sum, 1);
                sum += shuffle_xor(sum, 2);
                if (token < 2 || token / 2 == place_in_quad()) c[2 * half + token % 2] = sum;
            }
        return {c[0], c[1], c[2], c[3]};
    }
    QGEN_DEVICE float4 offsets(int strip, int) const { return results.offsets[strip]; }

  private:
    // Quad g quantized 32-group g. With two parts, column g serves group g % 4 of each chain.
    QGEN_STATIC uint2 levels_for(uint2 levels, int chain) {
        if constexpr (S::PARTS == 1) return levels;
        const int from = 16 * chain + lane_index() % 16;
        return {shuffle(levels.x, from), shuffle(levels.y, from)};
    }

    QGEN_DEVICE void apply_scales(const typename F::Tile (&w)[STRIPS], const Quantized (&x)[TOKENS], const int4 (&dots)[STRIPS][TOKENS][S::PARTS]) {
        float x_scales[TOKENS][S::COUNT], x_sums[S::COUNT];
        QGEN_UNROLL for (int token = 0; token < TOKENS; token++) {
            const float sum = F::HAS_OFFSET ? group_sum<F::GROUP>(x[token]) : 0;
            QGEN_UNROLL for (int slot = 0; slot < S::COUNT; slot++) {
                const int from = 4 * S::group_of(place_in_quad(), slot) + 2 * S::own_part();
                x_scales[token][slot] = shuffle(x[token].scale, from);
                const float slot_sum = F::HAS_OFFSET ? shuffle(sum, from) : 0;
                if (token == 0 || token == quad_index()) x_sums[slot] = slot_sum;
            }
        }
        QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) {
            GroupValues<F> values;
            values.decode(w[strip]);
            if constexpr (F::HAS_OFFSET) add_offsets(results.offsets[strip], values, x_sums);
            QGEN_UNROLL for (int token = 0; token < TOKENS; token++)
                QGEN_UNROLL for (int slot = 0; slot < S::COUNT; slot++) {
                    const int4 c = dots[strip][token][slot / 2];
                    float(&sums)[2] = results.sums[strip][token];
                    sums[0] = add_term(sums[0], slot % 2 ? c.y : c.x, x_scales[token][slot], values.scales[0][slot]);
                    sums[1] = add_term(sums[1], slot % 2 ? c.w : c.z, x_scales[token][slot], values.scales[1][slot]);
                }
        }
    }

    EightValues raw[TOKENS];
    struct {
        float sums[STRIPS][TOKENS][2];
        float4 offsets[STRIPS];
    } results;
};

}  // namespace qgen
