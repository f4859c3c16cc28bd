// MMQ for every GPU. Each warp decodes its strips once and multiplies them by all of the thread block's tokens, which
// pass through two stages in shared memory. `Sums` is the arithmetic: that of mmq_int8.cuh or of mmq_f16.cuh.
//
// Shared memory: the stages, the table, then each warp's ring. The output is staged over them.
#pragma once
#include "mmq_tile.cuh"
#include "ring.cuh"

namespace qgen {

template <class F, class Sums> QGEN_DEVICE void mmq_portable(const Product &p, uint32_t place) {
    using Output = typename Sums::Output;
    using Ring = LaneRing<F, Sums::STRIPS, 1>;

    const TableCopy<F> table_copy;
    const GridPlace in_grid(p, place, p.token_tiles);
    const Output output(p, in_grid, TokenTile(p, in_grid.token_tile));
    if (output.tokens.count == 0) return;
    const int warp = warp_index(), first = output.first_strip + Sums::STRIPS * warp;
    uint8_t *table_memory = shared_memory() + 2 * Sums::STAGE_BYTES;
    const auto stage_of = [&](int panel) { return shared_memory() + panel % 2 * Sums::STAGE_BYTES; };
    const auto request = [&](int panel) {
        Sums::request(p, output.tokens, panel, stage_of(panel));
        commit_copies();
    };

    Ring ring(table_memory + F::SHARED_TABLE_BYTES + warp * Ring::BYTES, p, output.tokens.expert,
              {first, smaller(first + Sums::STRIPS, p.all_strips())}, output.panels);
    const uint32_t *table = table_copy.finish(table_memory);
    Sums sums(p, output.tokens.expert, first);
    const int columns = shuffle(kept_in_register(p.columns), 0);  // as a fact, it would remove the branches of `Sums`
    wait_for_inputs();
    request(output.panels.begin);

    QGEN_ROLLED for (int panel = output.panels.begin; panel < output.panels.end; panel++) {
        typename F::Tile w[Sums::STRIPS];
        ring.take(w);  // waits for all of this thread's copies, so for its share of the tokens too
        sync_threads();
        if (panel + 1 < output.panels.end) request(panel + 1);
        sums.multiply(w, stage_of(panel), table, output.tokens.count, columns - TILE_COLUMNS * panel);
    }

    let_next_kernel_start();
    const int own_token = output.own_token(p);
    float *staged = reinterpret_cast<float *>(shared_memory());
    sums.stage(p, output, Sums::STRIPS * warp, staged);
    Output::stage_token(p, staged, own_token);
    output.write(p, staged);
}

}  // namespace qgen
