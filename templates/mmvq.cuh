// MMVQ: up to 16 tokens on int8 tensor cores.
//
// A thread block owns a few strips. K is cut into slices, by K alone; a team has one warp for each slice, and the block's
// teams share out its strips. Slices are added in order, so no other choice can change a result's bits.
//
// Shared memory: the table, each warp's ring, then the slices' results as [slice][strip][token][16 rows].
#pragma once
#include "group_columns.cuh"
#include "ring.cuh"
#include "token_columns.cuh"

namespace qgen {

// Writes one slice's result for one strip.
template <class F, class Columns>
QGEN_DEVICE void store_slice(const Columns &columns, int strip, float2 row_factors, float *to, bool wanted) {
    QGEN_UNROLL for (int tile = 0; tile < Columns::COLUMN_TILES; tile++) {
        float4 c = columns.products(strip, tile) * (1.f / F::MULTIPLIER);
        if constexpr (F::HAS_OFFSET) c = c + columns.offsets(strip, tile);
        const int token = 8 * tile + 2 * place_in_quad();
        float *rows = to + TILE_ROWS * token + quad_index();
        if (wanted && token < Columns::TOKENS) rows[0] = c.x * row_factors.x, rows[8] = c.z * row_factors.y;
        if (wanted && token + 1 < Columns::TOKENS) rows[16] = c.y * row_factors.x, rows[24] = c.w * row_factors.y;
    }
}

template <int TOKENS> QGEN_DEVICE void add_slices(const Product &p, const float *slices, Range strips) {
    const int count = strips.size() * TOKENS * 4;
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
        const int token = i / 4 % TOKENS, row = TILE_ROWS * (strips.begin + i / 4 / TOKENS) + i % 4 * 4;
        float4 sum = {};
        for (int slice = 0; slice < p.splits; slice++) sum = sum + reinterpret_cast<const float4 *>(slices)[slice * count + i];
        if (token < p.tokens) store_four(p, token, row, sum);
    }
}

template <class F, class Columns, int DEPTH> QGEN_DEVICE void mmvq(const Product &p) {
    constexpr int STRIPS = Columns::STRIPS, STRIP_RESULTS = TILE_ROWS * Columns::TOKENS;
    using Ring = TileRing<F, STRIPS, DEPTH>;
    let_next_kernel_start();

    const int warp = warp_index(), slice = warp % p.splits;
    const Range all_strips = Range{0, p.strips()}.part(blockIdx.x, gridDim.x);
    const Range strips = all_strips.part(warp / p.splits, warp_count() / p.splits);
    const Range blocks = Range{0, p.blocks()}.part(slice, p.splits);
    uint8_t *rings = shared_memory() + F::SHARED_TABLE_BYTES;
    float *slices = reinterpret_cast<float *>(rings + warp_count() * Ring::BYTES);

    Ring ring(rings + warp * Ring::BYTES, p, strips, blocks);
    if (p.prefetch) ring.prefetch(p.prefetch);
    const uint32_t *table = stage_table<F>(shared_memory());
    if (F::SHARED_TABLE_BYTES) sync_block();
    wait_for_inputs();

    Columns columns;
    columns.fetch(p, blocks.begin);
    QGEN_ROLLED for (int first = strips.begin; first < strips.end; first += STRIPS) {
        float2 factors[STRIPS];
        QGEN_UNROLL for (int i = 0; i < STRIPS; i++) factors[i] = row_factors<F>(p, smaller(first + i, strips.end - 1));
        columns.clear();
        QGEN_ROLLED for (int block = blocks.begin; block < blocks.end; block++) {
            typename F::Tile tiles[STRIPS];
            ring.take(tiles);
            columns.multiply(p, tiles, table, block + 1 < blocks.end ? block + 1 : blocks.begin);
        }
        float *results = slices + (slice * all_strips.size() + first - all_strips.begin) * STRIP_RESULTS;
        QGEN_UNROLL for (int i = 0; i < STRIPS; i++)
            store_slice<F>(columns, i, factors[i], results + i * STRIP_RESULTS, first + i < strips.end);
    }
    sync_block();
    add_slices<Columns::TOKENS>(p, slices, all_strips);
}

}  // namespace qgen
