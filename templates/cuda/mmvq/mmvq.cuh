// MMVQ: up to 16 tokens on int8 tensor cores, or on f16 ones for float levels.
//
// A thread block owns a few strips. K is cut into splits, by the matrix's shape alone; a team has one warp for each
// split, and the thread block's teams share out its strips. Splits are added in order, so no other choice can change a
// result's bits.
//
// Shared memory: the table, each warp's ring, any quantized or staged tokens, then the splits' results as
// [strip][split][token][16 rows].
#pragma once
#include "epilogue.cuh"
#include "folded_columns.cuh"
#include "group_columns.cuh"
#include "half_columns.cuh"
#include "ring.cuh"
#include "token_columns.cuh"

namespace qgen {

// Writes one split's result for one strip.
template <class F, class Columns>
QGEN_DEVICE void store_split(const Columns &columns, int strip, float2 row_factors, float *to, bool wanted) {
    QGEN_UNROLL for (int tile = 0; tile < Columns::COLUMN_TILES; tile++) {
        float4 c = columns.products(strip, tile) * (1.f / F::MULTIPLIER);
        if constexpr (F::HAS_OFFSET && !F::FLOATS) c = c + columns.offsets(strip, tile);
        const int token = 8 * tile + 2 * place_in_quad();
        float *rows = to + TILE_ROWS * token + quad_index();
        if (wanted && token < Columns::TOKENS) rows[0] = c.x * row_factors.x, rows[8] = c.z * row_factors.y;
        if (wanted && token + 1 < Columns::TOKENS) rows[16] = c.y * row_factors.x, rows[24] = c.w * row_factors.y;
    }
}

// A thread block's. Unlike warp_count() it can be a fact, and the compiler then drops loops and bounds.
QGEN_DEVICE int mmvq_warps(const Product &p) { return p.splits * p.teams; }

// What a warp and its thread block multiply. Strips count those of the gate too.
struct MmvqWork {
    int warp, share, split, team;
    Range block_strips, strips;

