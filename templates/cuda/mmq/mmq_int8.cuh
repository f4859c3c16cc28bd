// The portable MMQ on int8 mma, with MMVQ's tokens.
#pragma once
#include "int8.cuh"
#include "mmq_portable.cuh"

namespace qgen {

// One 32-group of a strip. It meets many tokens, so the weights' scales take MAGIC off the dot products.
template <class F> class ScaledGroup {
  public:
    QGEN_DEVICE void decode(const typename F::Tile &w, const GroupValues<F> &values, const uint32_t *table, int group) {
        decoded.decode(w, values, table, group);
        if constexpr (F::GROUP == 16) decoded.row0 = by_parts(decoded.row0), decoded.row8 = by_parts(decoded.row8);
        float2 sum = decoded.scales[0];
        if constexpr (F::GROUP == 16) sum = {sum.x + decoded.scales[1].x, sum.y + decoded.scales[1].y};
        addends = {-MAGIC * sum.x, -MAGIC * sum.y};
    }

    QGEN_DEVICE void multiply(float4 &sum, uint2 column, float2 x_scales) const {
        float4 terms = {addends.x, addends.x, addends.y, addends.y};
        QGEN_UNROLL for (int part = 0; part < 32 / F::GROUP; part++) {
            const int4 c = dots(part, column);
            const float2 s = decoded.scales[part];
            terms = {multiply_add(as_float(c.x), s.x, terms.x), multiply_add(as_float(c.y), s.x, terms.y),
                     multiply_add(as_float(c.z), s.y, terms.z), multiply_add(as_float(c.w), s.y, terms.w)};
        }
        sum = {multiply_add(terms.x, x_scales.x, sum.x), multiply_add(terms.y, x_scales.y, sum.y),
               multiply_add(terms.z, x_scales.x, sum.z), multiply_add(terms.w, x_scales.y, sum.w)};
    }

  private:
    QGEN_DEVICE int4 dots(int part, uint2 column) const {
        if constexpr (F::GROUP == 32) return decoded.dots(0, column);
        const auto word = [=](uint2 words) { return part ? words.y : words.x; };
        return mma_int8_part<F::SIGNED>(magic_sums(), word(decoded.row0), word(decoded.row8), word(column));
    }

    DecodedGroup<F> decoded;
    float2 addends;  // exact with one part; with two, they leave an error of about 1 in a dot product
};

template <class F, int TOKENS, int WARPS, int STRIPS_> class Int8Sums {
    static constexpr int TILES = TOKENS / 8, THREADS = 32 * WARPS;
    // Of 8 tokens. Only an offset needs their sums.
    static constexpr int TILE_BYTES = sizeof(PreparedPanel) - !F::HAS_OFFSET * sizeof(PreparedPanel::sums);

  public:
    static constexpr int STRIPS = STRIPS_, STAGE_BYTES = TILES * TILE_BYTES;
    using Output = OutputTile<TOKENS, WARPS * STRIPS, THREADS>;

    QGEN_DEVICE Int8Sums(const Product &, int, int) {}

    // A warp copies whole tiles of 8 tokens, as far as there are any.
    QGEN_STATIC void request(const Product &p, const TokenTile &tokens, int panel, uint8_t *stage) {
        constexpr int CHUNKS = TILE_BYTES / 16;
        QGEN_UNROLL for (int first = 0; first < TILES; first += WARPS) {
            const int tile = first + threadIdx.x / 32;
            const PreparedPanel *from =
                p.in_scratch<const PreparedPanel>(0) + int64_t(tokens.first / 8 + tile) * p.panels() + panel;
            QGEN_UNROLL for (int start = 0; start < CHUNKS; start += 32)
                if (const int chunk = start + lane_index(); chunk < CHUNKS && 8 * tile < tokens.count)
                    start_copy16(reinterpret_cast<uint4 *>(stage) + tile * CHUNKS + chunk,
                                 reinterpret_cast<const uint4 *>(from) + chunk);
        }
    }

    QGEN_DEVICE void multiply(const typename F::Tile (&w)[STRIPS], const uint8_t *stage, const uint32_t *table,
                              int tokens, int columns_left) {
        const auto x = [=](int tile) { return reinterpret_cast<const PreparedPanel *>(stage + tile * TILE_BYTES); };
        GroupValues<F> values[STRIPS];
        QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) {
            values[strip].decode(w[strip]);
            QGEN_UNROLL for (int i = 0; i < 2 * Slots<F::GROUP>::COUNT; i++) {
                float &scale = values[strip].scales[i % 2][i / 2], &offset = values[strip].offsets[i % 2][i / 2];
                if (F::GROUP == 32) scale = fit_for_magic(scale);
                offset *= F::MULTIPLIER;  // it joins the sums of products, which have that too
            }
            QGEN_UNROLL for (int tile = 0; tile < TILES && F::HAS_OFFSET; tile++)
                add_offsets(sums[strip][tile], values[strip], x(tile)->sums[lane_index()]);
        }
        QGEN_UNROLL for (int pair = 0; pair < 4; pair++) {
            // Without a branch here, the assembler starts on so many pairs at once that it runs out of registers.
            if (pair > 0 && 64 * pair >= columns_left) break;
            ScaledGroup<F> decoded[STRIPS][2];
            QGEN_UNROLL for (int i = 0; i < 2 * STRIPS; i++)
                decoded[i / 2][i % 2].decode(w[i / 2], values[i / 2], table, 2 * pair + i % 2);
            QGEN_UNROLL for (int tile = 0; tile < TILES; tile++) {
                if (tile == 8 && tokens <= 8 * tile) break;  // likewise
                const uint4 levels = *reinterpret_cast<const uint4 *>(x(tile)->levels[pair][lane_index()]);
                const float4 scales = *reinterpret_cast<const float4 *>(x(tile)->scales[pair][place_in_quad()]);
                QGEN_UNROLL for (int group = 0; group < 2; group++)
                    QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++)
                        decoded[strip][group].multiply(sums[strip][tile], of_group(levels, group),
                                                       of_group(scales, group));
            }
        }
    }

    QGEN_DEVICE void stage(const Product &p, const Output &output, int first, float *staged) const {
        Output::sync();
        QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) {
            const int own = smaller(output.first_strip + first + strip, p.all_strips() - 1);
            const float2 factors = row_factors<F>(p, output.tokens.expert, own);
            QGEN_UNROLL for (int tile = 0; tile < TILES; tile++) {
                const float4 c = sums[strip][tile] * (1.f / F::MULTIPLIER);
                Output::stage(staged, first + strip, tile,
                              {c.x * factors.x, c.y * factors.x, c.z * factors.y, c.w * factors.y});
            }
        }
    }

  private:
    float4 sums[STRIPS][TILES] = {};
};

template <class F, int TOKENS, int WARPS, int STRIPS>
QGEN_DEVICE void mmq_int8(const Product &p, uint32_t place = blockIdx.x) {
    mmq_portable<F, Int8Sums<F, TOKENS, WARPS, STRIPS>>(p, place);
}

}  // namespace qgen
