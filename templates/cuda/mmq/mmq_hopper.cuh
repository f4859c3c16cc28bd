// MMQ on Hopper. Each multiplying warp decodes its strip to f16 in registers, and feeds wgmma with it. Two further
// warps fetch: one the weights, and one the tokens, which prepare_f16.cuh has laid out. Together they are a team, and
// take one split. A thread block has one team, or two with neighbouring splits.
//
// A team takes every p.stride-th tile of the result, and its fetching runs on into the next tile while one is written.
//
// Shared memory: all stages of tokens, all of weights, the table, then the barriers. The output is staged at
// p.staged_at, which is over all those if there is no next tile.
#pragma once
#include "f16_decode.cuh"
#include "f16_sums.cuh"
#include "mmq_tile.cuh"
#include "stages.cuh"
#include "strip_run.cuh"
#include "wgmma.cuh"

namespace qgen {

constexpr int FETCHING_REGISTERS = 40;

template <class F, int TOKENS, int WARPS, int TEAMS, int STAGE_COLUMNS> class HopperMmq {
    static constexpr int THREADS = 32 * WARPS * TEAMS;  // that multiply
    using Output = OutputTile<TOKENS, WARPS, THREADS, TEAMS>;
    static constexpr int PAIR_BYTES = TOKENS * 128, STAGE_PAIRS = STAGE_COLUMNS / 64;
    static constexpr int TOKEN_BYTES = STAGE_PAIRS * PAIR_BYTES;

  public:
    // A stage of weights has a tile of each strip. The first of each output tile has their rows' scales as well.
    static constexpr int WEIGHT_BYTES = WARPS * (F::TILE_BYTES + STRIP_SCALE_BYTES);

    QGEN_DEVICE HopperMmq(const Product &p, uint32_t block, int team)
        : p(p),
          first_place(TEAMS * block + team),
          token_memory(shared_memory() + team * p.stages * TOKEN_BYTES),
          weight_memory(shared_memory() + TEAMS * p.stages * TOKEN_BYTES + team * p.weight_stages * WEIGHT_BYTES),
          table_memory(shared_memory() + TEAMS * (p.stages * TOKEN_BYTES + p.weight_stages * WEIGHT_BYTES)),
          tokens(token_memory, barriers(team), p.stages),
          weights(weight_memory, barriers(team) + p.stages + 1, p.weight_stages) {}

    // A sync_threads() must follow.
    QGEN_DEVICE void init(bool fetches_weights) const { fetches_weights ? weights.init(WARPS) : tokens.init(WARPS); }

    QGEN_DEVICE void fetch_weights() {
        if (p.ids) wait_for_inputs();
        each_tile([&](const Output &output, bool) {
            StripRun<F, WARPS> run(p, shuffle(output.tokens.expert, 0), output.first_strip, output.panels.begin);
            QGEN_ROLLED for (int panel = 0; panel < output.panels.size(); panel++, run.advance()) {
                if (TOKENS <= 32 && panel == 2) wait_for_inputs();  // more weights ahead would hold up so few tokens
                weights.fill(run.bytes(panel == 0), [&](uint8_t *stage, uint64_t *barrier) {
                    run.copy_tiles(stage, barrier);
                    if (panel == 0) run.copy_row_scales(scales_in(stage, 0), barrier);
                });
            }
        });
    }

    QGEN_DEVICE void fetch_tokens() {
        if (p.ids) wait_for_inputs();
        each_tile([&](const Output &output, bool) {
            const uint8_t *from = prepared_f16(p, output.tokens.first, output.panels.begin);
            wait_when_ready();
            QGEN_ROLLED for (int left = output.panels.size() * (4 / STAGE_PAIRS); left > 0; left--, from += TOKEN_BYTES)
                tokens.fill(TOKEN_BYTES, [&](uint8_t *stage, uint64_t *barrier) {
                    start_bulk_copy(stage, from, TOKEN_BYTES, barrier);
                });
        });
    }

    QGEN_DEVICE void multiply(int warp) {
        const uint32_t *table = TableCopy<F>(THREADS).finish(table_memory);
        if (F::SHARED_TABLE_BYTES) Output::sync();
        wait_for_inputs();
        each_tile([&](const Output &output, bool is_last) {
            const float own_scale = token_scale(p, output.own_place(), output.split);
            const int own_token = output.own_token(p);
            const float2 *scales = scales_in(weight_memory + weights.wait(), warp) + quad_index();
            const float2 row0 = scales[0], row8 = scales[8];

            float sums[TOKENS / 2] = {};
            QGEN_ROLLED for (int left = output.panels.size(); left > 0; left--)
                multiply_panel(sums, warp, {row0.y, row8.y}, table);
            if (is_last) let_next_kernel_start();
            wgmma_wait<0>();
            QGEN_UNROLL for (int i = 0; i < TOKENS / 2; i++) pin(sums[i]);

            float *staged = reinterpret_cast<float *>(shared_memory() + p.staged_at);
            const ScaledOutput<Output> scaled(staged, own_scale);
            float4 results[TOKENS / 8];
            QGEN_UNROLL for (int tile = 0; tile < TOKENS / 8; tile++) {
                const float *c = sums + 4 * tile;
                results[tile] = scaled(tile, {c[0], c[1], c[2], c[3]}, {undoing<F>(row0), undoing<F>(row8)});
            }
            Output::stage_teams(staged, warp, results);
            Output::stage_token(p, staged, own_token);
            output.write(p, staged);
        });
    }

  private:
    QGEN_DEVICE StageBarriers *barriers(int team) const {
        return reinterpret_cast<StageBarriers *>(table_memory + F::SHARED_TABLE_BYTES) +
               team * (p.stages + p.weight_stages + 2);
    }
    QGEN_STATIC float2 *scales_in(uint8_t *stage, int strip) {
        return reinterpret_cast<float2 *>(stage + WARPS * F::TILE_BYTES) + strip * TILE_ROWS;
    }

    // `visit` also learns whether the tile is this thread block's last.
    template <class Visit> QGEN_DEVICE void each_tile(Visit visit) const {
        const uint32_t token_tiles = tiles_in_use(p), places = token_tiles * p.shares;
        QGEN_ROLLED for (uint32_t at = first_place; at < places; at += p.stride) {
            const GridPlace place(p, at, token_tiles);
            const bool is_last = !p.staged_at || at + p.stride >= places;
            visit(Output(p, place, TokenTile::in_use(p, place.token_tile)), is_last);
            if (is_last) break;
        }
    }

    QGEN_DEVICE void multiply_panel(float (&sums)[TOKENS / 2], int warp, float2 gains, const uint32_t *table) {
        typename F::Tile w;
        F::load(w, weight_memory + weights.wait() + warp * F::TILE_BYTES, lane_index());
        HalfDecoder<F> decoder;
        decoder.start(w, gains);
        uint64_t descriptor = 0;
        QGEN_UNROLL for (int pair = 0; pair < 4; pair++) {
            uint32_t (&a)[4][4] = fragments[pair % 2];
            decoder.decode(w, 2 * pair, table, a[0], a[1]);
            decoder.decode(w, 2 * pair + 1, table, a[2], a[3]);
            QGEN_UNROLL for (int i = 0; i < 16; i++) pin(a[i / 4][i % 4]);

            descriptor =
                pair % STAGE_PAIRS ? descriptor + PAIR_BYTES / 16 : matrix_descriptor(token_memory, tokens.wait());
            wgmma_fence();
            QGEN_UNROLL for (int step = 0; step < 4; step++) wgmma(sums, a[step], descriptor + 2 * step);
            wgmma_commit();
            wgmma_wait<1>();
            if (pair % STAGE_PAIRS == 0) tokens.leave_previous();
            // With three pairs in a row and no branch between them, the assembler would serialize the products.
            if (pair == 1 && STAGE_PAIRS == 4) weights.wait();
            if (pair == 1) weights.leave();
        }
    }

    const Product &p;
    uint32_t first_place;
    uint8_t *token_memory, *weight_memory, *table_memory;
    Stages<TOKEN_BYTES> tokens;
    Stages<WEIGHT_BYTES> weights;
    uint32_t fragments[2][4][4];  // one set is decoded while the tensor cores read the other
};

// Unless REGISTERS is 0, the fetching warps are a whole warpgroup, and give up registers until the others have so many.
template <class F, int TOKENS, int WARPS, int TEAMS, int STAGE_COLUMNS, int REGISTERS>
QGEN_DEVICE void mmq_hopper(const Product &p, uint32_t place = blockIdx.x) {
    const int warp = warp_index(), fetcher = warp - TEAMS * WARPS;
    const int team = TEAMS == 1 ? 0 : fetcher < 0 ? warp / WARPS : fetcher / 2;
    HopperMmq<F, TOKENS, WARPS, TEAMS, STAGE_COLUMNS> mmq(p, place, team);
    if (fetcher >= 0 && fetcher < 2 * TEAMS) mmq.init(fetcher % 2 == 0);
    sync_threads();
    if (fetcher < 0) {
        if constexpr (REGISTERS > 0) raise_registers<REGISTERS>();
        mmq.multiply(warp % WARPS);
    } else {
        if constexpr (REGISTERS > 0) lower_registers<FETCHING_REGISTERS>();
        if (fetcher < 2 * TEAMS) fetcher % 2 == 0 ? mmq.fetch_weights() : mmq.fetch_tokens();
    }
}

}  // namespace qgen
