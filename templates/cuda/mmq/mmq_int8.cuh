// MMQ for every GPU, on int8 mma with MMVQ's activations. Each warp decodes its strips once and multiplies them by all
// of the thread block's tokens, which pass through two stages in shared memory.
//
// Shared memory: the table, the stages, then each warp's ring. The output is staged over them.
#pragma once
#include "int8.cuh"
#include "mmq_tile.cuh"
#include "ring.cuh"

namespace qgen {

// Starts to copy one panel of the first `count` tiles of 8 tokens.
template <int TILES, int THREADS>
QGEN_DEVICE void request_tokens(PreparedPanel *stage, const PreparedPanel *from, int64_t stride, int count) {
    constexpr int CHUNKS = sizeof(PreparedPanel) / 16;
    QGEN_UNROLL for (int first = 0; first < TILES * CHUNKS; first += THREADS) {
        const uint32_t chunk = first + threadIdx.x, tile = chunk / CHUNKS;
        if (tile < count)
            start_copy16(reinterpret_cast<uint4 *>(stage) + chunk,
                         reinterpret_cast<const uint4 *>(from + tile * stride) + chunk % CHUNKS);
    }
    commit_copies();
}

template <class F>
QGEN_DEVICE void multiply_group(float4 &sum, const DecodedGroup<F> &w, uint2 column, float2 x_scales) {
    if constexpr (F::GROUP == 32) {
        add_terms(sum, w.dots(0, column), x_scales, w.scales[0]);
    } else {
        // MAGIC comes off both parts at once: three operations, not four, for an error of about 1 in a dot product.
        const int4 a = w.dots(0, column), b = w.dots(1, column);
        const auto both = [](int a, int b, float s, float t) {
            return multiply_add(as_float(b), t, multiply_add(as_float(a), s, -MAGIC * (s + t)));
        };
        const float2 s = w.scales[0], t = w.scales[1];
        sum = {multiply_add(both(a.x, b.x, s.x, t.x), x_scales.x, sum.x),
               multiply_add(both(a.y, b.y, s.x, t.x), x_scales.y, sum.y),
               multiply_add(both(a.z, b.z, s.y, t.y), x_scales.x, sum.z),
               multiply_add(both(a.w, b.w, s.y, t.y), x_scales.y, sum.w)};
    }
}

template <class F, int TILES, int STRIPS>
QGEN_DEVICE void multiply_panel(float4 (&sums)[STRIPS][TILES], const typename F::Tile (&w)[STRIPS],
                                const PreparedPanel *x, const uint32_t *table) {
    GroupValues<F> values[STRIPS];
    QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) {
        values[strip].decode(w[strip]);
        // Offsets join the sums of products, so they need the decoder's multiplier too.
        QGEN_UNROLL for (int i = 0; i < 2 * Slots<F::GROUP>::COUNT; i++)
            values[strip].offsets[i % 2][i / 2] *= F::MULTIPLIER;
        QGEN_UNROLL for (int tile = 0; tile < TILES && F::HAS_OFFSET; tile++)
            add_offsets(sums[strip][tile], values[strip], x[tile].sums[lane_index()]);
    }
    QGEN_UNROLL for (int pair = 0; pair < 4; pair++) {
        DecodedGroup<F> decoded[STRIPS][2];
        QGEN_UNROLL for (int i = 0; i < 2 * STRIPS; i++)
            decoded[i / 2][i % 2].decode(w[i / 2], values[i / 2], table, 2 * pair + i % 2);
        QGEN_UNROLL for (int tile = 0; tile < TILES; tile++) {
            const uint4 levels = *reinterpret_cast<const uint4 *>(x[tile].levels[pair][lane_index()]);
            const float4 scales = *reinterpret_cast<const float4 *>(x[tile].scales[pair][place_in_quad()]);
            QGEN_UNROLL for (int group = 0; group < 2; group++)
                QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++)
                    multiply_group(sums[strip][tile], decoded[strip][group], of_group(levels, group),
                                   of_group(scales, group));
        }
    }
}

template <class F, int TOKENS, int WARPS, int STRIPS>
QGEN_DEVICE void mmq_int8(const Product &p, uint32_t place = blockIdx.x) {
    constexpr int TILES = TOKENS / 8;
    using Ring = LaneRing<F, STRIPS, 1>;
    using Output = OutputTile<TOKENS, WARPS * STRIPS>;

    const Output output(p, GridPlace(p, place));
    if (output.tokens.count == 0) return;
    const int warp = warp_index(), first = output.first_strip + STRIPS * warp,
              tiles = divide_up(output.tokens.count, 8);
    PreparedPanel *stages = reinterpret_cast<PreparedPanel *>(shared_memory() + F::SHARED_TABLE_BYTES);
    const PreparedPanel *tokens = p.in_scratch<const PreparedPanel>(0) + int64_t(output.tokens.first / 8) * p.panels();
    const auto stage_of = [&](int panel) { return stages + panel % 2 * TILES; };
    const auto request = [&](int panel) {
        request_tokens<TILES, 32 * WARPS>(stage_of(panel), tokens + panel, p.panels(), tiles);
    };

    Ring ring(reinterpret_cast<uint8_t *>(stages + 2 * TILES) + warp * Ring::BYTES, p, output.tokens.expert,
              {first, smaller(first + STRIPS, p.all_strips())}, output.panels);
    const uint32_t *table = stage_table<F>(shared_memory());
    wait_for_inputs();
    request(output.panels.begin);

    float4 sums[STRIPS][TILES] = {};
    QGEN_ROLLED for (int panel = output.panels.begin; panel < output.panels.end; panel++) {
        typename F::Tile w[STRIPS];
        ring.take(w);  // waits for all of this thread's copies, so for its share of the tokens too
        sync_threads();
        if (panel + 1 < output.panels.end) request(panel + 1);
        multiply_panel<F>(sums, w, stage_of(panel), table);
    }

    let_next_kernel_start();
    float *staged = reinterpret_cast<float *>(shared_memory());
    sync_threads();
    QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) {
        const float2 factors = row_factors<F>(p, output.tokens.expert, smaller(first + strip, p.all_strips() - 1));
        QGEN_UNROLL for (int tile = 0; tile < TILES; tile++) {
            const float4 c = sums[strip][tile] * (1.f / F::MULTIPLIER);
            Output::stage(staged, STRIPS * warp + strip, 8 * tile,
                          {c.x * factors.x, c.y * factors.x, c.z * factors.y, c.w * factors.y});
        }
    }
    sync_threads();
    output.write(p, staged);
}

}  // namespace qgen
