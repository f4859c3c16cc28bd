// MMVQ's inner step for one or two tokens, which the thread block rounds itself. The columns of the mma stand for the
// scale groups of one token, so a lane ends up with the dot products of its own slots, and scales are applied once a
// tile.
#pragma once
#include "own_tokens.cuh"

namespace qgen {

template <class F> struct alignas(16) Int8Panel {
    using S = Slots<F::GROUP>;
    uint2 levels[32];
    float slots[1 + F::HAS_OFFSET][4][S::COUNT];  // [scales, then sums][owner][slot]
    float squares;

    QGEN_DEVICE void store(const Quantized &q) {
        const int owner = S::owner_of(quad_index(), S::own_part()), slot = S::slot_of(quad_index());
        const float sum = F::HAS_OFFSET ? group_sum<F::GROUP>(q) : 0;
        levels[lane_index()] = q.levels;
        slots[0][owner][slot] = q.scale;
        if constexpr (F::HAS_OFFSET) slots[1][owner][slot] = sum;
    }
};

template <class F, int TOKENS_, int STRIPS_> class GroupColumns : public OwnTokens<F, Int8Panel<F>, TOKENS_, STRIPS_> {
    using S = Slots<F::GROUP>;
    using Panel = Int8Panel<F>;
    using Own = OwnTokens<F, Panel, TOKENS_, STRIPS_>;
    static constexpr int CHAIN_LENGTH = 8 / S::PARTS;  // the 32-groups whose scales fill 8 columns

  public:
    static constexpr int TOKENS = TOKENS_, STRIPS = STRIPS_, COLUMN_TILES = 1;
    using Own::Own;

    // Column 2t + i of a chain collects slot i of lane t's pair of slots; the other columns get zeros.
    // With two parts, column g serves group g % 4 of each chain.
    QGEN_DEVICE void aim(const Product &p, Range panels, int step) {
        Own::aim(p, panels, step);
        QGEN_UNROLL for (int group = 0; group < CHAIN_LENGTH; group++)
            serves[group] = worked_out(uint32_t(quad_index() == 2 * S::owner_of(group, S::own_part()) + group % 2));
    }

    QGEN_DEVICE void clear() { results = {}; }

    QGEN_DEVICE void multiply(const typename F::Tile (&w)[STRIPS], const uint32_t *table, int panel, int) {
        const Panel *tokens = this->tokens_of(panel);
        int4 dots[STRIPS][TOKENS][S::PARTS];
        uint2 levels[TOKENS], columns[TOKENS];
        QGEN_UNROLL for (int group = 0; group < 8; group++) {
            const int chain = group / CHAIN_LENGTH;
            QGEN_UNROLL for (int token = 0; token < TOKENS; token++) {
                if (group % CHAIN_LENGTH == 0)
                    levels[token] = tokens[token].levels[4 * group + lane_index() % (4 * CHAIN_LENGTH)];
                columns[token] = only_if(serves[group % CHAIN_LENGTH], levels[token]);
            }
            QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) {
                const uint2 row0 = F::levels(w[strip], group, 0, table), row8 = F::levels(w[strip], group, 1, table);
                QGEN_UNROLL for (int token = 0; token < TOKENS; token++) {
                    int4 &c = dots[strip][token][chain];
                    c = mma_int8<F::SIGNED>(group % CHAIN_LENGTH ? c : magic_sums(), row0, row8, columns[token]);
                }
            }
        }
        apply_scales(w, tokens, dots);
    }

    // Rows g and g + 8 of both tokens, as an mma leaves them for t = 0.
    QGEN_DEVICE float4 products(int strip, int) const {
        float c[4] = {};
        QGEN_UNROLL for (int token = 0; token < TOKENS; token++)
            QGEN_UNROLL for (int half = 0; half < 2; half++) {
                float sum = results.sums[strip][token][half];
                sum += shuffle_xor(sum, 1);
                sum += shuffle_xor(sum, 2);
                c[2 * half + token] = sum;
            }
        return {c[0], c[1], c[2], c[3]};
    }
    QGEN_DEVICE float4 offsets(int strip, int) const { return results.offsets[strip]; }

  private:
    QGEN_DEVICE void apply_scales(const typename F::Tile (&w)[STRIPS], const Panel *tokens,
                                  const int4 (&dots)[STRIPS][TOKENS][S::PARTS]) {
        QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) {
            GroupValues<F> values;
            values.decode(w[strip]);
            if constexpr (F::HAS_OFFSET)
                add_offsets(results.offsets[strip], values,
                            tokens[smaller(quad_index(), TOKENS - 1)].slots[1][place_in_quad()]);
            QGEN_UNROLL for (int token = 0; token < TOKENS; token++)
                QGEN_UNROLL for (int slot = 0; slot < S::COUNT; slot++) {
                    const int4 c = dots[strip][token][slot / 2];
                    const float x_scale = tokens[token].slots[0][place_in_quad()][slot];
                    float (&sums)[2] = results.sums[strip][token];
                    sums[0] = add_term(sums[0], slot % 2 ? c.y : c.x, x_scale, values.scales[0][slot]);
                    sums[1] = add_term(sums[1], slot % 2 ? c.w : c.z, x_scale, values.scales[1][slot]);
                }
        }
    }

    uint32_t serves[CHAIN_LENGTH];  // whether this lane's column does so for a group of a chain
    struct {
        float sums[STRIPS][TOKENS][2];
        float4 offsets[STRIPS];
    } results;
};

}  // namespace qgen
