// The portable MMQ on f16 mma, with the tokens and the decoding of Hopper's MMQ. It needs no float work for each group,
// so it is the faster one where the tensor cores multiply f16 at full rate with float32 sums.
#pragma once
#include "f16_decode.cuh"
#include "f16_sums.cuh"
#include "mmq_portable.cuh"

namespace qgen {

template <class F, int TOKENS, int WARPS, int STRIPS_> class F16Sums {
    static constexpr int TILES = TOKENS / 8, THREADS = 32 * WARPS;

  public:
    static constexpr int STRIPS = STRIPS_, STAGE_BYTES = 2 * TOKENS * TILE_COLUMNS;
    using Output = OutputTile<TOKENS, WARPS * STRIPS, THREADS>;

    QGEN_DEVICE F16Sums(const Product &p, int expert, int first_strip) {
        QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) {
            const float2 *scales = row_scales(p, expert, smaller(first_strip + strip, p.all_strips() - 1));
            gains[strip] = {scales[0].y, scales[8].y};
        }
    }

    QGEN_STATIC void request(const Product &p, const TokenTile &tokens, int panel, uint8_t *stage) {
        const uint8_t *from = prepared_f16(p, tokens.first, panel);
        QGEN_UNROLL for (int first = 0; first < STAGE_BYTES; first += 16 * THREADS)
            if (const uint32_t at = first + 16 * threadIdx.x; STAGE_BYTES % (16 * THREADS) == 0 || at < STAGE_BYTES)
                start_copy16(stage + at, from + at);
    }

    QGEN_DEVICE void multiply(const typename F::Tile (&w)[STRIPS], const uint8_t *stage, const uint32_t *table, int,
                              int) {
        HalfDecoder<F> decoders[STRIPS];
        QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) decoders[strip].start(w[strip], gains[strip]);
        QGEN_UNROLL for (int group = 0; group < 8; group++) {
            uint32_t a[STRIPS][2][4];
            QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++)
                decoders[strip].decode(w[strip], group, table, a[strip][0], a[strip][1]);
            const int line = lane_index() % 8, chunk = (group % 2 * 4 + lane_index() / 8) ^ line;
            QGEN_UNROLL for (int tile = 0; tile < TILES; tile++) {
                const uint4 x = load_matrices<false>(stage + (group / 2 * TOKENS + 8 * tile + line) * 128 + 16 * chunk);
                QGEN_UNROLL for (int i = 0; i < 2 * STRIPS; i++) {
                    float4 &sum = sums[i % STRIPS][tile];
                    sum = multiply_halves(sum, a[i % STRIPS][i / STRIPS], x, i / STRIPS);
                }
            }
        }
    }

    QGEN_DEVICE void stage(const Product &p, const Output &output, int first, float *staged) const {
        float2 undoings[STRIPS];
        QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) {
            const float2 *scales =
                row_scales(p, output.tokens.expert, smaller(output.first_strip + first + strip, p.all_strips() - 1));
            undoings[strip] = {undoing<F>(scales[0]), undoing<F>(scales[8])};
        }
        const ScaledOutput<Output> scaled(staged, token_scale(p, output.own_place(), output.split));
        QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++)
            QGEN_UNROLL for (int tile = 0; tile < TILES; tile++)
                Output::stage(staged, first + strip, tile, scaled(tile, sums[strip][tile], undoings[strip]));
    }

  private:
    float2 gains[STRIPS];
    float4 sums[STRIPS][TILES] = {};
};

template <class F, int TOKENS, int WARPS, int STRIPS>
QGEN_DEVICE void mmq_f16(const Product &p, uint32_t place = blockIdx.x) {
    mmq_portable<F, F16Sums<F, TOKENS, WARPS, STRIPS>>(p, place);
}

}  // namespace qgen
