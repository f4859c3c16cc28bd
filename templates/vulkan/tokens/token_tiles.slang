// Which tokens a workgroup multiplies, and by which expert.
//
// Prepared tokens stand in tiles of p.tile_tokens places. Without experts, token n has place n. With experts,
// route.slang gives each expert's tokens tiles of their own; or, if there are few, each token is a tile as it stands.
#pragma once
#include "epilogue.slang"

QGEN_DEVICE uint places() { return p.token_tiles * p.tile_tokens; }

// The routes: each tile's expert and number of tokens, the token at each place, and each token's place or -1.
QGEN_DEVICE Address routed_tile(uint tile) { return p.scratch + p.routes_at + 8 * uint64_t(tile); }
QGEN_DEVICE Address routed_token(uint place) { return routed_tile(p.token_tiles) + 4 * uint64_t(place); }
QGEN_DEVICE Address routed_place(uint token) { return routed_token(places()) + 4 * token; }

QGEN_DEVICE bool names_expert(int64_t id) { return uint64_t(id) < uint64_t(p.experts); }

QGEN_DEVICE int place_of(uint token) {
    if (p.routes_at == 0) return token;
    return load4(routed_place(token));
}

QGEN_DEVICE uint token_at(uint place) {
    if (p.routes_at == 0) return place;
    return load4(routed_token(place));
}

// The result of a token that has no expert: zeros for the id -1, and NaN for any other.
QGEN_DEVICE float unrouted_value(uint token) { return id_of(token) == -1 ? 0 : not_a_number(); }

// MMQ's sums, as [splits][places][16 * all_strips()].
QGEN_DEVICE Address partials_of(uint split, uint place) {
    return p.scratch + p.partials_at + (uint64_t(split) * places() + place) * all_strips() * (4 * TILE_ROWS);
}

struct TokenTile {
    uint first, count, expert;
};

QGEN_DEVICE TokenTile token_tile(uint index) {
    const uint first = index * p.tile_tokens;
    if (p.ids == 0) return {first, min(p.tile_tokens, p.tokens - first), 0};
    if (p.routes_at == 0) return {first, uint(names_expert(id_of(index))), uint(id_of(index))};
    const uint2 routed = load8(routed_tile(index));
    return {first, routed.y, routed.x};
}
