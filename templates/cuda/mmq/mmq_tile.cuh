// The part of the product that one thread block of an MMQ kernel computes, and how it is written out.
#pragma once
#include "epilogue.cuh"
#include "token_tiles.cuh"

namespace qgen {

// The splits of a tile are neighbours, so that they can form a cluster. Beyond that, thread blocks that run together
// share a few tiles of tokens and a few strips, so that L2 serves most of their reads.
struct GridPlace {
    static constexpr uint32_t BAND = 8;  // tiles of tokens
    int token_tile, split, strip_group;

    QGEN_DEVICE GridPlace(const Product &p, uint32_t place, uint32_t token_tiles) : split(p.splits.remainder(place)) {
        const uint32_t first = p.shares.quotient(place / BAND) * BAND;
        const uint32_t index = p.splits.quotient(place - first * p.shares);
        const uint32_t width = smaller(BAND, token_tiles - first);
        token_tile = first + index % width, strip_group = index / width;
    }
};

// The results pass through shared memory, as [token][row]. After them lies each token's number in y, then its scale in
// each team. The first THREADS of the thread block take part. They are one team or two, each with a split of its own.
template <int TOKENS, int STRIPS, int THREADS, int TEAMS = 1> struct OutputTile {
    static_assert(TOKENS <= THREADS / TEAMS && TEAMS <= 2);
    static constexpr int ROWS = TILE_ROWS * STRIPS;
    static constexpr int BYTES = TOKENS * (ROWS + 3) * sizeof(float);

    int first_strip, split;
    Range panels;
    TokenTile tokens;

    QGEN_DEVICE OutputTile(const Product &p, GridPlace place, TokenTile tokens)
        : first_strip(place.strip_group * STRIPS),
          split(place.split),
          panels(Range{0, p.panels()}.part(split, p.splits)),
          tokens(tokens) {}

    QGEN_STATIC void sync() { sync_first<THREADS>(); }

    QGEN_STATIC int team() { return TEAMS > 1 && threadIdx.x >= THREADS / TEAMS; }
    QGEN_STATIC int thread_in_team() { return threadIdx.x - team() * (THREADS / TEAMS); }

    // A team's thread n looks after token n of the tile. It fetches what it must know early, so that the end need not
    // wait. Past the tile's last token, that is anything.
    QGEN_STATIC bool has_own_token() { return thread_in_team() < TOKENS; }
    QGEN_DEVICE int own_place() const { return tokens.first + smaller(thread_in_team(), TOKENS - 1); }
    QGEN_DEVICE int own_token(const Product &p) const { return tokens.token(p, own_place() - tokens.first); }
    QGEN_STATIC float *token_scales(float *staged) { return staged + TOKENS * (ROWS + 1 + team()); }
    QGEN_STATIC void stage_token(const Product &p, float *staged, int own_token) {
        if (p.routes_at && threadIdx.x < TOKENS) numbers(staged)[threadIdx.x] = own_token;
    }

    // Stages an mma's result, for one strip and one tile of 8 tokens.
    QGEN_STATIC void stage(float *staged, int strip, int tile, float4 c) {
        float *row0 = of_fragment(staged, strip, tile, 0), *row8 = of_fragment(staged, strip, tile, 8);
        row0[0] = c.x, row0[ROWS] = c.y, row8[0] = c.z, row8[ROWS] = c.w;
    }

    // Stages all of a strip. Of two teams, each stages a half of its tiles, and adds the other half.
    QGEN_STATIC void stage_teams(float *staged, int strip, float4 (&c)[TOKENS / 8]) {
        constexpr int TILES = TOKENS / 8, HALF = TEAMS == 1 ? TILES : TILES / 2;
        QGEN_UNROLL for (int turn = 0; turn < TEAMS; turn++) {
            if (turn) sync();
            if (team() == turn)
                stage_some<0, HALF>(staged, strip, c, turn);
            else
                stage_some<HALF, TILES>(staged, strip, c, turn);
        }
    }

    // All threads call this when they have staged their sums.
    QGEN_DEVICE void write(const Product &p, float *staged) const {
        if (p.in_cluster)
            offer_shared_memory(), wait_for_cluster();
        else
            sync();
        if (p.partials_at)
            write_partials(p, staged);
        else
            write_results(p, staged);
        if (p.in_cluster) arrive_in_cluster_unordered(), wait_for_cluster();  // until the others have read their shares
    }

  private:
    // Which of the thread blocks that share this tile it is.
    QGEN_DEVICE int part() const { return split / TEAMS; }
    QGEN_STATIC int *numbers(float *staged) { return reinterpret_cast<int *>(staged + TOKENS * ROWS); }

    // The rows are shuffled so that the four lanes of a quad write to different banks.
    QGEN_STATIC float *place_of(float *staged, int line, int row) {
        return staged + (line * ROWS + (row ^ (line & 6) * 4));
    }
    QGEN_STATIC float4 &four(float *staged, int line, int row) {
        return *reinterpret_cast<float4 *>(place_of(staged, line, row));
    }
    QGEN_STATIC float *of_fragment(float *staged, int strip, int tile, int half) {
        return place_of(staged, 2 * place_in_quad(), TILE_ROWS * strip + half + quad_index()) + 8 * tile * ROWS;
    }

    // All loads come first, since the compiler would not move one past a store.
    template <int FIRST, int END> QGEN_STATIC void stage_some(float *staged, int strip, float4 *c, bool adds) {
        QGEN_UNROLL for (int tile = FIRST; tile < END && adds; tile++) {
            const float *row0 = of_fragment(staged, strip, tile, 0), *row8 = of_fragment(staged, strip, tile, 8);
            c[tile] = c[tile] + float4{row0[0], row0[ROWS], row8[0], row8[ROWS]};
        }
        QGEN_UNROLL for (int tile = FIRST; tile < END; tile++) stage(staged, strip, tile, c[tile]);
    }

    // A cluster adds in the order of add_splits.cuh. It loads nothing past the last token, since a load that nobody
    // waits for could outlast the thread block that it reads from.
    QGEN_DEVICE float4 sums_of(const Product &p, float *staged, int line, int row) const {
        if (!p.in_cluster) return four(staged, smaller(line, TOKENS - 1), row);
        float4 sum = {};
        QGEN_UNROLL for (int other = 0; other < p.parts; other++) {
            float *others = in_cluster(staged, other);
            sum = sum + (line < tokens.count ? four(others, line, row) : float4{});
        }
        return sum;
    }

    // A thread takes four rows of every few tokens, so that whole lines are written, and the same rows of any gate.
    // The thread blocks of a cluster share out the tokens in turn.
    QGEN_DEVICE void write_results(const Product &p, float *staged) const {
        const int gated = p.gated(), across = (threadIdx.x << gated) % (ROWS / 4) * 4 >> gated;
        const int line = (threadIdx.x << gated) / (ROWS / 4), lines = (THREADS << gated) / (ROWS / 4);
        const int at = (across / TILE_ROWS * TILE_ROWS << gated) + across % TILE_ROWS;
        finish_tokens<TOKENS>(
            p, tokens.expert, {line * p.parts + part(), tokens.count}, lines * p.parts,
            TILE_ROWS * (first_strip >> gated) + across,
            [&](int n) { return p.routes_at ? numbers(staged)[n] : tokens.first + n; },
            [&](int n, int matrix) { return sums_of(p, staged, n, at + TILE_ROWS * matrix); });
    }

    QGEN_DEVICE void write_partials(const Product &p, float *staged) const {
        const int row = threadIdx.x % (ROWS / 4) * 4;
        const int64_t all_rows = TILE_ROWS * p.all_strips();
        if (TILE_ROWS * first_strip + row >= all_rows) return;
        float *to = p.in_scratch<float>(p.partials_at) + (int64_t(part()) * p.tokens + tokens.first) * all_rows +
                    TILE_ROWS * first_strip + row;
        QGEN_IN_FOURS for (int n = threadIdx.x / (ROWS / 4); n < tokens.count; n += THREADS / (ROWS / 4))
            *reinterpret_cast<float4 *>(to + n * all_rows) = four(staged, n, row);
    }
};

}  // namespace qgen
