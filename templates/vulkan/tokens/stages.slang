// Where mmvq.slang finds its tokens' records. They pass through shared memory in stages of STAGED_PANELS panels, and
// each stage is fetched into registers while the one before it is multiplied. With ROUNDS, the workgroup makes the
// records from x itself. With no STAGED_PANELS, they are read where prepare_panels.slang has left them.
#pragma once
#include "records.slang"
#include "token_tiles.slang"
#if HADAMARD
#include "rotation.slang"
#endif

static const uint PIECES = HAS_SUMS ? RECORD_PIECES : SUMS_PIECE, STAGE_PIECES = STAGED_PANELS * TOKENS * PIECES;
groupshared uint4 shared_pieces[SHARED_PIECES];  // the results pass through it too

QGEN_DEVICE void put_word(uint word, uint value) { shared_pieces[word / 4][word % 4] = value; }
QGEN_DEVICE uint shared_word(uint word) { return shared_pieces[word / 4][word % 4]; }

// A piece of token n's record. `own` is the part of its index that differs between threads.
QGEN_DEVICE uint4 piece(uint panel, uint n, uint own, uint index) {
#if STAGED_PANELS
    return shared_pieces[panel * TOKENS * PIECES + own + (n * PIECES + index)];
#else
    return load16(record_of(workgroup().y, panel) + 16 * own + uint64_t(16 * (n * RECORD_PIECES + index)));
#endif
}

#if ROUNDS
struct Stage {
    static const uint CHUNKS = 32 * STAGED_PANELS, TURNS = (TOKENS * CHUNKS + THREADS - 1) / THREADS;
    RawEight values[TURNS];

    [mutating] QGEN_DEVICE void fetch(TokenTile tile, uint first_panel) {
        QGEN_INNER for (uint turn = 0; turn < TURNS; turn++) {
            const uint i = turn * THREADS + thread_index();
            values[turn].load(p.type, input_of(tile.first + min(i / CHUNKS, tile.count - 1)),
                              32 * first_panel + i % CHUNKS);
        }
    }

    QGEN_DEVICE void put(TokenTile tile, uint first_panel) {
        QGEN_INNER for (uint turn = 0; turn < TURNS; turn++) {
            const uint i = turn * THREADS + thread_index(), chunk = i % CHUNKS;
            const uint record = 4 * PIECES * (chunk / 32 * TOKENS + i / CHUNKS);
            const Eight raw = values[turn].convert(p.type, 32 * first_panel + chunk);
#if HADAMARD
            const Address input = input_of(tile.first + min(i / CHUNKS, tile.count - 1));
            const Rounded q = rounded(rotated(raw, input, 32 * first_panel + chunk, 1));
#else
            const Rounded q = rounded(raw);
#endif
            if (TOKENS * CHUNKS % THREADS != 0 && i >= TOKENS * CHUNKS) break;
            put_word(record + levels_word(chunk), q.levels.x);
            put_word(record + levels_word(chunk) + 1, q.levels.y);
#if FLOAT_LEVELS
            put_word(record + levels_word(chunk) + 2, q.levels.z);
            put_word(record + levels_word(chunk) + 3, q.levels.w);
#endif
            if (chunk % 4 == 0) put_word(record + scale_word(chunk), asuint(q.scale));
            if (HAS_SUMS && chunk % 2 == 0) put_word(record + sum_word(chunk), asuint(q.sum));
        }
    }
};
#elif STAGED_PANELS
struct Stage {
    static const uint TURNS = (STAGE_PIECES + THREADS - 1) / THREADS;
    uint4 pieces[TURNS];

    [mutating] QGEN_DEVICE void fetch(TokenTile tile, uint first_panel) {
        const Address from = record_of(workgroup().y, first_panel);
        const uint last = min(panels() - first_panel, STAGED_PANELS) * TOKENS * RECORD_PIECES - 1;
        QGEN_INNER for (uint turn = 0; turn < TURNS; turn++) {
            const uint i = turn * THREADS + thread_index();
            pieces[turn] = load16(from + 16 * min(i + i / PIECES * (RECORD_PIECES - PIECES), last));
        }
    }

    QGEN_DEVICE void put(TokenTile tile, uint first_panel) {
        QGEN_INNER for (uint turn = 0; turn < TURNS; turn++)
            if (turn * THREADS + thread_index() < STAGE_PIECES)
                shared_pieces[turn * THREADS + thread_index()] = pieces[turn];
    }
};
#endif

struct Stages {
    uint first, end;  // the panels in shared memory; `piece` counts them from the first
#if STAGED_PANELS
    Stage next;

    [mutating] QGEN_DEVICE void begin(TokenTile tile) { next.fetch(tile, 0); }

    // Makes sure of p.splits panels from this one on. Every thread of the workgroup must call it.
    [mutating] QGEN_DEVICE void reach(TokenTile tile, uint panel) {
        if (panel != end) return;
        first = panel;
        end = panel + divided(STAGED_PANELS, p.splits) * p.splits.value;
        if (first != 0) sync_threads();
        next.put(tile, first);
        if (end < panels()) next.fetch(tile, end);
        sync_threads();
    }
#else
    QGEN_DEVICE void begin(TokenTile tile) {}
    QGEN_DEVICE void reach(TokenTile tile, uint panel) {}
#endif
};
