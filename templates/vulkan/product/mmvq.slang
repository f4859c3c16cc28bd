// Multiplies a tile (y) of up to TOKENS tokens on packed int8 dot products, or for float levels in float32. With many
// tokens and few splits, it is the MMQ of a device that has no cooperative matrices.
//
// A team of threads takes one strip, and every p.splits-th panel of it. Each thread plays LANES neighbouring lanes of a
// tile. Shuffles stay within four threads, so any subgroup size will do. A workgroup (x) has p.teams strips, and a team
// for each of their splits; any others are idle. A token's bits depend only on LANES and p.splits.
#pragma once
#include "decoder.slang"

static const uint SHARERS = 4 / LANES, TEAM = 8 * SHARERS, TEAMS = THREADS / TEAM;
static const int OWN_PARTS = LANES == 4 ? PARTS : 1;
// Only signed dot products are fast everywhere. Unsigned bytes are read less 128, and the offset makes up for that.
static const bool HAS_SUMS = F.HAS_OFFSET || !F.SIGNED;
#include "stages.slang"
#if FLOAT_LEVELS
#include "floats.slang"
#endif

struct Lanes {
    F.Tile of[LANES];
    float share;  // 0 in a split that has run out of panels, and otherwise 1

    [mutating] QGEN_DEVICE void load(Address strip, uint panel) {
        QGEN_UNROLL for (int l = 0; l < LANES; l++)
            F.load(of[l], strip + panel * F.TILE_BYTES, thread_index() % TEAM * LANES + l);
    }

    // From the thread that plays the lane that stores it.
    QGEN_DEVICE float scale(int group, int row_half, int part) {
        const int owner = owner_of_group(group, part, PARTS);
        const float own = F.scale(of[owner % LANES], slot_of_group(group, PARTS), row_half) * share;
        if (LANES * PARTS >= 4) return own;
        return asfloat(shuffle_among(SHARERS / PARTS, asuint(own), owner / LANES));
    }
};

struct Sums {
    float of[TOKENS][2];  // rows g and g + 8

#if FLOAT_LEVELS
    [mutating] QGEN_DEVICE void add_group(Lanes w, uint panel, int group, Table table) {
        Eight levels[2][LANES];
        float scales[2][OWN_PARTS];
        QGEN_UNROLL for (int row_half = 0; row_half < 2; row_half++) {
            QGEN_UNROLL for (int l = 0; l < LANES; l++)
                levels[row_half][l] = quick_levels(w.of[l], group, row_half, table);
            QGEN_UNROLL for (int part = 0; part < OWN_PARTS; part++)
                scales[row_half][part] = w.scale(group, row_half, part) * LEVEL_UNIT;
        }
        QGEN_INNER for (uint n = 0; n < TOKENS; n++) {
            const float x_scale = asfloat(piece(panel, n, 0, SCALES_PIECE + group / 4)[group % 4]);
            QGEN_INNER for (int part = 0; part < OWN_PARTS; part++) {
                float2 dots = 0;
                QGEN_INNER for (int l = part * (LANES / OWN_PARTS); l < (part + 1) * (LANES / OWN_PARTS); l++) {
                    const Eight x = from_halves(piece(panel, n, thread_index() % SHARERS * LANES, 4 * group + l));
                    dots = float2(add_products(levels[0][l], x, dots.x), add_products(levels[1][l], x, dots.y));
                }
                QGEN_INNER for (int row_half = 0; row_half < 2; row_half++)
                    of[n][row_half] = fma(dots[row_half] * x_scale, scales[row_half][part], of[n][row_half]);
            }
        }
    }

