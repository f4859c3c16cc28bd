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
    int *places;   // by token, if a kernel of its own routes them; -1 if its id names no expert
    int *used;     // the number of tiles that are needed

    QGEN_DEVICE explicit Routes(const Product &p)
        : tiles(p.in_scratch<uint2>(p.routes_at)),
          tokens(reinterpret_cast<int *>(tiles + p.token_tiles)),
          places(tokens + int64_t(p.token_tiles) * p.tile_tokens),
          used(places + p.tokens) {}
};

QGEN_DEVICE bool names_expert(const Product &p, int64_t id) { return uint64_t(id) < uint64_t(p.experts); }

// With sorted tokens, this must follow wait_for_inputs().
QGEN_DEVICE int tiles_in_use(const Product &p) {
    return p.routes_at ? shuffle(int(load4(Routes(p).used)), 0) : p.token_tiles;
}

// The result of a token that has no expert: zeros for the id -1, and NaN for any other.
QGEN_DEVICE float unrouted_value(int64_t id) { return id == -1 ? 0 : not_a_number(); }

// A warp writes it.
QGEN_DEVICE void store_unrouted(const Product &p, int token, int64_t id) {
    const float value = unrouted_value(id);
    QGEN_ROLLED for (int row = 4 * lane_index(); row < p.rows; row += 128) {
        Delivery delivery;
        delivery.fetch(p, token, row);
        delivery.deliver(p, token, row, {value, value, value, value});
    }
}

struct TokenTile {
    int first, count, expert;

    QGEN_DEVICE TokenTile(int first, int count, int expert) : first(first), count(count), expert(expert) {}

    // Without experts, or of sorted tokens after wait_for_inputs(). It waits for no load until its members are used.
    QGEN_STATIC TokenTile in_use(const Product &p, int index) {
        const int first = index * p.tile_tokens;
        if (!p.routes_at) return {first, smaller(p.tile_tokens, p.tokens - first), 0};
        const uint2 tile = load8(Routes(p).tiles + index);
        return {first, int(tile.y), int(tile.x)};
    }

    // Any tile. Ids are inputs, so a product with experts waits for those here, before it can fetch any weights.
    QGEN_DEVICE TokenTile(const Product &p, int index) {
        if (p.ids) wait_for_inputs();
        *this = in_use(p, index);
        if (!p.ids) return;
        if (!p.routes_at) {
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
