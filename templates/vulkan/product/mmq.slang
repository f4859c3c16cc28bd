// Multiplies a tile (x) of TOKENS tokens by ROWS rows (y), over one split (z), on cooperative matrices. It leaves its
// sums to add_splits.slang. A subgroup makes OWN_ROWS x OWN_TOKENS of them.
//
// The work goes in steps of STEP 32-groups. While one step is multiplied, the next is put in the other side of shared
// memory. Weights pass through there too, unless the device has shown (fragments.slang) that its threads hold a matrix
// much as lanes hold a tile. ELEMENTS then has a nibble for each of a thread's elements: 4 * half + weight.
#pragma once
#define UNSIGNED_BYTES 1
#include "decoder.slang"
#include "product.slang"
#if FLOAT_LEVELS
#include "float_decode.slang"
#else
#include "f16_decode.slang"
#endif
#include "matrices.slang"
#include "token_tiles.slang"

static const uint DOWN = OWN_ROWS / MATRIX_M, ACROSS = OWN_TOKENS / MATRIX_N, STEPS = 8 / STEP;
static const uint PITCH = 4 * STEP + 1;  // of a row or a token, in 16 bytes; the last one parts them among the banks
static const uint STEP_PIECES = TOKENS * STEP * 4, COPIES = (STEP_PIECES + THREADS - 1) / THREADS;
groupshared uint4 tokens[2 * TOKENS * PITCH];
#if ELEMENTS
static const uint STRIPS = OWN_ROWS / TILE_ROWS;  // that a thread decodes
#else
static const uint STRIPS = 2 * ROWS / THREADS;
groupshared uint4 weights[2 * ROWS * PITCH];
#endif

QGEN_DEVICE uint own_row() { return subgroup_index() % (ROWS / OWN_ROWS) * OWN_ROWS; }
QGEN_DEVICE uint own_token() { return subgroup_index() / (ROWS / OWN_ROWS) * OWN_TOKENS; }
QGEN_DEVICE uint first_decoded_strip() { return ELEMENTS != 0 ? own_row() / TILE_ROWS : thread_index() / 32 * STRIPS; }

// One step of the tokens, on its way from the device's memory to shared memory.
struct TokenStep {
    uint4 pieces[COPIES];

    [mutating] QGEN_DEVICE void load(Address tile, uint step) {
        const Address from = tile + uint64_t(step) * (16 * STEP_PIECES) + 16 * (thread_index() % STEP_PIECES);
        QGEN_INNER for (uint i = 0; i < COPIES; i++) pieces[i] = load16(from + 16 * i * THREADS);
    }

    QGEN_DEVICE void store(uint side) {
        QGEN_INNER for (uint i = 0; i < COPIES; i++) {
            const uint n = i * THREADS + thread_index();
            if (STEP_PIECES >= THREADS || n < STEP_PIECES)
                tokens[(side * TOKENS + n / 4 % TOKENS) * PITCH + n / (4 * TOKENS) * 4 + n % 4] = pieces[i];
        }
    }
};

struct Sums {
    MatrixSums of[DOWN][ACROSS];

    // `piece` is where the matrices start within a step.
    [mutating] QGEN_DEVICE void add(MatrixA a[DOWN], uint side, uint piece) {
        QGEN_INNER for (uint j = 0; j < ACROSS; j++) {
            const uint at = (side * TOKENS + own_token() + j * MATRIX_N) * PITCH + piece;
            const MatrixB b = MatrixB.Load<CoopMatMatrixLayout.ColumnMajor>(tokens, at, PITCH);
            QGEN_INNER for (uint i = 0; i < DOWN; i++) of[i][j] = coopMatMulAdd<float, false>(a[i], b, of[i][j]);
        }
    }

