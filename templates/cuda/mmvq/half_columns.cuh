// MMVQ's inner step for float levels, on f16 tensor cores.
//
// A panel is summed as four pairs of 32-groups, one for each lane of a quad. Where a 32-group has one scale and no
// offset, the tensor cores get the bare levels, and the scale multiplies their sum.
#pragma once
#include "float_decode.cuh"
#include "own_tokens.cuh"
#include "prepared_tokens.cuh"

namespace qgen {

// The arithmetic, which is the same wherever the tokens lie. With FOLDED, columns 2t and 2t + 1 of the mma hold two
// tokens' values for the pair of lane t. Otherwise each column is a token.
template <class F, int TOKENS_, int STRIPS_, bool FOLDED> class HalfSums {
    static constexpr bool IS_BARE = F::HAS_HALVES && !F::HAS_OFFSET && F::GROUP == 32;

  public:
    static constexpr int TOKENS = TOKENS_, STRIPS = STRIPS_, COLUMN_TILES = (TOKENS + 7) / 8;

    QGEN_DEVICE void take_gains(int strip, const float2 *rows) {
        gains[strip] = {as_float(load4(&rows[0].y)), as_float(load4(&rows[8].y))};
    }
    QGEN_DEVICE void clear() { results = {}; }

    // Rows g and g + 8 of tokens 2t and 2t + 1 of a column tile. The weights have their offsets in them.
    QGEN_DEVICE float4 products(int strip, int tile) const { return results.sums[strip][tile]; }

  protected:
    // `column(tile, group)` gives this lane's values of column g, and is called once for each, in the groups' order.
    // `scales` are those of tokens 2t and 2t + 1.
    template <class Column>
    QGEN_DEVICE void add_panel(const typename F::Tile (&w)[STRIPS], const uint32_t *table,
                               const float2 (&scales)[COLUMN_TILES], Column column) {
        FloatDecoder<F, IS_BARE> decoders[STRIPS];
        QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) decoders[strip].start(w[strip], gains[strip]);
        float4 pairs[STRIPS][COLUMN_TILES][4] = {};
        QGEN_UNROLL for (int group = 0; group < 8; group++) {
            uint32_t a[STRIPS][2][4];
            float2 factors[STRIPS];
            QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) {
                decoders[strip].decode(w[strip], group, table, a[strip][0], a[strip][1]);
                if constexpr (IS_BARE) factors[strip] = decoders[strip].template left_out<FOLDED>(group);
            }
            QGEN_UNROLL for (int tile = 0; tile < COLUMN_TILES; tile++) {
                const uint4 x = column(tile, group);
                QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) {
                    float4 &sum = pairs[strip][tile][group / 2];
                    const float4 first = multiply_halves(IS_BARE ? float4{} : sum, a[strip][0], x, 0);
                    const float4 both = multiply_halves(first, a[strip][1], x, 1);
                    sum = IS_BARE ? multiply_add(both, by_rows(factors[strip]), sum) : both;
                }
            }
        }
        QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++)
            QGEN_UNROLL for (int tile = 0; tile < COLUMN_TILES; tile++) {
                const float2 rows = {inverse_of_power(gains[strip].x), inverse_of_power(gains[strip].y)};
                const float2 x = scales[tile];
                float4 &sum = results.sums[strip][tile];
                sum = multiply_add(total_of(pairs[strip][tile]) * by_rows(rows), float4{x.x, x.y, x.x, x.y}, sum);
            }
    }

  private:
    QGEN_STATIC float4 by_rows(float2 v) { return {v.x, v.x, v.y, v.y}; }

    QGEN_STATIC float4 total_of(const float4 (&pairs)[4]) {
        if constexpr (!FOLDED) return (pairs[0] + pairs[1]) + (pairs[2] + pairs[3]);
        float4 c = pairs[0];
        QGEN_UNROLL for (int owner = 1; owner < 4; owner++) c = place_in_quad() == owner ? pairs[owner] : c;
        const auto of_quad = [](float own) { return own += shuffle_xor(own, 1), own + shuffle_xor(own, 2); };
        return {of_quad(c.x), TOKENS > 1 ? of_quad(c.y) : 0, of_quad(c.z), TOKENS > 1 ? of_quad(c.w) : 0};
    }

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

// For one or two tokens, which the thread block rounds itself.
template <class F, int TOKENS, int STRIPS>
struct OwnHalfColumns : OwnTokens<F, HalfPanel, TOKENS, STRIPS>, HalfSums<F, TOKENS, STRIPS, true> {
    using OwnTokens<F, HalfPanel, TOKENS, STRIPS>::OwnTokens;

    QGEN_DEVICE void multiply(const typename F::Tile (&w)[STRIPS], const uint32_t *table, int panel, int) {
        const HalfPanel *tokens = this->tokens_of(panel);
        const uint4 *own = tokens[quad_index() % TOKENS].pairs + quad_index() / 2 * 8 + place_in_quad();
        const uint4 columns[] = {own[0], own[4]};
        const float2 scales[] = {{tokens[0].scale, tokens[TOKENS - 1].scale}};
        this->add_panel(w, table, scales, [&](int, int group) { return columns[group % 2]; });
    }
};

// For prepared tokens. Each piece of them is replaced by a later one as soon as it has been used.
template <class F, int TOKENS, int STRIPS, bool STAGED = false>
class HalfColumns : public HalfSums<F, TOKENS, STRIPS, false> {
    static constexpr int TILES = (TOKENS + 7) / 8, AHEAD = 8 / TILES;  // the groups that wait in registers

  public:
    using Tokens = PreparedTokens<F, PreparedHalves, TILES, STAGED>;
    static constexpr int SHARED_BYTES_A_BLOCK = 0, SHARED_BYTES_A_WARP = Tokens::SHARED_BYTES;
    Tokens tokens;

    QGEN_DEVICE HalfColumns(const Product &p, const TokenTile &tile, uint8_t *shared) : tokens(p, tile, shared) {}

    QGEN_DEVICE void start(int panel) {
        QGEN_UNROLL for (int group = 0; group < AHEAD; group++)
            QGEN_UNROLL for (int tile = 0; tile < TILES; tile++) fetch(tile, panel, group);
    }

    QGEN_DEVICE void multiply(const typename F::Tile (&w)[STRIPS], const uint32_t *table, int panel, int next_panel) {
        float2 scales[TILES];
        QGEN_UNROLL for (int tile = 0; tile < TILES; tile++) {
            const uint2 bits = Tokens::read8(tokens.panel_of(tile, panel).scales + 2 * place_in_quad());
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
        const int lane = tokens.lane_for(tile, lane_index());
        held[tile][group % AHEAD] = Tokens::read16(&tokens.panel_of(tile, panel).pairs[group][lane]);
    }

    uint4 held[TILES][AHEAD];
};

}  // namespace qgen
