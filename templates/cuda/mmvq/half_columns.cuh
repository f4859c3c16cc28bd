// MMVQ's inner step for float levels, on f16 tensor cores, with a token in each column of the mma.
#pragma once
#include "float_decode.cuh"
#include "own_tokens.cuh"

namespace qgen {

// The arithmetic, which is the same wherever the tokens lie.
template <class F, int TOKENS_, int STRIPS_> class HalfSums {
  public:
    static constexpr int TOKENS = TOKENS_, STRIPS = STRIPS_, COLUMN_TILES = (TOKENS + 7) / 8;

    QGEN_DEVICE void take_gains(int strip, const float2 *rows) {
        gains[strip] = {as_float(load4(&rows[0].y)), as_float(load4(&rows[8].y))};
    }
    QGEN_DEVICE void clear() { results = {}; }

    // Rows g and g + 8 of tokens 2t and 2t + 1 of a column tile. The weights have their offsets in them.
    QGEN_DEVICE float4 products(int strip, int tile) const { return results.sums[strip][tile]; }

  protected:
    // `column(tile, group)` gives this lane's values of token g, and is called once for each, in the groups' order.
    // `scales` are those of tokens 2t and 2t + 1.
    template <class Column>
    QGEN_DEVICE void add_panel(const typename F::Tile (&w)[STRIPS], const uint32_t *table,
                               const float2 (&scales)[COLUMN_TILES], Column column) {
        FloatDecoder<F> decoders[STRIPS];
        QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) decoders[strip].start(w[strip], gains[strip]);
        float4 dots[STRIPS][COLUMN_TILES][2] = {};
        QGEN_UNROLL for (int group = 0; group < 8; group++) {
            uint32_t a[STRIPS][2][4];
            QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++)
                decoders[strip].decode(w[strip], group, table, a[strip][0], a[strip][1]);
            QGEN_UNROLL for (int tile = 0; tile < COLUMN_TILES; tile++) {
                const uint4 x = column(tile, group);
                QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) {
                    float4(&c)[2] = dots[strip][tile];
                    c[0] = multiply_halves(c[0], a[strip][0], x, 0), c[1] = multiply_halves(c[1], a[strip][1], x, 1);
                }
            }
        }
        QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++)
            QGEN_UNROLL for (int tile = 0; tile < COLUMN_TILES; tile++) {
                const float2 rows = {inverse_of_power(gains[strip].x), inverse_of_power(gains[strip].y)}, x = scales[tile];
                const float4 c = (dots[strip][tile][0] + dots[strip][tile][1]) * float4{rows.x, rows.x, rows.y, rows.y};
                float4 &sum = results.sums[strip][tile];
                sum = {multiply_add(c.x, x.x, sum.x), multiply_add(c.y, x.y, sum.y), multiply_add(c.z, x.x, sum.z),
                       multiply_add(c.w, x.y, sum.w)};
            }
    }

  private:
    float2 gains[STRIPS];
    struct {
        float4 sums[STRIPS][COLUMN_TILES];
    } results;
};

struct alignas(16) HalfPanel {
    uint4 pairs[32];
    float scale, squares;

    QGEN_DEVICE void store(const Halves &x) {
        pairs[lane_index()] = x.pairs;
        if (lane_index() == 0) scale = x.scale;
    }
};

// For one or two tokens, which the thread block rounds itself. The columns past those repeat the last.
template <class F, int TOKENS, int STRIPS>
struct OwnHalfColumns : OwnTokens<F, HalfPanel, TOKENS, STRIPS>, HalfSums<F, TOKENS, STRIPS> {
    using OwnTokens<F, HalfPanel, TOKENS, STRIPS>::OwnTokens;

    QGEN_DEVICE void multiply(const typename F::Tile (&w)[STRIPS], const uint32_t *table, int panel, int) {
        const HalfPanel *tokens = this->tokens_of(panel);
        const uint4 *own = tokens[smaller(quad_index(), TOKENS - 1)].pairs + place_in_quad();
        const float2 scales[] = {{tokens[0].scale, tokens[TOKENS - 1].scale}};
        this->add_panel(w, table, scales, [&](int, int group) { return own[4 * group]; });
    }
};

// For prepared tokens. Each piece of them is replaced by a later one as soon as it has been used.
template <class F, int TOKENS, int STRIPS> class HalfColumns : public HalfSums<F, TOKENS, STRIPS> {
    static constexpr int TILES = (TOKENS + 7) / 8, AHEAD = 8 / TILES;  // the groups that wait in registers

  public:
    static constexpr int SHARED_BYTES_A_BLOCK = 0;

    QGEN_DEVICE HalfColumns(const Product &p, const TokenTile &tokens, uint8_t *) {
        QGEN_UNROLL for (int tile = 0; tile < TILES; tile++) x[tile].find(p, tokens, tile);
    }

    QGEN_DEVICE void start(const Product &, int panel) {
        QGEN_UNROLL for (int group = 0; group < AHEAD; group++)
            QGEN_UNROLL for (int tile = 0; tile < TILES; tile++) fetch(tile, panel, group);
    }

    QGEN_DEVICE void multiply(const typename F::Tile (&w)[STRIPS], const uint32_t *table, int panel, int next_panel) {
        float2 scales[TILES];
        QGEN_UNROLL for (int tile = 0; tile < TILES; tile++) {
            const uint2 bits = load8(x[tile].panels[panel].scales + 2 * place_in_quad());
            scales[tile] = {as_float(bits.x), as_float(bits.y)};
        }
        this->add_panel(w, table, scales, [&](int tile, int group) {
            const uint4 pairs = held[tile][group % AHEAD];
            fetch(tile, group + AHEAD < 8 ? panel : next_panel, (group + AHEAD) % 8);
            return pairs;
        });
    }

  private:
    QGEN_DEVICE void fetch(int tile, int panel, int group) {
        held[tile][group % AHEAD] = load16(&x[tile].panels[panel].pairs[group][x[tile].lane]);
    }

    ColumnTile<PreparedHalves> x[TILES];
    uint4 held[TILES][AHEAD];
};

}  // namespace qgen