    [mutating] QGEN_DEVICE void add_pair(Lanes w, uint panel, int pair, Table table) {
        QGEN_UNROLL for (int i = 0; i < 2; i++) add_group(w, panel, 2 * pair + i, table);
    }
#else
    // Two 32-groups. Unit u is [half][group of the pair].
    [mutating] QGEN_DEVICE void add_pair(Lanes w, uint panel, int pair, Table table) {
        uint2 levels[4][LANES];
        float scales[4][OWN_PARTS];
        QGEN_UNROLL for (int u = 0; u < 4; u++) {
            QGEN_UNROLL for (int l = 0; l < LANES; l++)
                levels[u][l] = F.levels(w.of[l], 2 * pair + u % 2, u / 2, table);
            QGEN_UNROLL for (int part = 0; part < OWN_PARTS; part++)
                scales[u][part] = w.scale(2 * pair + u % 2, u / 2, part);
        }
        QGEN_INNER for (uint n = 0; n < TOKENS; n++) {
            uint4 x[LANES];
            QGEN_INNER for (int l = 0; l < LANES; l++)
                x[l] = piece(panel, n, thread_index() % SHARERS * LANES, 4 * pair + l);
            const float4 x_scales = asfloat(piece(panel, n, 0, SCALES_PIECE + pair / 2));
            QGEN_INNER for (int u = 0; u < 4; u++)
                QGEN_INNER for (int part = 0; part < OWN_PARTS; part++) {
                    int dot = 0;
                    QGEN_INNER for (int i = 0; i < LANES / OWN_PARTS; i++) {
                        const int l = part * (LANES / OWN_PARTS) + i;
                        const uint2 own = u % 2 != 0 ? x[l].zw : x[l].xy;
                        dot = dot_signed(levels[u][l].y, own.y, dot_signed(levels[u][l].x, own.x, dot));
                    }
                    of[n][u / 2] = fma(float(dot) * x_scales[pair % 2 * 2 + u % 2], scales[u][part], of[n][u / 2]);
                }
        }
    }
#endif

    // Each lane adds the offsets that it stores, two slots at a time, times the sums of the activations under them.
    [mutating] QGEN_DEVICE void add_offsets(Lanes w, uint panel, int l, int first_slot) {
        const uint t = thread_index() % SHARERS * LANES + l;
        float offsets[4];
        QGEN_UNROLL for (int u = 0; u < 4; u++) {
            const float offset = F.offset(w.of[l], first_slot + u % 2, u / 2) * F.MULTIPLIER;
            offsets[u] =
                w.share * (F.SIGNED ? offset : fma(128.0, F.scale(w.of[l], first_slot + u % 2, u / 2), offset));
        }
        QGEN_INNER for (uint n = 0; n < TOKENS; n++) {
            const float4 v = asfloat(piece(panel, n, PARTS == 1 ? t : t % 2, SUMS_PIECE + first_slot));
            const float2 x_sums = PARTS == 1 ? v.xz + v.yw : t < 2 ? v.xz : v.yw;
            QGEN_INNER for (int u = 0; u < 4; u++) of[n][u / 2] = fma(offsets[u], x_sums[u % 2], of[n][u / 2]);
        }
    }

    [mutating] QGEN_DEVICE void add_panel(Lanes w, uint panel, Table table) {
        QGEN_UNROLL for (int pair = 0; pair < 4; pair++) add_pair(w, panel, pair, table);
        if (HAS_SUMS)
            QGEN_UNROLL for (int i = 0; i < LANES * PARTS; i++) add_offsets(w, panel, i / PARTS, 2 * (i % PARTS));
    }
};

// ---- The results. Those of TOKENS_A_ROUND tokens at a time meet in shared memory, as [token][team][row].

QGEN_DEVICE float sum_of_splits(uint expert, uint n, uint own_strip, uint row) {
    const uint first = (n * TEAMS + own_strip) * TILE_ROWS + row;
    float sum = 0;
    [unroll(4)] for (uint split = 0; split < p.splits.value; split++)
        sum += asfloat(shared_word(first + split * p.teams.value * TILE_ROWS));
    sum *= 1.0 / F.MULTIPLIER;
#if HALF_LEVELS  // only the row's gain tells of a level that is not finite
    if (isnan(asfloat(load4(row_scales_of(expert, workgroup().x * p.teams.value + own_strip, row) + 4))))
        sum = not_a_number();
#endif
    return F.HAS_ROW_FACTOR
               ? sum * asfloat(load4(row_scales_of(expert, workgroup().x * p.teams.value + own_strip, row)))
               : sum;
}

