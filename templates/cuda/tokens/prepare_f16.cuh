// Lays tokens out for the f16 kernels, so that plain copies bring them in. A thread block takes one split of one input.
//
// A power of two brings that into f16's range. The result is [token tile][64 columns][token][128 bytes, swizzled],
// and each 32-group is permuted to the order in which lanes hold weights: chunk c has columns 8t + 2c and 8t + 2c + 1.
#pragma once
#include "halves.cuh"
#include "norm.cuh"
#include "places.cuh"
#include "row_gains.cuh"

namespace qgen {

constexpr int PANEL_CHUNKS = TILE_COLUMNS / 8;

// One panel of the tile of tokens that starts at this place.
QGEN_DEVICE uint8_t *prepared_f16(const Product &p, int first_place, int panel) {
    return p.scratch + (int64_t(first_place) * p.panels() + int64_t(p.tile_tokens) * panel) * (2 * TILE_COLUMNS);
}

// For each split of a token: what undoes its scaling, and for a norm, its sum of squares.
QGEN_DEVICE float2 *split_sizes(const Product &p, int place) {
    return p.in_scratch<float2>(p.token_scales_at) + int64_t(place) * p.splits;
}

// What a split's sums are multiplied by. A norm's division by the RMS is part of that.
QGEN_DEVICE float token_scale(const Product &p, int place, int split) {
    const float2 *sizes = split_sizes(p, place);
    const float undoing = as_float(load4(&sizes[split].x));
    if (!p.norm) return undoing;
    float squares = 0;
    QGEN_IN_FOURS for (int other = 0; other < p.splits; other++) squares += as_float(load4(&sizes[other].y));
    return undoing * inverse_rms(squares, p.columns, p.eps);
}

// The largest magnitude and the sum of squares, over the thread block. `all` has room for a pair from each warp.
template <bool HAS_NORM> QGEN_DEVICE float2 sizes_of_threads(float2 own, float2 *all) {
    const auto of_warp = [](float2 v) { return float2{peak_of_warp(v.x), HAS_NORM ? sum_of_warp(v.y) : 0}; };
    own = of_warp(own);
    if (lane_index() == 0) all[threadIdx.x / 32] = own;
    sync_threads();
    return of_warp(lane_index() < warp_count() ? all[lane_index()] : float2{});
}

QGEN_DEVICE bool has_one_window(const Product &p) { return p.window * p.splits >= p.panels(); }

// A split of an input, of which p.window panels at a time wait in shared memory. Far more loads can be in flight
// through that than through what is left of L1. The warps take the panels in turn. A lane copies and converts its own
// chunk of 8 values, and then stores parts of its quad's. A narrow window keeps 16-bit values as they are, and so takes
// half the memory. It cannot change them.
template <bool HAS_NORM, bool IS_NARROW, int ROTATION = 1> class Window {
    static constexpr bool CHANGES = HAS_NORM || ROTATION > 1;
    static_assert(!CHANGES || !IS_NARROW);

  public:
    static constexpr int CHUNK_BYTES = IS_NARROW ? 16 : 32, PANEL_BYTES = PANEL_CHUNKS * CHUNK_BYTES;

    // This comes before wait_for_inputs(), so that little arithmetic is left for afterwards.
    QGEN_DEVICE Window(const Product &p, const uint8_t *input, Range panels) {
        const int warp = warp_index(), lane = lane_index(), panel = panels.begin + warp;
        const int shuffling = lane / (128 / CHUNK_BYTES) % 4;  // so that the quads read different banks
        column = TILE_COLUMNS * panel + 8 * lane;
        values = worked_out(input + column * bytes(p));
        in_split = worked_out(uint32_t(panels.end - panel)), in_window = worked_out(uint32_t(p.window - warp));
        const uint32_t first = shared_address(shared_memory()) + warp * PANEL_BYTES;
        slot = worked_out(first + (lane ^ shuffling) * CHUNK_BYTES);
        piece = worked_out(first + (lane / 4 * 4 + shuffling) * CHUNK_BYTES + lane % 4 * PIECE_BYTES);
        chunk = worked_out(uint32_t((PANEL_CHUNKS * panel + lane / 8 * 8) * p.tile_tokens));
    }

    // In all of these, the window starts after so many panels of the split.
    QGEN_DEVICE void request(const Product &p, int start) const {
        each_panel(p, start, [&](int i) {
            uint4 *to = of_panel<uint4>(slot, i);
            const uint8_t *from = values + uint32_t(TILE_COLUMNS * (start + i) * bytes(p));
            const bool is_inside = p.columns % TILE_COLUMNS == 0 || column + TILE_COLUMNS * (start + i) < p.columns;
            if (!is_inside) to[0] = to[!IS_NARROW] = {};  // zeros cancel whatever pads the tile
            if (is_inside) start_copy16(to, from);
            if (is_inside && bytes(p) == 4) start_copy16(to + 1, from + 16);
        });
        commit_copies();
    }

    // `sizes` collects the values' largest magnitude, and the input's squares. Unless the window is narrow, they become
    // float32, times any gains, and rotated.
    QGEN_DEVICE void convert(const Product &p, int start, float2 &sizes) const {
        EightValues gains;
        if (HAS_NORM) load_gains(p, gains, start);
        wait_for_copies<0>();
        each_panel(p, start, [&](int i) {
            float v[8], factors[8];
            EightValues{of_panel<uint4>(slot, i)[0], of_panel<uint4>(slot, i)[!IS_NARROW]}.convert(type_of(p), v);
            if constexpr (HAS_NORM) {
                convert_gains(gains, p.type_of(p.norm_type), p.gain_offset, factors);
                load_gains(p, gains, start + i + warp_count());
                sizes.y += sum_of_squares(v);
                QGEN_UNROLL for (int n = 0; n < 8; n++) v[n] *= factors[n];
            }
            rotate<ROTATION>(v);
            QGEN_UNROLL for (int n = 0; n < 8; n++) sizes.x = larger_magnitude(sizes.x, v[n]);
            float4 *to = of_panel<float4>(slot, i);
            if (CHANGES || (!IS_NARROW && p.type != FLOAT32))
                to[0] = {v[0], v[1], v[2], v[3]}, to[1] = {v[4], v[5], v[6], v[7]};
        });
    }

    // A sync of the warp must come between this and convert().
    template <class Places>
    QGEN_DEVICE void store(const Product &p, int start, const Places &places, float gain) const {
        each_panel(p, start, [&](int i) {
            uint32_t pairs[4];
            QGEN_UNROLL for (int n = 0; n < 4; n++) {
                const uint32_t at = piece ^ n * CHUNK_BYTES;
                const float2 v = IS_NARROW ? widen(p.type, *of_panel<uint32_t>(at, i)) : *of_panel<float2>(at, i);
                pairs[n] = to_f16x2(v.x * gain, v.y * gain);
            }
            uint4 *columns = p.in_scratch<uint4>(0) + (chunk + PANEL_CHUNKS * (start + i) * p.tile_tokens);
            const uint4 halves = {pairs[0], pairs[1], pairs[2], pairs[3]};
            places.each(p, [&](const Place &place) {
                columns[PANEL_CHUNKS * place.at + (8 * place.line + (threadIdx.x ^ place.line) % 8)] = halves;
            });
        });
    }

  private:
    static constexpr int PIECE_BYTES = CHUNK_BYTES / 4;  // two values

    QGEN_STATIC Type type_of(const Product &p) { return IS_NARROW && p.type != FLOAT16 ? BFLOAT16 : p.type; }
    QGEN_STATIC int bytes(const Product &p) { return type_bytes(type_of(p)); }
    template <class T> QGEN_STATIC T *of_panel(uint32_t at, int i) { return in_shared<T>(at + i * PANEL_BYTES); }

    // `visit` gets each panel's distance from the warp's first in the window.
    template <class Visit> QGEN_DEVICE void each_panel(const Product &p, int start, Visit visit) const {
        const int end = has_one_window(p) ? in_split : smaller(in_window, in_split - start);
        QGEN_ROLLED for (int i = 0; i < end; i += warp_count()) visit(i);
    }

    QGEN_DEVICE void load_gains(const Product &p, EightValues &gains, int distance) const {
        const int at = column + TILE_COLUMNS * distance;
        const Type type = p.type_of(p.norm_type);
        gains.load(type, p.norm + at * type_bytes(type), distance < in_split && at < p.columns);
    }

    const uint8_t *values;
    int column, in_split, in_window;  // the lane's first, and the panels from that one on
    uint32_t slot, piece, chunk;      // its first in shared memory to fill and to store, and in a tile of tokens
};

// Shared memory: a window, that of sizes_of_threads, then that of the places.
template <bool HAS_NORM, bool IS_NARROW, class Places, int ROTATION = 1>
QGEN_DEVICE void prepare_f16(const Product &p) {
    using Own = Window<HAS_NORM, IS_NARROW, ROTATION>;
    let_next_kernel_start();
    const int split = p.splits.remainder(blockIdx.x);
    const Range panels = Range{0, p.panels()}.part(split, p.splits);
    float2 *warp_sizes = worked_out_shared(reinterpret_cast<float2 *>(shared_memory() + p.window * Own::PANEL_BYTES));
    const Places places(p, p.splits.quotient(blockIdx.x), reinterpret_cast<uint8_t *>(warp_sizes + 32));
    const uint8_t *input = input_of(p, places.first_token);
    const int bytes = type_bytes(p.type), begin = TILE_COLUMNS * panels.begin;
    const int end = smaller(TILE_COLUMNS * panels.end, p.columns);
    prefetch_all_to_l2(input + begin * bytes, (end - begin) * bytes);
    if (HAS_NORM) prefetch_gains(p);
    const Own window(p, input, panels);
    wait_when_ready();

    // If there are several windows, all but the last are read twice.
    float2 sizes = {}, unused = {};
    int start = 0;
    window.request(p, start);
    places.find(p);
    QGEN_ROLLED for (;; window.request(p, start += p.window)) {
        window.convert(p, start, sizes);
        if (has_one_window(p) || start + p.window >= panels.size()) break;
    }
    sizes = sizes_of_threads<HAS_NORM>(sizes, warp_sizes);

    const float gain = gain_for(sizes.x);
    QGEN_ROLLED for (;;) {
        window.store(p, start, places, gain);
        if ((start -= p.window) < 0) break;
        sync_warp();
        window.request(p, start), window.convert(p, start, unused);
        sync_warp();
    }
    const float2 own = {inverse_of_power(gain), sizes.y};
    if (threadIdx.x == 0) places.each(p, [&](const Place &place) { split_sizes(p, place.index)[split] = own; });
}

}  // namespace qgen
