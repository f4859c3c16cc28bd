// Which tokens a thread block multiplies, and by which expert.
//
// Prepared tokens stand in tiles of p.tile_tokens places. Without experts, token n has place n. With experts, route.cuh
// gives each expert's tokens tiles of their own; or, if there are few, each token is a tile as it stands.
#pragma once
#include "epilogue.cuh"

namespace qgen {

struct Routes {
    uint2 *tiles;  // the expert and the number of tokens, which is 0 for a tile that is not needed
    int *tokens;   // by place
    int *places;   // by token; -1 if its id names no expert

    QGEN_DEVICE explicit Routes(const Product &p)
        : tiles(p.in_scratch<uint2>(p.routes_at)),
          tokens(reinterpret_cast<int *>(tiles + p.token_tiles)),
          places(tokens + int64_t(p.token_tiles) * p.tile_tokens) {}
};

QGEN_DEVICE bool names_expert(const Product &p, int64_t id) { return uint64_t(id) < uint64_t(p.experts); }
QGEN_DEVICE int place_of(const Product &p, int token) {
    return p.routes_at ? int(load4(Routes(p).places + token)) : token;
}

// The result of a token that has no expert: zeros for the id -1, and NaN for any other.
QGEN_DEVICE float unrouted_value(int64_t id) { return id == -1 ? 0 : not_a_number(); }

// A warp writes it.
QGEN_DEVICE void store_unrouted(const Product &p, int token, int64_t id) {
    const float value = unrouted_value(id);
    QGEN_ROLLED for (int row = 4 * lane_index(); row < p.rows; row += 128)
        deliver(p, token, row, {value, value, value, value});
}

struct TokenTile {
    int first, count, expert;

    QGEN_DEVICE TokenTile(int first, int count, int expert) : first(first), count(count), expert(expert) {}

    // Ids are inputs, so a product with experts waits for those here, before it can fetch any weights.
    QGEN_DEVICE TokenTile(const Product &p, int index) : first(index * p.tile_tokens), expert(0) {
        count = smaller(p.tile_tokens, p.tokens - first);
        if (!p.ids) return;
        wait_for_inputs();
        if (p.routes_at) {
            const uint2 tile = load8(Routes(p).tiles + index);
            expert = tile.x, count = tile.y;
        } else {
            const int64_t id = id_of(p, index);
            expert = int(id), count = names_expert(p, id);
        }
        expert = shuffle(expert, 0), count = shuffle(count, 0);  // tells the compiler that they are uniform
    }

    QGEN_DEVICE int token(const Product &p, int n) const {
        return p.routes_at ? int(load4(Routes(p).tokens + first + n)) : first + n;
    }
};

}  // namespace qgen