QGEN_DEVICE void finish_tile(Sums sums, TokenTile tile) {
    const uint thread = thread_index(), strips = p.teams.value, line = thread % TILE_ROWS;
    QGEN_INNER for (uint i = 0; i < 2 * TOKENS; i++)
        QGEN_UNROLL for (uint mask = 1; mask < SHARERS; mask *= 2)
            sums.of[i / 2][i % 2] += shuffle_xor(sums.of[i / 2][i % 2], mask);
    QGEN_ROLLED for (uint first = 0; first < tile.count; first += TOKENS_A_ROUND) {
        sync_threads();
        QGEN_INNER for (uint i = 0; i < 2 * TOKENS; i++) {
            const uint n = i / 2 % TOKENS_A_ROUND, row = i % 2 * 8 + thread % TEAM / SHARERS;
            if (i / 2 - n == first && thread % SHARERS == 0)
                put_word((n * TEAMS + thread / TEAM) * TILE_ROWS + row, asuint(sums.of[i / 2][i % 2]));
        }
        sync_threads();
        const uint count = min(TOKENS_A_ROUND, tile.count - first) * strips;
        QGEN_ROLLED for (uint i = thread / TILE_ROWS << gated(); i < count; i += THREADS / TILE_ROWS << gated()) {
            const uint n = divided(i, p.teams), own_strip = i - n * strips;
            const uint row = (workgroup().x * strips + own_strip >> gated()) * TILE_ROWS + line;
            if (row >= p.rows) continue;
            float2 both = float2(sum_of_splits(tile.expert, n, own_strip, line), 0);
            if (gated() != 0) both.y = sum_of_splits(tile.expert, n, own_strip + 1, line);
            finish(tile.expert, token_at(tile.first + first + n), row, both);
        }
    }
}

QGEN_DEVICE void finish_without_expert(uint token) {
    const uint rows = p.teams.value * TILE_ROWS >> gated(), first = workgroup().x * rows;
    for (uint row = first + thread_index(); row < min(first + rows, p.rows); row += THREADS)
        deliver(token, row, unrouted_value(token));
}

void mmvq() {
    static_assert(SHARED_PIECES >= STAGE_PIECES && 4 * SHARED_PIECES >= TOKENS_A_ROUND * TEAMS * TILE_ROWS,
                  "too little room");
    static_assert(SHARED_BYTES == STAGED_BYTES + 16 * SHARED_PIECES, "the planner has another size");
    const TokenTile tile = token_tile(workgroup().y);
    if (tile.count == 0) {
        if (p.routes_at == 0) finish_without_expert(tile.first);
        return;
    }
    // An idle team repeats the last split. All threads make the same turns, so that a driver need not bring them
    // together for each shuffle.
    const uint team = thread_index() / TEAM, splits = p.splits.value, split = min(divided(team, p.teams), splits - 1);
    const Address strip =
        tiles_of(tile.expert, (workgroup().x - divided(team, p.teams)) * p.teams.value + team, F.TILE_BYTES);
    Lanes next = {};
    next.load(strip, min(split, panels() - 1));
    Stages stages = {};
    stages.begin(tile);
    const Table table = stage_table();
    if (STAGED_COPIES != 0 && STAGED_PANELS == 0) sync_threads();

    Sums sums = {};
    QGEN_ROLLED for (uint first = 0; first < panels(); first += splits) {
        stages.reach(tile, first);
        Lanes w = next;
        w.share = float(first + split < panels());
        if (first + split + splits < panels()) next.load(strip, first + split + splits);
        sums.add_panel(w, min(first + split, panels() - 1) - stages.first, table);
    }
    finish_tile(sums, tile);
}
QGEN_SHADER(mmvq)
