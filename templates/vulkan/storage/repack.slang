// Packed rows to tiles, or back, by a map that codegen/lowering/repack.py derives from the format.
// A workgroup takes one period (x) of one strip (y). A thread makes one byte for each of the eight quads.
#pragma once
#include "arguments.slang"
#include "operators.slang"

QGEN_DEVICE int row_of(MapPlace place, int quad) { return TILE_ROWS * workgroup().y + place.rows + quad; }
QGEN_DEVICE int in_body(MapPlace place) { return workgroup().x * p.period_bytes + place.offset; }
QGEN_DEVICE int64_t in_strip(MapPlace place) { return int64_t(workgroup().x) * p.period_tile_bytes + place.offset; }

QGEN_DEVICE Address in_tiles(MapPlace place, int quad) {
    return p.tiles + workgroup().y * p.strip_bytes + in_strip(place) + quad * place.rows;
}

// Padding repeats real rows and blocks: made-up bytes could decode to a scale that is huge, or not finite.
QGEN_DEVICE Address in_rows(MapPlace place, int quad) {
    const int64_t at = place.offset < 0 ? place.offset : int(uint(in_body(place)) % uint(p.body_bytes));
    return p.packed + min(row_of(place, quad), p.rows - 1) * (int64_t(p.header_bytes) + p.body_bytes) +
           p.header_bytes + at;
}

void repack() {
    for (int i = thread_index(); i < p.output_count; i += THREADS) {
        const MapOutput output = ((MapOutput *)p.outputs)[i];
        if (TO_TILES != 0 ? in_strip(output.place) >= p.strip_bytes : in_body(output.place) >= p.body_bytes) continue;
        QGEN_INNER for (int quad = 0; quad < 8; quad++) {
            uint result = output.inverted;
            for (int n = output.first_term; n < output.end_term; n++) {
                const MapTerm term = ((MapTerm *)p.terms)[n];
                uint byte = load1(TO_TILES != 0 ? in_rows(term.place, quad) : in_tiles(term.place, quad));
                if (term.power_of_three != 0) byte = trit_in(byte, term.power_of_three);
                result ^= byte << 16 >> term.shift & term.mask;
            }
            if (TO_TILES != 0)
                store1(in_tiles(output.place, quad), result);
            else if (row_of(output.place, quad) < p.rows)
                store1(in_rows(output.place, quad), output.ternary != 0 ? to_base3(result) : result);
        }
    }
}
QGEN_SHADER(repack)
