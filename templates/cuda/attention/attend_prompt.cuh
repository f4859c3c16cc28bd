// Attention for pieces of prompts, in two kernels. The first finishes the heads: keys and values go to the cache, and
// queries to tiles in scratch. In the second, a thread block takes a run of one head's queries through the cache.
#pragma once
#include "attending.cuh"

namespace qgen {

template <int SIZE> QGEN_DEVICE uint8_t *query_tile(const Attention &a, const Piece &piece, int head, int tile) {
    return a.scratch + (int64_t(head) * a.query_tiles + piece.first_tile + tile) * HeadTile<SIZE>::BYTES;
}

// A thread block takes a token, and its warps take the heads in turn. Tokens past the last piece only pad the pass.
// The next kernel does not start early: the multiprocessors that are free first would take all its longest runs.
template <int SIZE> QGEN_DEVICE void finish_heads(const Attention &a) {
    constexpr int RUN = SIZE % 16 ? 1 : 8, LANES = Pairs<SIZE, RUN>::LANES;
    const int token = blockIdx.x, all_heads = a.heads + 2 * a.key_heads;
    int index = 0;
    while (index + 1 < a.piece_count && token >= a.pieces[index + 1].first_token) index++;
    const Piece piece = a.pieces[index];
    const Sequence sequence = a.sequences[piece.sequence];
    const int n = token - piece.first_token, position = piece.position + n;
    const Turns<SIZE, RUN> turns(a, position);
    wait_for_inputs();
    if (n >= piece.count) return;

    QGEN_ROLLED for (int first = warp_index() * 32 / LANES; first < all_heads; first += blockDim.x / LANES) {
        const int own = first + lane_index() / LANES;
        Head<SIZE, RUN> head;
        head.describe(a, smaller(own, all_heads - 1)), head.fetch(a, token), head.finish(a, turns);
        uint8_t *tile = head.is_query ? query_tile<SIZE>(a, piece, head.number, n / TILE_PLACES)
                                      : head.tile_in_cache(a, sequence, position);
        if (own < all_heads) head.store(a, tile, (head.is_query ? n : position) % TILE_PLACES);
    }
}

// Each of 4 warps has QUERY_TILES. The values of KEY_TILES arrive while their keys are scored, and the next keys while
// those values are added. Shared memory: the queries, the keys, then the values.
template <int SIZE, int QUERY_TILES, int KEY_TILES> QGEN_DEVICE void attend_prompt(const Attention &a) {
    using Tile = HeadTile<SIZE>;
    constexpr int WARPS = 4, OWN = QUERY_TILES * TILE_PLACES, KEYS = KEY_TILES * TILE_PLACES;

    // The last queries see the most, so they start first.
    const int head = blockIdx.x % a.heads, runs = gridDim.x / a.heads / a.piece_count;
    const Piece piece = a.pieces[blockIdx.x / a.heads % a.piece_count];
    const int first = (runs - 1 - blockIdx.x / a.heads / a.piece_count) * WARPS * OWN,
              own_first = first + warp_index() * OWN;
    const Sequence sequence = a.sequences[piece.sequence];
    const float sink = sink_of(a, head);
    wait_for_inputs();
    if (first >= piece.count) return;

    const int last = smaller(first + WARPS * OWN, piece.count) - 1, newest = (piece.position + last) / TILE_PLACES;
    const int oldest = larger(piece.position + first - a.window + 1, 0) / TILE_PLACES;
    uint8_t *queries = shared_memory(), *keys = queries + WARPS * QUERY_TILES * Tile::BYTES;
    uint8_t *values = keys + KEY_TILES * Tile::BYTES;
    const uint8_t *cache = Tile::in_cache(a, sequence, head / (a.heads / a.key_heads), 0);
    const auto request = [&](uint8_t *to, int tile) {  // tiles past the newest repeat it, and are masked
        QGEN_UNROLL for (int k = 0; k < KEY_TILES; k++) {
            const int64_t half = 2 * smaller(tile + k, newest) + (to == values);
            Tile::template request<32 * WARPS>(to + k * Tile::BYTES, cache + half * Tile::BYTES);
        }
        commit_copies();
    };
    QGEN_ROLLED for (int q = 0; q < WARPS * QUERY_TILES; q++) {
        const int tile = smaller(first + q * TILE_PLACES, last) / TILE_PLACES;
        Tile::template request<32 * WARPS>(queries + q * Tile::BYTES, query_tile<SIZE>(a, piece, head, tile));
    }
    request(keys, oldest);

    Attending<SIZE, QUERY_TILES, KEY_TILES> attending;
    QGEN_ROLLED for (int tile = oldest; tile <= newest; tile += KEY_TILES) {
        wait_for_copies<0>();
        sync_threads();
        request(values, tile);
        attending.score(a, queries + warp_index() * QUERY_TILES * Tile::BYTES, keys);
        const int ahead = piece.position + own_first - tile * TILE_PLACES;
        if (ahead < KEYS - 1 || ahead + OWN > a.window) attending.mask(ahead, 1, a.window);
        wait_for_copies<0>();
        sync_threads();
        if (tile + KEY_TILES <= newest) request(keys, tile + KEY_TILES);
        attending.add(values);
    }

    let_next_kernel_start();
    QGEN_UNROLL for (int q = 0; q < QUERY_TILES; q++) {
        const float2 totals = attending.totals(q), peaks = attending.peaks[q];
        QGEN_UNROLL for (int half = 0; half < 2; half++) {
            const int n = own_first + q * TILE_PLACES + 8 * half + quad_index();
            const int64_t start = (int64_t(piece.first_token + n) * a.heads + head) * SIZE;
            const float inverse = inverse_of_total(a, half ? totals.y : totals.x, half ? peaks.y : peaks.x, sink);
            QGEN_UNROLL for (int unit = 0; unit < Tile::UNITS; unit++) {
                const float4 c = attending.sums[q][unit] * inverse;
                if (const int column = 8 * unit + 2 * place_in_quad(); n < piece.count && column < SIZE)
                    store_two(a.type, a.y, start + column, half ? float2{c.z, c.w} : float2{c.x, c.y});
            }
        }
    }
}

}  // namespace qgen
