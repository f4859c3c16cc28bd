// MMQ on Hopper. Each warp decodes its strip to f16 in registers, and feeds wgmma with it; the tokens, laid out by
// prepare_f16.cuh, stream through stages in shared memory.
//
// Shared memory: the stages, each warp's ring, the table, then the stages' barriers. The output is staged over them.
#pragma once
#include "f16_decode.cuh"
#include "mmq_tile.cuh"
#include "ring.cuh"
#include "wgmma.cuh"

namespace qgen {

// Pieces of the tokens, in order. No warp waits for a stage to empty: the last one to leave it starts the next copy.
template <int BYTES, int WARPS> class TokenStages {
  public:
    static constexpr int CONTROL_BYTES = sizeof(uint64_t) + sizeof(uint32_t);  // of a stage: its barrier and counter

    QGEN_DEVICE TokenStages(uint8_t *memory, uint8_t *control, int stages, const uint8_t *source, int pieces)
        : memory(memory),
          source(source),
          full(reinterpret_cast<uint64_t *>(control)),
          departures(reinterpret_cast<uint32_t *>(full + stages)),
          stages(stages),
          pieces(pieces) {
        if (threadIdx.x < stages) init_barrier(full + threadIdx.x), departures[threadIdx.x] = 0;
    }

    QGEN_DEVICE void start() const {
        if (threadIdx.x < smaller(stages, pieces)) fill(threadIdx.x, threadIdx.x);
        sync_warp();
    }

    // Waits for the next piece.
    QGEN_DEVICE uint64_t enter() {
        previous = stage;
        if (++stage == stages) stage = 0, parity ^= 1;
        piece++;
        wait_for_barrier(full + stage, parity);
        return matrix_descriptor(memory + stage * BYTES);
    }

    // Call when the products on the piece before the current one have finished.
    QGEN_DEVICE void leave_previous() const {
        const int refill = piece - 1 + stages;
        if (piece > 0 && refill < pieces && is_chosen_lane() && count_arrival(departures + previous, WARPS - 1))
            fill(previous, refill);
        sync_warp();
    }

  private:
    QGEN_DEVICE void fill(int to, int from) const {
        expect_bytes(full + to, BYTES);
        start_bulk_copy(memory + to * BYTES, source + int64_t(from) * BYTES, BYTES, full + to);
    }

    uint8_t *memory;
    const uint8_t *source;
    uint64_t *full;
    uint32_t *departures;
    int stages, pieces, piece = -1, stage = -1, previous = 0, parity = 0;
};

// What a row's sums are multiplied by, from its factor and its gain.
QGEN_DEVICE float undoing(float2 row_scale) { return row_scale.x * (inverse_of_power(row_scale.y) / SUBNORMAL_UNIT); }

// Takes the rows' and the tokens' scaling off the sums, and lays them out for OutputTile::write.
template <int TOKENS, int WARPS>
QGEN_DEVICE void stage_sums(float *staged, int warp, const float *sums, float2 rows, float token_scale) {
    static_assert(TOKENS <= 32 * WARPS);
    using Output = OutputTile<TOKENS, WARPS>;
    float *token_scales = staged + TOKENS * Output::PITCH;
    sync_threads();
    if (threadIdx.x < TOKENS) token_scales[threadIdx.x] = token_scale;
    sync_threads();
    QGEN_UNROLL for (int token = 0; token < TOKENS; token += 8) {
        const float2 x = *reinterpret_cast<const float2 *>(token_scales + token + 2 * place_in_quad());
        const float *c = sums + token / 2;
        Output::stage(staged, warp, token,
                      {c[0] * rows.x * x.x, c[1] * rows.x * x.y, c[2] * rows.y * x.x, c[3] * rows.y * x.y});
    }
    sync_threads();
}

template <class F, int TOKENS, int WARPS, int STAGE_COLUMNS, int DEPTH>
QGEN_DEVICE void mmq_hopper(const Product &p, uint32_t place = blockIdx.x) {
    constexpr int PAIR_BYTES = TOKENS * 128, STAGE_PAIRS = STAGE_COLUMNS / 64, STAGE_BYTES = STAGE_PAIRS * PAIR_BYTES;
    using Ring = LaneRing<F, 1, DEPTH>;
    using Output = OutputTile<TOKENS, WARPS>;

    const Output output(p, GridPlace(p, place));
    if (output.tokens.count == 0) return;
    const int warp = warp_index(), strip = smaller(output.first_strip + warp, p.all_strips() - 1);
    uint8_t *rings = shared_memory() + p.stages * STAGE_BYTES, *table_memory = rings + WARPS * Ring::BYTES;
    const uint8_t *tokens =
        p.scratch + (int64_t(output.tokens.first) * p.panels() + int64_t(TOKENS) * output.panels.begin) * 512;

    Ring ring(rings + warp * Ring::BYTES, p, output.tokens.expert, {strip, strip + 1}, output.panels);
    TokenStages<STAGE_BYTES, WARPS> stages(shared_memory(), table_memory + F::SHARED_TABLE_BYTES, p.stages, tokens,
                                           output.panels.size() * (4 / STAGE_PAIRS));
    const uint32_t *table = stage_table<F>(table_memory);
    const float2 *scales = row_scales(p, output.tokens.expert, strip), row0 = scales[0], row8 = scales[8];
    sync_threads();
    wait_for_inputs();
    stages.start();

    // Fetched now, a token for each thread, so that the end need not wait for it.
    const int own_place = output.tokens.first + smaller<int>(threadIdx.x, output.tokens.count - 1);
    const float token_scale = as_float(load4(p.in_scratch<float>(p.token_scales_at) + own_place));

    float sums[TOKENS / 2] = {};
    uint32_t fragments[2][4][4];  // one set is decoded while the tensor cores read the other
    QGEN_ROLLED for (int panel = output.panels.begin; panel < output.panels.end; panel++) {
        typename F::Tile w[1];
        ring.take(w);
        const HalfDecoder<F> decoder(w[0], {row0.y, row8.y});
        uint64_t descriptor = 0;
        QGEN_UNROLL for (int pair = 0; pair < 4; pair++) {
            uint32_t (&a)[4][4] = fragments[pair % 2];
            decoder.decode(2 * pair, table, a[0], a[1]);
            decoder.decode(2 * pair + 1, table, a[2], a[3]);
            QGEN_UNROLL for (int i = 0; i < 16; i++) pin(a[i / 4][i % 4]);

            descriptor = pair % STAGE_PAIRS ? descriptor + PAIR_BYTES / 16 : stages.enter();
            wgmma_fence();
            QGEN_UNROLL for (int step = 0; step < 4; step++) wgmma(sums, a[step], descriptor + 2 * step);
            wgmma_commit();
            wgmma_wait<1>();
            // With three pairs in a row and no branch between them, the assembler would serialize the products.
            if (pair % STAGE_PAIRS == STAGE_PAIRS / 4) stages.leave_previous();
        }
    }
    let_next_kernel_start();
    wgmma_wait<0>();
    QGEN_UNROLL for (int i = 0; i < TOKENS / 2; i++) pin(sums[i]);
    float *staged = reinterpret_cast<float *>(shared_memory());
    stage_sums<TOKENS, WARPS>(staged, warp, sums, {undoing(row0), undoing(row8)}, token_scale);
    output.write(p, staged);
}

}  // namespace qgen