    QGEN_DEVICE MmvqWork(const Product &p, uint32_t place)
        : warp(warp_index()),
          share(p.shares.remainder(place)),
          split(p.splits.remainder(warp)),
          team(p.splits.quotient(warp)) {
        assume(uint32_t(warp) < mmvq_warps(p)), assume(threadIdx.x < 32 * mmvq_warps(p));
        const Range own = Range{0, p.strips()}.part(share, p.shares);
        block_strips = {own.begin << p.gated(), own.end << p.gated()};
        strips = block_strips.part(team, p.teams);
    }
};

// Multiplies the warp's strips over its panels, and leaves the sums in `results`, times `factor`.
template <class F, class Columns, class Ring>
QGEN_DEVICE void multiply_strips(const Product &p, const MmvqWork &work, Range panels, int expert, Columns &columns,
                                 Ring &ring, const uint32_t *table, float *results, float factor = 1) {
    constexpr int STRIPS = Columns::STRIPS, STRIP_RESULTS = TILE_ROWS * Columns::TOKENS;
    const Range strips = work.strips;
    QGEN_ROLLED for (int first = strips.begin; first < strips.end; first += STRIPS) {
        float2 factors[STRIPS];
        QGEN_UNROLL for (int i = 0; i < STRIPS; i++) {
            const int strip = smaller(first + i, strips.end - 1);
            factors[i] = row_factors<F>(p, expert, strip);
            if constexpr (F::FLOATS) columns.take_gains(i, row_scales(p, expert, strip));
        }
        columns.clear();
        QGEN_ROLLED for (int panel = panels.begin; panel < panels.end; panel++) {
            typename F::Tile tiles[STRIPS];
            ring.take(tiles);
            const int next = panel + 1 < panels.end ? panel + 1 : panels.begin;
            if constexpr (Columns::SHARED_BYTES_A_WARP > 0) {
                columns.tokens.advance(next, panel + 1 < panels.end || first + STRIPS < strips.end);
                columns.start(panel);  // so the compiler drops all that multiply() reads of the next panel
            }
            columns.multiply(tiles, table, panel, next);
        }
        float *to = results + ((first - work.block_strips.begin) * p.splits + work.split) * STRIP_RESULTS;
        QGEN_UNROLL for (int i = 0; i < STRIPS; i++)
            store_split<F>(columns, i, {factors[i].x * factor, factors[i].y * factor},
                           to + i * p.splits * STRIP_RESULTS, first + i < strips.end);
    }
}

// Calls `visit` for each four rows of a token that this thread finishes, with the token's place in the tile, the first
// row, and the place of their first split's sums among the results.
template <int TOKENS, class Visit>
QGEN_DEVICE void each_own_result(const Product &p, const TokenTile &tile, Range strips, Visit visit) {
    constexpr int QUARTERS = TOKENS * 4;  // of one strip's results
    const int most = p.shares.quotient(p.strips() + p.shares - 1) * QUARTERS;  // of any thread block: often a constant
    int done = 0;
    QGEN_ROLLED do {
        const uint32_t i = done + threadIdx.x;
        const int strip = i / QUARTERS, n = i / 4 % TOKENS;
        const int row = TILE_ROWS * ((strips.begin >> p.gated()) + strip) + i % 4 * 4;
        if (strip < strips.size() >> p.gated() && n < tile.count && row < p.rows)
            visit(n, row, (strip << p.gated()) * p.splits * QUARTERS + i % QUARTERS);
    } while ((done += 32 * mmvq_warps(p)) < most);
}

// The end of the kernel would otherwise wait for the biases and the residual.
template <int TOKENS> QGEN_DEVICE void prefetch_addends(const Product &p, const TokenTile &tile, Range strips) {
    const bool adds_residual = p.residual && !p.routes_at && !p.unmixed_at;
    if (!adds_residual && !p.bias && !p.gate_bias) return;
    each_own_result<TOKENS>(p, tile, strips, [&](int n, int row, int) {
        if (adds_residual)
            prefetch_rows(p, p.residual, p.residual_type, index_in(p, p.residual_gap, tile.first + n, row));
        if (p.bias) prefetch_rows(p, p.bias, p.bias_type, index_in(p, 0, tile.expert, row));
        if (p.gate_bias) prefetch_rows(p, p.gate_bias, p.gate_bias_type, index_in(p, 0, tile.expert, row));
    });
}

// Adds up the splits' results for some four rows, in order. It is what `finish` takes as `sum_of`.
template <int TOKENS> struct SplitSums {
    const float4 *first;
    int splits;

    QGEN_DEVICE float4 operator()(int matrix) const {
        float4 sum = {};
        constexpr int AT_ONCE = HAS_FACTS ? 16 : 4;
        QGEN_ROLLED for (int done = 0; done < splits; done += AT_ONCE)
            QGEN_UNROLL for (int split = done; split < done + AT_ONCE; split++)
                if (split < splits) sum = sum + first[(matrix * splits + split) * TOKENS * 4];
        return sum;
    }
};

// Calls `end` with a token's place in the tile, the first of four rows, and their SplitSums.
template <int TOKENS, class End>
QGEN_DEVICE void add_own_splits(const Product &p, const TokenTile &tile, const float *results, Range strips, End end) {
    let_next_kernel_start();
    sync_threads();
    each_own_result<TOKENS>(p, tile, strips, [&](int n, int row, int at) {
        end(n, row, SplitSums<TOKENS>{reinterpret_cast<const float4 *>(results) + at, p.splits});
    });
}

// With experts the weights must wait for the id, and the token would then have to queue behind them.
// A token with a norm is a model's residual stream, which is in L2 already.
QGEN_DEVICE void prefetch_unsorted(const Product &p, int token, bool is_first_share) {
    const int at = 32 * threadIdx.x, bytes = p.columns * type_bytes(p.type);
    if (is_first_share && threadIdx.x == 0) prefetch_to_l2(p.ids + int64_t(p.id_bytes) * token);
    if (is_first_share && at < bytes) prefetch_to_l2(input_of(p, token) + at);
    wait_for_inputs();
    if (at < bytes) prefetch_to_l1(input_of(p, token) + at);
}

// Float levels cannot be decoded until their rows' gains are there.
template <class F> QGEN_DEVICE void prefetch_row_gains(const Product &p, int expert, Range strips) {
    if (const int strip = strips.begin + place_in_quad(); F::FLOATS && strip < strips.end)
        prefetch_to_l1(row_scales(p, expert, strip) + quad_index());
}

// `place` is this thread block's among those of the product.
template <class F, class Columns, class Ring> QGEN_DEVICE void mmvq(const Product &p, uint32_t place = blockIdx.x) {
    constexpr int TOKENS = Columns::TOKENS;
    constexpr bool ROUNDS_TOKENS = Columns::SHARED_BYTES_A_BLOCK > 0, STAGES_TOKENS = Columns::SHARED_BYTES_A_WARP > 0;
    static_assert(!STAGES_TOKENS || Ring::WAITS_FOR_ALL_COPIES);
    if (!p.late && !p.ids) let_next_kernel_start();
    const MmvqWork work(p, place);
    const TableCopy<F> table_copy(32 * mmvq_warps(p));
    const Range panels = Range{0, p.panels()}.part(work.split, p.splits);
    uint8_t *rings = shared_memory() + F::SHARED_TABLE_BYTES, *tokens = rings + mmvq_warps(p) * Ring::BYTES;
    const int token_bytes = p.panels() * Columns::SHARED_BYTES_A_BLOCK + mmvq_warps(p) * Columns::SHARED_BYTES_A_WARP;
    float *results = reinterpret_cast<float *>(tokens + token_bytes);

    if (TOKENS == 1 && p.ids && !p.norm) prefetch_unsorted(p, p.shares.quotient(place), work.share == 0);
    const TokenTile tile(p, p.shares.quotient(place));
    if (tile.count == 0) {
        if (!p.routes_at && work.share == 0 && work.warp == 0) store_unrouted(p, tile.first, id_of(p, tile.first));
        return;
    }
    if (!p.late && p.ids) let_next_kernel_start();  // the next kernel can rely on the ids from its start
    Columns columns(p, tile, tokens + work.warp * Columns::SHARED_BYTES_A_WARP);
    Ring ring(rings + work.warp * Ring::BYTES, p, tile.expert, work.strips, panels);
    // Tokens that are rounded here would queue behind a full ring, and then leave the memory idle. So the ring is
    // filled up after they have been asked for.
    const bool holds_back = ROUNDS_TOKENS && !p.ids;
    if (!holds_back) ring.fill_up();
    prefetch_row_gains<F>(p, tile.expert, work.strips);
    const uint32_t *table = table_copy.finish(shared_memory());
    if constexpr (ROUNDS_TOKENS) columns.aim(p, {work.warp, p.panels()}, mmvq_warps(p));
    if (F::SHARED_TABLE_BYTES) sync_threads();
    wait_when_ready();

    if constexpr (ROUNDS_TOKENS)
        columns.round(p, [&] { holds_back ? ring.fill_up() : void(); });
    else if constexpr (STAGES_TOKENS)
        columns.tokens.advance(panels.begin, work.strips.size() > 0);
    else
        columns.start(panels.begin);
    prefetch_addends<TOKENS>(p, tile, work.block_strips);
    multiply_strips<F>(p, work, panels, tile.expert, columns, ring, table, results);
    add_own_splits<TOKENS>(p, tile, results, work.block_strips, [&](int n, int row, SplitSums<TOKENS> sum_of) {
        finish(p, tile.expert, tile.token(p, n), row, sum_of);
    });
}

}  // namespace qgen
