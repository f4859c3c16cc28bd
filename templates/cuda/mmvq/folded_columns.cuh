// MMVQ's inner step for up to 4 prepared tokens. They stand twice in the columns of the mma: columns 0 to 3 collect the
// scale groups of owners 0 and 1 (slots.cuh), and columns 4 to 7 those of owners 2 and 3. That halves the float work of
// TokenColumns, and adds the same terms in the same order.
#pragma once
#include "int8.cuh"
#include "prepared_tokens.cuh"

namespace qgen {

template <class F, int STRIPS_, bool STAGED = false> class FoldedColumns {
    using S = Slots<F::GROUP>;
    static constexpr int PIECES = 2 * S::PARTS;  // the pairs of groups that one side of the columns meets

  public:
    static constexpr int TOKENS = 4, STRIPS = STRIPS_, COLUMN_TILES = 1;
    using Tokens = PreparedTokens<F, PreparedPanel, 1, STAGED>;
    static constexpr int SHARED_BYTES_A_BLOCK = 0, SHARED_BYTES_A_WARP = Tokens::SHARED_BYTES;
    Tokens tokens;

    QGEN_DEVICE FoldedColumns(const Product &p, const TokenTile &tile, uint8_t *shared)
        : tokens(p, tile, shared), lane(tokens.lane_for(0, lane_index() % 16)) {}

    QGEN_DEVICE void start(int panel) {
        QGEN_UNROLL for (int piece = 0; piece < PIECES; piece++) fetch_piece(panel, piece);
        fetch_sums<F, Tokens>(x_sums, tokens.panel_of(0, panel), lane);
    }

    QGEN_DEVICE void clear() { results = {}; }

    QGEN_DEVICE void multiply(const typename F::Tile (&w)[STRIPS], const uint32_t *table, int, int next_panel) {
        GroupValues<F> values[STRIPS];
        QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) {
            values[strip].decode(w[strip]);
            if constexpr (F::HAS_OFFSET) add_offsets(results.offsets[strip], values[strip], x_sums);
        }
        fetch_sums<F, Tokens>(x_sums, tokens.panel_of(0, next_panel), lane);
        QGEN_UNROLL for (int group = 0; group < 2 * PIECES; group++) {
            const int piece = group / 2, slot = S::slot_of(group), owner = 2 * result_side() + piece % 2;
            QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) {
                const float2 scales = {shuffle_in_quad(values[strip].scales[0][slot], owner),
                                       shuffle_in_quad(values[strip].scales[1][slot], owner)};
                add_terms(results.sums[strip][piece % 2], dots(w[strip], table, group),
                          of_group(x_scales[piece], group), scales);
            }
            if (group % 2) fetch_piece(next_panel, piece);
        }
    }

    // Rows g and g + 8 of tokens 2t and 2t + 1, for t < 2.
    QGEN_DEVICE float4 products(int strip, int) const {
        const float4 c = results.sums[strip][0] + results.sums[strip][1];
        return c + float4{shuffle_xor(c.x, 2), shuffle_xor(c.y, 2), shuffle_xor(c.z, 2), shuffle_xor(c.w, 2)};
    }
    QGEN_DEVICE float4 offsets(int strip, int) const { return results.offsets[strip]; }

  private:
    QGEN_STATIC int column_side() { return quad_index() / 4; }
    QGEN_STATIC int result_side() { return place_in_quad() / 2; }

    // With one part, the sides take groups that are 4 apart; with two, they take the parts of one group.
    QGEN_DEVICE int4 dots(const typename F::Tile &w, const uint32_t *table, int group) const {
        int4 c = magic_sums();
        QGEN_UNROLL for (int far = 0; far < 2 / S::PARTS; far++) {
            const uint32_t serves = kept_in_register(column_side() == far + S::own_part());
            const uint2 column = only_if(serves, of_group(x_levels[group / 2], group));
            c = mma_int8<F::SIGNED>(c, F::levels(w, group + 4 * far, 0, table), F::levels(w, group + 4 * far, 1, table),
                                    column);
        }
        return c;
    }

    QGEN_DEVICE void fetch_piece(int panel, int piece) {
        constexpr int APART = S::PARTS == 1 ? 2 : 0;
        const PreparedPanel &from = tokens.panel_of(0, panel);
        x_levels[piece] = Tokens::read16(from.levels[piece + APART * column_side()][lane]);
        x_scales[piece] = as_floats(Tokens::read16(from.scales[piece + APART * result_side()][place_in_quad() % 2]));
    }

    int lane;  // whose activations this one reads
    uint4 x_levels[PIECES];
    float4 x_scales[PIECES];
    float x_sums[S::COUNT];
    struct {
        float4 sums[STRIPS][2], offsets[STRIPS];
    } results;
};

}  // namespace qgen
