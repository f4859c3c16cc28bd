// The kernels' arguments. runtime/arguments.py mirrors these structs.
#pragma once
#include "ptx.cuh"

namespace qgen {

constexpr int TILE_ROWS = 16, TILE_COLUMNS = 256;

enum Type : int { FLOAT32, FLOAT16, BFLOAT16 };

// y = x @ W.T. Every kernel of one product gets the same struct.
struct Product {
    const uint8_t *tiles;  // [strips][blocks]: a strip is 16 rows, and a block 256 columns
    float2 *row_scales;    // [16 * strips]: the factor from the row's header, and the row's gain (row_gains.cuh)
    const uint8_t *x;      // [tokens][columns], each token aligned to 16 bytes
    uint8_t *y;            // [tokens][rows]
    uint8_t *prepared;     // scratch: the tokens as the kernel wants them
    float *token_scales;   // scratch: what undoes each token's scaling to f16
    float *partials;       // scratch: [splits][tokens][16 * strips]
    int64_t x_stride;      // bytes
    int rows, columns, tokens;
    Type type;             // of x and y
    int splits;            // K is cut into so many parts: among a block's warps in MMVQ, among blocks in MMQ
    int tile_tokens;       // MMQ: the tokens of one block
    int stages;            // MMQ: the pieces of them that fit in shared memory
    int prefetch;          // MMVQ: the steps past its ring that a warp asks L2 to fetch

    QGEN_DEVICE int strips() const { return (rows + TILE_ROWS - 1) / TILE_ROWS; }
    QGEN_DEVICE int blocks() const { return (columns + TILE_COLUMNS - 1) / TILE_COLUMNS; }
};

struct MapPlace { int offset, rows; };  // codegen/cuda/repack.py describes the maps
struct MapOutput { MapPlace place; int first_term, end_term, inverted, ternary; };
struct MapTerm { MapPlace place; int power_of_three, shift, mask; };

struct Repack {
    uint8_t *packed, *tiles;
    const MapOutput *outputs;
    const MapTerm *terms;
    int64_t strip_bytes;
    int output_count, rows, periods;
    int header_bytes, body_bytes;              // of a packed row
    int period_bytes, period_tile_bytes;       // of a period, in a packed row and as tiles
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
