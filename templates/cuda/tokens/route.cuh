// Sorts tokens by expert, into the tiles of token_tiles.cuh. The order within an expert may differ from run to run;
// a token's result does not depend on its place.
//
// Each thread block counts all the ids for itself, and so can place a run of the tokens without waiting for another.
#pragma once
#include "token_tiles.cuh"

namespace qgen {

// Shared memory: two counters for each expert, and one for each of 32 warps.
class Router {
  public:
    // This may come before wait_for_inputs().
    QGEN_DEVICE Router(const Product &p, int *shared) : next(shared), ends(next + p.experts) {
        for (int i = threadIdx.x; i < 2 * p.experts; i += blockDim.x) shared[i] = 0;
        if (const int64_t at = 128 * thread_in_grid(); at < int64_t(p.tokens) * p.id_bytes) prefetch_to_l2(p.ids + at);
        sync_threads();
    }

    // Calls `note` with each of these tokens and its place, or -1 if it has no expert. Then it writes their results
    // too.
    template <class Note> QGEN_DEVICE void route(const Product &p, Range own, Note note) const {
        const Routes routes(p);
        count(p, own.begin);
        sync_threads();
        const int used = lay_out(p);
        sync_threads();
        QGEN_ROLLED for (int first = own.begin + warp_index(); first < own.end; first += blockDim.x) {
            const int token = first + lane_index() * warp_count();
            const int64_t id = token < own.end ? id_of(p, token) : 0;
            if (token < own.end) note(token, names_expert(p, id) ? place(p, routes, token, int(id)) : -1);
            if (QGEN_RARELY(largest_of_warp(!names_expert(p, id)))) store_all_unrouted(p, {first, own.end});
        }
        if (blockIdx.x > 0) return;
        if (threadIdx.x == 0) *routes.used = used;
        QGEN_ROLLED for (int tile = used + threadIdx.x; tile < p.token_tiles; tile += blockDim.x)
            routes.tiles[tile] = {};
    }

  private:
    // For now, `next` counts each expert's tokens before `first`, and `ends` the others.
    QGEN_DEVICE void count(const Product &p, int first) const {
        constexpr int IN_FLIGHT = 4;
        QGEN_ROLLED for (int start = threadIdx.x; start < p.tokens; start += IN_FLIGHT * blockDim.x) {
            int64_t ids[IN_FLIGHT];
            QGEN_UNROLL for (int i = 0; i < IN_FLIGHT; i++)
                ids[i] = id_of(p, smaller<int>(start + i * blockDim.x, p.tokens - 1));
            QGEN_UNROLL for (int i = 0; i < IN_FLIGHT; i++)
                if (const int token = start + i * blockDim.x; token < p.tokens && names_expert(p, ids[i]))
                    take_number((token < first ? next : ends) + int(ids[i]));
        }
    }

    // Turns the counts into places, and returns the number of tiles. A thread takes an expert at a time.
    QGEN_DEVICE int lay_out(const Product &p) const {
        int *warp_tiles = ends + p.experts, used = 0;
        QGEN_ROLLED for (int first = 0; first < p.experts; first += blockDim.x) {
            const int expert = first + threadIdx.x, count = expert < p.experts ? next[expert] + ends[expert] : 0;
            const int own = divide_up(count, p.tile_tokens), running = running_sum_of_warp(own);
            if (first) sync_threads();
            if (lane_index() == 31) warp_tiles[threadIdx.x / 32] = running;
            sync_threads();
            const int tiles = lane_index() < warp_count() ? warp_tiles[lane_index()] : 0;
            const int start = used + total_of_warp(lane_index() < threadIdx.x / 32 ? tiles : 0) + running - own;
            if (expert < p.experts) next[expert] += start * p.tile_tokens, ends[expert] = start * p.tile_tokens + count;
            used += total_of_warp(tiles);
        }
        return used;
    }

    // The first token of a tile also describes that tile.
    QGEN_DEVICE int place(const Product &p, const Routes &routes, int token, int expert) const {
        const uint32_t place = take_number(next + expert);
        routes.tokens[place] = token;
        if (const int tile = place / p.tile_tokens; tile * p.tile_tokens == place)
            routes.tiles[tile] = {uint32_t(expert), smaller<uint32_t>(p.tile_tokens, ends[expert] - place)};
        return place;
    }

    // Among the 32 tokens that a warp has taken.
    QGEN_STATIC void store_all_unrouted(const Product &p, Range tokens) {
        const int end = smaller<int>(tokens.end, tokens.begin + blockDim.x), step = warp_count();
        QGEN_ROLLED for (int token = tokens.begin; token < end; token += step)
            if (const int64_t id = id_of(p, token); !names_expert(p, id)) store_unrouted(p, token, id);
    }

    int *next, *ends;  // each expert's next free place, and the end of its places
};

// A kernel of its own, for when there are too many thread blocks that prepare tokens for each of them to count the ids.
QGEN_DEVICE void route(const Product &p) {
    let_next_kernel_start();
    const Router router(p, reinterpret_cast<int *>(shared_memory()));
    const int each = divide_up(p.tokens, gridDim.x), first = smaller<int>(blockIdx.x * each, p.tokens);
    wait_for_inputs();
    router.route(p, {first, smaller(first + each, p.tokens)},
                 [&](int token, int place) { Routes(p).places[token] = place; });
}

}  // namespace qgen
