// The kernels' arguments. runtime/arguments.py mirrors these structs.
#pragma once
#include "threads.cuh"

namespace qgen {

constexpr int TILE_ROWS = 16, TILE_COLUMNS = 256;

enum Type : int { FLOAT32, FLOAT16, BFLOAT16 };
enum Activation : int { UNGATED, SILU, GELU, GELU_TANH };

struct Matrix {
    const uint8_t *tiles;  // [experts][strips][blocks]: a strip is 16 rows, and a block 256 columns
    float2 *row_scales;    // for each row of each strip: the factor from its header, and its gain (row_gains.cuh)
};

// y = x @ W.T + bias, times activation(x @ gate.T + gate_bias) if it is gated.
// Every kernel of one product gets the same struct. With experts, each (token, id) pair counts as a token.
struct Product {
    Matrix weights, gate;
    const uint8_t *x;                 // [tokens / sharing][columns], each aligned to 16 bytes
    const uint8_t *ids;               // [tokens], or null: each token's expert, or its row in a look-up
    const uint8_t *bias, *gate_bias;  // [experts][rows], or null
    uint8_t *y;                       // [tokens][rows]
    uint8_t *scratch;                 // starts with the tokens as the kernel wants them
    int64_t x_stride;                 // bytes
    int64_t token_scales_at;          // in scratch: what undoes each token's scaling to f16
    int64_t partials_at;              // in scratch: [splits][tokens][16 * all_strips()]
    int64_t routes_at;                // in scratch, or 0: the tokens sorted by expert (token_tiles.cuh)
    int rows, columns, tokens, experts;
    Type type;  // of x, y and the biases
    Activation activation;
    int id_bytes;
    Divisor sharing;               // neighbouring tokens that have the same input
    Divisor splits;                // K is cut into so many parts: among warps in MMVQ, among thread blocks in MMQ
    Divisor shares;                // thread blocks for each tile of tokens
    Divisor teams;                 // MMVQ: a thread block's warps, over `splits`
    int tile_tokens, token_tiles;  // a thread block multiplies one tile of tokens
    int stages;                    // Hopper's MMQ: the pieces of a tile that fit in shared memory
    int early;                     // MMVQ: whether the next kernel may start at once, or only near the end

    QGEN_DEVICE int strips() const { return uint32_t(rows + TILE_ROWS - 1) / TILE_ROWS; }
    QGEN_DEVICE int blocks() const { return uint32_t(columns + TILE_COLUMNS - 1) / TILE_COLUMNS; }

    // A gated product is computed as one matrix whose strips come from `weights` and `gate` in turn.
    QGEN_DEVICE int gated() const { return activation != UNGATED; }
    QGEN_DEVICE int all_strips() const { return strips() << gated(); }
    QGEN_DEVICE const Matrix &matrix_of(int strip) const { return strip & gated() ? gate : weights; }
    QGEN_DEVICE uint32_t index_of(int expert, int strip) const { return expert * strips() + (strip >> gated()); }

    template <class T> QGEN_DEVICE T *in_scratch(int64_t at) const { return reinterpret_cast<T *>(scratch + at); }
};

struct MapPlace {
    int offset, rows;
};  // codegen/cuda/repack.py describes the maps
struct MapOutput {
    MapPlace place;
    int first_term, end_term, inverted, ternary;
};
struct MapTerm {
    MapPlace place;
    int power_of_three, shift, mask;
};

struct Repack {
    uint8_t *packed, *tiles;
    const MapOutput *outputs;
    const MapTerm *terms;
    int64_t strip_bytes;
    int output_count, rows, periods;
    int header_bytes, body_bytes;         // of a packed row
    int period_bytes, period_tile_bytes;  // of a period, in a packed row and as tiles
};

constexpr int MAX_DIMENSIONS = 8;

struct Gather {
    const uint8_t *from;
    uint8_t *to;
    int64_t count, shape[MAX_DIMENSIONS], strides[MAX_DIMENSIONS];
    int dimensions, item_bytes;
};

struct Span {
    const uint8_t *begin;
    uint32_t *sink;
    int64_t bytes;
};

}  // namespace qgen
