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
    static constexpr int PITCH = ROWS + 4;  // the four lanes of a quad then write to different banks
    static constexpr int BYTES = TOKENS * (PITCH + 3) * sizeof(float);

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
    QGEN_STATIC float *token_scales(float *staged) { return staged + TOKENS * (PITCH + 1 + team()); }
    QGEN_STATIC void stage_token(float *staged, int own_token) {
        if (threadIdx.x < TOKENS) numbers(staged)[threadIdx.x] = own_token;
    }

    // Stages an mma's result, for one strip and 8 tokens.
    QGEN_STATIC void stage(float *staged, int strip, int token, float4 c, bool adds = false) {
        float *to = staged + (token + 2 * place_in_quad()) * PITCH + TILE_ROWS * strip + quad_index();
        if (adds) c = c + float4{to[0], to[PITCH], to[8], to[PITCH + 8]};
        to[0] = c.x, to[PITCH] = c.y, to[8] = c.z, to[PITCH + 8] = c.w;
    }

    // Calls `stage` for each 8 tokens, and says whether it must add. Of two teams, each stages a half and adds a half.
    template <class Stage> QGEN_STATIC void stage_teams(Stage stage) {
        constexpr int HALF = TEAMS == 1 ? TOKENS : TOKENS / 16 * 8;
        QGEN_UNROLL for (int turn = 0; turn < TEAMS; turn++) {
            if (turn) sync();
            if (team() == turn) {
                QGEN_UNROLL for (int token = 0; token < HALF; token += 8) stage(token, turn);
            } else {
                QGEN_UNROLL for (int token = HALF; token < TOKENS; token += 8) stage(token, turn);
            }
        }
    }

    // All threads call this when they have staged their sums.
    QGEN_DEVICE void write(const Product &p, float *staged) const {
        sync();
        if (p.in_cluster) add_cluster(p, staged);
        if (p.partials_at)
            write_partials(p, staged);
        else
            write_results(p, staged);
        if (p.in_cluster) wait_for_cluster();  // until the others have read their shares
    }

  private:
    // Which of the thread blocks that share this tile it is.
    QGEN_DEVICE int part() const { return split / TEAMS; }
    QGEN_STATIC int *numbers(float *staged) { return reinterpret_cast<int *>(staged + TOKENS * PITCH); }
    QGEN_STATIC float4 &four(float *staged, int line, int row) {
        return *reinterpret_cast<float4 *>(staged + line * PITCH + row);
    }

    // The parts share out the tokens in turn, and each adds up its own share, in the order of add_splits.cuh.
    QGEN_DEVICE void add_cluster(const Product &p, float *staged) const {
        offer_shared_memory();
        wait_for_cluster();
        if (p.parts == 2)
            add_share<2>(p, staged);
        else if (HAS_FACTS && p.parts <= 4)
            add_share<4>(p, staged);
        else
            add_share<8>(p, staged);
        arrive_in_cluster_unordered();
        sync();
    }

    template <int MOST_PARTS> QGEN_DEVICE void add_share(const Product &p, float *staged) const {
        constexpr int LINES = (TOKENS >= 128 ? 16 : 8) / MOST_PARTS;  // whose loads are in flight together
        const int row = threadIdx.x % (ROWS / 4) * 4, step = THREADS / (ROWS / 4) * p.parts;
        QGEN_ROLLED for (int first = threadIdx.x / (ROWS / 4) * p.parts + part(); first < tokens.count;
                         first += LINES * step) {
            float4 parts[LINES][MOST_PARTS] = {};
            QGEN_UNROLL for (int i = 0; i < LINES * MOST_PARTS; i++)
                if (const int n = first + i / MOST_PARTS * step, other = i % MOST_PARTS;
                    n < tokens.count && other < p.parts && other != part())
                    parts[i / MOST_PARTS][other] = load_from_cluster(&four(staged, n, row), other);
            QGEN_UNROLL for (int i = 0; i < LINES; i++) {
                if (first + i * step >= tokens.count) continue;
                float4 sum = {}, &own = four(staged, first + i * step, row);
                QGEN_UNROLL for (int other = 0; other < MOST_PARTS; other++)
                    sum = sum + (other == part() ? own : parts[i][other]);
                own = sum;
            }
        }
    }

    // A thread takes four rows of every few tokens, so that whole lines are written, and the same rows of any gate.
    QGEN_DEVICE void write_results(const Product &p, float *staged) const {
        const int gated = p.gated(), across = (threadIdx.x << gated) % (ROWS / 4) * 4 >> gated;
        const int line = (threadIdx.x << gated) / (ROWS / 4), lines = (THREADS << gated) / (ROWS / 4);
        const int at = (across / TILE_ROWS * TILE_ROWS << gated) + across % TILE_ROWS;
        finish_tokens(
            p, tokens.expert, {line * p.parts + part(), tokens.count}, lines * p.parts,
            TILE_ROWS * (first_strip >> gated) + across, [&](int n) { return numbers(staged)[n]; },
            [&](int n, int matrix) { return four(staged, n, at + TILE_ROWS * matrix); });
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