    // Every thread of the workgroup must call it.
    [mutating] QGEN_DEVICE void add_step(HalfTile w[STRIPS], int step, Table table) {
        const uint side = step % 2;
        half2 words[STEP][STRIPS][2][4];
        MatrixA a[DOWN];
        QGEN_UNROLL for (int group = 0; group < STEP; group++)
            QGEN_UNROLL for (int i = 0; i < STRIPS; i++) w[i].decode(STEP * step + group, table, words[group][i]);
#if ELEMENTS
        sync_threads();
        QGEN_INNER for (int k = 0; k < 2 * STEP; k++) {
            QGEN_INNER for (int i = 0; i < DOWN; i++) {
                MatrixA own = MatrixA(half(0));
                QGEN_UNROLL for (int element = 0; element < 8; element++) {
                    const uint source = ELEMENTS >> 4 * element & 7;
                    own[element] = words[k / 2][i][source / 4][k % 2 * 2 + source / 2 % 2][source % 2];
                }
                a[i] = own;
            }
            add(a, side, 2 * k);
        }
#else
        QGEN_INNER for (int n = 0; n < STEP * STRIPS * 2; n++) {
            const half2 own[4] = words[n / (2 * STRIPS)][n / 2 % STRIPS][n % 2];
            const uint row = TILE_ROWS * first_decoded_strip() + n % (2 * STRIPS) * 8 + thread_index() % 32 / 4;
            weights[(side * ROWS + row) * PITCH + n / (2 * STRIPS) * 4 + thread_index() % 4] =
                uint4(bit_cast<uint>(own[0]), bit_cast<uint>(own[1]), bit_cast<uint>(own[2]), bit_cast<uint>(own[3]));
        }
        sync_threads();
        QGEN_INNER for (uint piece = 0; piece < 4 * STEP; piece += MATRIX_K / 8) {
            QGEN_INNER for (uint i = 0; i < DOWN; i++)
                a[i] = MatrixA.Load<CoopMatMatrixLayout.RowMajor>(
                    weights, (side * ROWS + own_row() + i * MATRIX_M) * PITCH + piece, PITCH);
            add(a, side, piece);
        }
#endif
    }

    QGEN_DEVICE void store(uint split, uint first_place) {
        const uint rows = TILE_ROWS * all_strips();
        QGEN_INNER for (uint i = 0; i < DOWN; i++) {
            const uint row = workgroup().y * ROWS + own_row() + i * MATRIX_M;
            if (row < rows)
                QGEN_INNER for (uint j = 0; j < ACROSS; j++) {
                    const Address to = partials_of(split, first_place + own_token() + j * MATRIX_N) + 4 * row;
                    of[i][j].Store<CoopMatMatrixLayout.ColumnMajor>((float *)to, 0, rows);
                }
        }
    }
};

void mmq() {
    static_assert(SHARED_BYTES == STAGED_BYTES + 2 * 16 * PITCH * (ELEMENTS != 0 ? TOKENS : TOKENS + ROWS),
                  "the planner has another size");
    const TokenTile tile = token_tile(workgroup().x);
    if (tile.count == 0) return;
    const uint split = workgroup().z, lane = thread_index() % 32,
               strip = workgroup().y * (ROWS / TILE_ROWS) + first_decoded_strip();
    const uint first = split * panels() / p.splits.value, end = (split + 1) * panels() / p.splits.value;
    const Address tile_tokens = p.scratch + uint64_t(tile.first) * panels() * (2 * TILE_COLUMNS);

    Address starts[STRIPS];
    float2 gains[STRIPS];
    F.Tile next[STRIPS] = {};
    QGEN_UNROLL for (int i = 0; i < STRIPS; i++) {
        starts[i] = tiles_of(tile.expert, strip + i, F.TILE_BYTES);
        F.load(next[i], starts[i] + first * F.TILE_BYTES, lane);
        const Address scales = row_scales_of(tile.expert, strip + i, lane / 4);
        gains[i] = asfloat(uint2(load4(scales + 4), load4(scales + 8 * 8 + 4)));
    }
    TokenStep x = {};
    x.load(tile_tokens, first * STEPS);
    const Table table = stage_table();
    sync_threads();

    Sums sums;
    QGEN_INNER for (uint n = 0; n < DOWN * ACROSS; n++) sums.of[n / ACROSS][n % ACROSS] = MatrixSums(0.0);
    QGEN_ROLLED for (uint panel = first; panel < end; panel++) {
        HalfTile w[STRIPS] = {};
        QGEN_UNROLL for (int i = 0; i < STRIPS; i++) {
            w[i].take(next[i], gains[i]);
            F.load(next[i], starts[i] + min(panel + 1, end - 1) * F.TILE_BYTES, lane);
        }
        QGEN_UNROLL for (int step = 0; step < STEPS; step++) {
            x.store(step % 2);
            x.load(tile_tokens, min(panel * STEPS + step + 1, end * STEPS - 1));
            sums.add_step(w, step, table);
        }
    }
    sums.store(split, tile.first);
}
QGEN_SHADER(mmq)
