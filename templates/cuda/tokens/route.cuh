// Sorts tokens by expert, into the tiles of token_tiles.cuh. The order within an expert may differ from run to run;
// a token's result does not depend on its place.
//
// Thread block 0 sorts, with two counters an expert in shared memory. The others write the tokens that have no expert.
#pragma once
#include "token_tiles.cuh"

namespace qgen {

// starts[e] becomes the number of tiles before expert e, for e up to and including p.experts. One warp does it.
QGEN_DEVICE void count_tiles(const Product &p, const int *counts, int *starts) {
    int before = 0;
    for (int first = 0; first <= p.experts; first += 32) {
        const int expert = first + lane_index(),
                  own = expert < p.experts ? divide_up(counts[expert], p.tile_tokens) : 0;
        const int sum = running_sum_of_warp(own);
        if (expert <= p.experts) starts[expert] = before + sum - own;
        before += shuffle(sum, 31);
    }
}

QGEN_DEVICE void sort_tokens(const Product &p) {
    const Routes routes(p);
    int *counts = reinterpret_cast<int *>(shared_memory()), *starts = counts + p.experts;
    for (int expert = threadIdx.x; expert < p.experts; expert += blockDim.x) counts[expert] = 0;
    sync_threads();
    wait_for_inputs();

    // Until the tiles are known, a token's place holds its rank within its expert.
    for (int token = threadIdx.x; token < p.tokens; token += blockDim.x) {
        const int64_t id = id_of(p, token);
        routes.places[token] = names_expert(p, id) ? take_number(counts + id) : -1;
    }
    sync_threads();
    if (warp_index() == 0) count_tiles(p, counts, starts);
    sync_threads();

    for (int token = threadIdx.x; token < p.tokens; token += blockDim.x) {
        const int expert = int(id_of(p, token)), rank = routes.places[token];
        if (rank < 0) continue;
        const int place = starts[expert] * p.tile_tokens + rank;
        routes.places[token] = place, routes.tokens[place] = token;
        if (rank % p.tile_tokens == 0)
            routes.tiles[place / p.tile_tokens] = {uint32_t(expert),
                                                   uint32_t(smaller(p.tile_tokens, counts[expert] - rank))};
    }
    for (int tile = starts[p.experts] + threadIdx.x; tile < p.token_tiles; tile += blockDim.x) routes.tiles[tile] = {};
}

QGEN_DEVICE void route(const Product &p) {
    let_next_kernel_start();
    if (blockIdx.x == 0) return sort_tokens(p);
    const int token = (blockIdx.x - 1) * warp_count() + warp_index();
    wait_for_inputs();
    if (token >= p.tokens) return;
    if (const int64_t id = id_of(p, token); !names_expert(p, id)) store_unrouted(p, token, id);
}

}  // namespace qgen
