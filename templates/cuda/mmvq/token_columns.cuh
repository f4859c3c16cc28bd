// MMVQ's inner step for prepared tokens, one in each column of the mma.
// A sum is kept for each lane that owns scales, so that it adds the same terms in the same order as GroupColumns.
#pragma once
#include "int8.cuh"
#include "prepared_tokens.cuh"

namespace qgen {

template <class F, int TOKENS_, int STRIPS_, bool STAGED = false> class TokenColumns {
    using S = Slots<F::GROUP>;

  public:
    static constexpr int TOKENS = TOKENS_, STRIPS = STRIPS_, COLUMN_TILES = TOKENS / 8;
    using Tokens = PreparedTokens<F, PreparedPanel, COLUMN_TILES, STAGED>;
    static constexpr int SHARED_BYTES_A_BLOCK = 0, SHARED_BYTES_A_WARP = Tokens::SHARED_BYTES;
    Tokens tokens;

    QGEN_DEVICE TokenColumns(const Product &p, const TokenTile &tile, uint8_t *shared) : tokens(p, tile, shared) {}

    QGEN_DEVICE void start(int panel) {
        QGEN_UNROLL for (int pair = 0; pair < AHEAD; pair++) fetch_pair(panel, pair);
        fetch_all_sums(panel);
    }

    QGEN_DEVICE void clear() { results = {}; }

    // Each piece of the tokens is replaced by a later one as soon as it has been used.
    QGEN_DEVICE void multiply(const typename F::Tile (&w)[STRIPS], const uint32_t *table, int panel, int next_panel) {
        GroupValues<F> values[STRIPS];
        QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) {
            values[strip].decode(w[strip]);
            QGEN_UNROLL for (int tile = 0; tile < COLUMN_TILES && F::HAS_OFFSET; tile++)
                add_offsets(results.offsets[strip][tile], values[strip], x[tile].sums);
        }
        fetch_all_sums(next_panel);
        QGEN_UNROLL for (int group = 0; group < 8; group++) {
            const int held = group / 2 % AHEAD, later = group / 2 + AHEAD;
            QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) {
                DecodedGroup<F> decoded;
                decoded.decode(w[strip], values[strip], table, group);
                QGEN_UNROLL for (int part = 0; part < S::PARTS; part++)
                    QGEN_UNROLL for (int tile = 0; tile < COLUMN_TILES; tile++)
                        add_terms(results.sums[strip][tile][S::owner_of(group, part)],
                                  decoded.dots(part, of_group(x[tile].levels[held], group)),
                                  of_group(x[tile].scales[held], group), decoded.scales[part]);
            }
            if (group % 2) fetch_pair(later < 4 ? panel : next_panel, later % 4);
        }
    }

    // Rows g and g + 8 of tokens 2t and 2t + 1 of a column tile.
    QGEN_DEVICE float4 products(int strip, int tile) const {
        const float4(&sums)[4] = results.sums[strip][tile];
        return (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
    QGEN_DEVICE float4 offsets(int strip, int tile) const { return results.offsets[strip][tile]; }

  private:
    static constexpr int AHEAD = COLUMN_TILES == 1 ? 4 : 1;  // the pairs of groups that wait in registers; more spill

    QGEN_DEVICE void fetch_pair(int panel, int pair) {
        QGEN_UNROLL for (int tile = 0; tile < COLUMN_TILES; tile++) {
            const PreparedPanel &from = tokens.panel_of(tile, panel);
            x[tile].levels[pair % AHEAD] = Tokens::read16(from.levels[pair][tokens.lane_for(tile, lane_index())]);
            x[tile].scales[pair % AHEAD] = as_floats(Tokens::read16(from.scales[pair][place_in_quad()]));
        }
    }
    QGEN_DEVICE void fetch_all_sums(int panel) {
        QGEN_UNROLL for (int tile = 0; tile < COLUMN_TILES; tile++)
            fetch_sums<F, Tokens>(x[tile].sums, tokens.panel_of(tile, panel), tokens.lane_for(tile, lane_index()));
    }

    struct {
        uint4 levels[AHEAD];
        float4 scales[AHEAD];
        float sums[S::COUNT];
    } x[COLUMN_TILES];
    struct {
        float4 sums[STRIPS][COLUMN_TILES][4], offsets[STRIPS][COLUMN_TILES];
    } results;
};

}  // namespace qgen
