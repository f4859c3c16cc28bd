// Sorts tokens by expert, into the tiles of token_tiles.slang. The order within an expert may differ from run to run;
// a token's result does not depend on its place.
//
// Workgroup 0 sorts. Each of the others looks at THREADS tokens, and writes the results of those that have no expert.
#pragma once
#include "token_tiles.slang"

static const uint EXPERTS_A_THREAD = MOST_EXPERTS / THREADS;
groupshared uint counts[MOST_EXPERTS];  // of each expert's tokens; later its first place
groupshared uint tile_counts[THREADS];  // of each thread's experts

// Gives this thread's experts their tiles. Returns the number of all tiles.
QGEN_DEVICE uint lay_out_tiles() {
    const uint thread = thread_index(), first = thread * EXPERTS_A_THREAD,
               end = min(first + EXPERTS_A_THREAD, p.experts);
    uint own = 0, tile = 0, all_tiles = 0;
    for (uint expert = first; expert < end; expert++) own += divide_up(counts[expert], p.tile_tokens);
    tile_counts[thread] = own;
    sync_threads();
    for (uint other = 0; other < divide_up(p.experts, EXPERTS_A_THREAD); other++) {
        if (other == thread) tile = all_tiles;
        all_tiles += tile_counts[other];
    }
    for (uint expert = first; expert < end; expert++) {
        int left = counts[expert];
        counts[expert] = tile * p.tile_tokens;
        for (; left > 0; left -= p.tile_tokens) store8(routed_tile(tile++), uint2(expert, min(left, p.tile_tokens)));
    }
    sync_threads();
    return all_tiles;
}

QGEN_DEVICE void sort_tokens() {
    const uint thread = thread_index();
    for (uint expert = thread; expert < p.experts; expert += THREADS) counts[expert] = 0;
    sync_threads();
    for (uint token = thread; token < p.tokens; token += THREADS)
        if (names_expert(id_of(token))) InterlockedAdd(counts[uint(id_of(token))], 1);
    sync_threads();
    for (uint tile = lay_out_tiles() + thread; tile < p.token_tiles; tile += THREADS) store8(routed_tile(tile), 0);
    for (uint token = thread; token < p.tokens; token += THREADS) {
        uint place = ~0u;
        if (names_expert(id_of(token))) {
            InterlockedAdd(counts[uint(id_of(token))], 1, place);
            store4(routed_token(place), token);
        }
        store4(routed_place(token), place);
    }
}

void route() {
    if (workgroup().x == 0) {
        sort_tokens();
        return;
    }
    const uint first = (workgroup().x - 1) * THREADS, lanes = WaveGetLaneCount();
    for (uint token = first + subgroup_index(); token < min(first + THREADS, p.tokens); token += subgroup_count())
        if (!names_expert(id_of(token)))
            for (uint row = WaveGetLaneIndex(); row < p.rows; row += lanes) deliver(token, row, unrouted_value(token));
}
QGEN_SHADER(route)
