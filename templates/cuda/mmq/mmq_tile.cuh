// The part of the product that one thread block of an MMQ kernel computes, and how it is written out.
#pragma once
#include "epilogue.cuh"
#include "token_tiles.cuh"

namespace qgen {

// Thread blocks that run together share a few tiles of tokens and a few strips, so that L2 serves most of their reads.
struct GridPlace {
    static constexpr uint32_t BAND = 8;  // tiles of tokens
    int token_tile, split, strip_group;

    QGEN_DEVICE GridPlace(const Product &p, uint32_t place) {
        const uint32_t first = p.shares.quotient(place / BAND) * BAND, index = place - first * p.shares;
        const uint32_t width = smaller(BAND, p.token_tiles - first), share = index / width;
        token_tile = first + index % width, split = p.splits.remainder(share), strip_group = p.splits.quotient(share);
    }
};

template <int TOKENS, int STRIPS> struct OutputTile {
    static constexpr int ROWS = TILE_ROWS * STRIPS;
    static constexpr int PITCH = ROWS + 4;  // the four lanes of a quad then write to different banks
    static constexpr int BYTES = TOKENS * PITCH * sizeof(float);

    int first_strip, split;
    Range panels;
    TokenTile tokens;

    QGEN_DEVICE OutputTile(const Product &p, GridPlace place)
        : first_strip(place.strip_group * STRIPS),
          split(place.split),
          panels(Range{0, p.panels()}.part(split, p.splits)),
          tokens(p, place.token_tile) {}

    // Puts an mma's result, for one strip and 8 tokens, in shared memory as [token][row].
    QGEN_STATIC void stage(float *staged, int strip, int token, float4 c) {
        float *to = staged + (token + 2 * place_in_quad()) * PITCH + TILE_ROWS * strip + quad_index();
        to[0] = c.x, to[PITCH] = c.y, to[8] = c.z, to[PITCH + 8] = c.w;
    }

    // Writes the staged tile in whole lines: to y, or to this split's partial sums.
    QGEN_DEVICE void write(const Product &p, const float *staged) const {
        const int paired = p.splits > 1 ? 0 : p.gated();  // whether a thread takes the gate's rows with its own
        const int across = (threadIdx.x << paired) % (ROWS / 4) * 4 >> paired, line = (threadIdx.x << paired) / (ROWS / 4);
        const int lines = (blockDim.x << paired) / (ROWS / 4), strip = across / TILE_ROWS << paired;
        const int at = TILE_ROWS * strip + across % TILE_ROWS;
        const auto sums = [&](int n, int matrix) {
            return *reinterpret_cast<const float4 *>(staged + n * PITCH + at + TILE_ROWS * matrix);
        };
        if (first_strip + strip >= p.all_strips()) return;
        if (p.splits == 1) return finish_tokens(p, tokens, line, lines, TILE_ROWS * (first_strip >> paired) + across, sums);
        const int64_t all_rows = TILE_ROWS * p.all_strips();
        float *to = p.in_scratch<float>(p.partials_at) + (int64_t(split) * p.tokens + tokens.first) * all_rows +
                    TILE_ROWS * first_strip + at;
        QGEN_IN_FOURS for (int n = line; n < tokens.count; n += lines)
            *reinterpret_cast<float4 *>(to + n * all_rows) = sums(n, 0);
    }
};

}  // namespace qgen
