// Packed rows to tiles, and back, by a map that codegen/lowering/repack.py derives from the format.
// A thread block takes one period of one strip; a thread makes one byte for each of the eight quads.
#pragma once
#include "arguments.cuh"
#include "operators.cuh"

namespace qgen {

template <bool TO_TILES> QGEN_DEVICE void repack(const Repack &r) {
    const int strip = blockIdx.x / r.periods, period = blockIdx.x % r.periods;
    const int64_t row_bytes = int64_t(r.header_bytes) + r.body_bytes;
    const auto row_of = [&](MapPlace place, int quad) { return TILE_ROWS * strip + place.rows + quad; };
    const auto in_body = [&](MapPlace place) { return period * r.period_bytes + place.offset; };
    const auto in_strip = [&](MapPlace place) { return int64_t(period) * r.period_tile_bytes + place.offset; };
    const auto in_tiles = [&](MapPlace place, int quad) {
        return r.tiles + strip * r.strip_bytes + in_strip(place) + quad * place.rows;
    };
    // Padding repeats real rows and blocks: made-up bytes could decode to a scale that is huge, or not finite.
    const auto in_rows = [&](MapPlace place, int quad) {
        const int at = place.offset < 0 ? place.offset : in_body(place) % r.body_bytes;
        return r.packed + smaller(row_of(place, quad), r.rows - 1) * row_bytes + r.header_bytes + at;
    };
    wait_for_inputs();

    for (int i = threadIdx.x; i < r.output_count; i += blockDim.x) {
        const MapOutput output = r.outputs[i];
        if (TO_TILES ? in_strip(output.place) >= r.strip_bytes : in_body(output.place) >= r.body_bytes) continue;
        uint32_t bytes[8] = {};
        for (int n = output.first_term; n < output.end_term; n++) {
            const MapTerm term = r.terms[n];
            QGEN_UNROLL for (int quad = 0; quad < 8; quad++) {
                uint32_t byte = load1(TO_TILES ? in_rows(term.place, quad) : in_tiles(term.place, quad));
                if (term.power_of_three) byte = trit_in(byte, term.power_of_three);
                bytes[quad] ^= byte << 16 >> term.shift & term.mask;
            }
        }
        QGEN_UNROLL for (int quad = 0; quad < 8; quad++) {
            const uint32_t byte = bytes[quad] ^ output.inverted;
            if (TO_TILES)
                *in_tiles(output.place, quad) = uint8_t(byte);
            else if (row_of(output.place, quad) < r.rows)
                *in_rows(output.place, quad) = uint8_t(output.ternary ? to_base3(byte) : byte);
        }
    }
}

}  // namespace qgen
