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

// A run of an input's chunks of 8 values. They wait in shared memory, through which far more loads can be in flight
// than through what is left of L1. Each thread copies and converts its own chunks, and then stores parts of its
// neighbours'. A narrow window keeps 16-bit values as they are, and so takes half the memory. It cannot change them.
template <bool HAS_NORM, bool IS_NARROW, int ROTATION = 1> class Window {
    static constexpr bool CHANGES = HAS_NORM || ROTATION > 1;
    static_assert(!CHANGES || !IS_NARROW);

  public:
    static constexpr int CHUNK_BYTES = IS_NARROW ? 16 : 32, PANEL_BYTES = PANEL_CHUNKS * CHUNK_BYTES;

    QGEN_DEVICE Window(uint8_t *shared, Range chunks) : slots(shared), chunks(chunks) {}

    QGEN_DEVICE void request(const Product &p, const uint8_t *input) const {
        const int bytes = IS_NARROW ? 2 : type_bytes(p.type);
        QGEN_ROLLED for (int n = threadIdx.x; n < chunks.size(); n += blockDim.x) {
            const int column = 8 * (chunks.begin + n);
            uint4 *to = slot<uint4>(n);
            if (column >= p.columns) to[0] = to[!IS_NARROW] = {};  // zeros cancel whatever pads the tile
            if (column < p.columns) start_copy16(to, input + column * bytes);
            if (column < p.columns && bytes == 4) start_copy16(to + 1, input + column * bytes + 16);
        }
        commit_copies();
    }

    // `sizes` collects the values' largest magnitude, and the input's squares. Unless the window is narrow, they become
    // float32, times any gains, and rotated.
    QGEN_DEVICE void convert(const Product &p, float2 &sizes) const {
        EightValues gains;
        if (HAS_NORM) load_gains(p, gains, threadIdx.x);
        wait_for_copies<0>();
        QGEN_ROLLED for (int n = threadIdx.x; n < chunks.size(); n += blockDim.x) {
            float v[8], factors[8];
            EightValues{slot<uint4>(n)[0], slot<uint4>(n)[!IS_NARROW]}.convert(type_of(p), v);
            if constexpr (HAS_NORM) {
                convert_gains(gains, p.type_of(p.norm_type), p.gain_offset, factors);
                load_gains(p, gains, n + blockDim.x);
                sizes.y += sum_of_squares(v);
                QGEN_UNROLL for (int i = 0; i < 8; i++) v[i] *= factors[i];
            }
            rotate<ROTATION>(v);
            QGEN_UNROLL for (int i = 0; i < 8; i++) sizes.x = larger_magnitude(sizes.x, v[i]);
            if (CHANGES || (!IS_NARROW && p.type != FLOAT32))
                slot<float4>(n)[0] = {v[0], v[1], v[2], v[3]}, slot<float4>(n)[1] = {v[4], v[5], v[6], v[7]};
        }
    }

    // A sync of the warp must come between this and convert().
    template <class Places> QGEN_DEVICE void store(const Product &p, const Places &places, float gain) const {
        QGEN_IN_TWOS for (int n = threadIdx.x; n < chunks.size(); n += blockDim.x) {
            uint32_t pairs[4];
            QGEN_UNROLL for (int i = 0; i < 4; i++) {
                const float2 v = IS_NARROW ? widen(p.type, slot<uint32_t>(n / 4 * 4 + i)[place_in_quad()])
                                           : slot<float2>(n / 4 * 4 + i)[place_in_quad()];
                pairs[i] = to_f16x2(v.x * gain, v.y * gain);
            }
            const uint32_t chunk = chunks.begin + n;
            uint4 *columns = p.in_scratch<uint4>(0) + int64_t(chunk / 8) * (8 * p.tile_tokens);
            const uint4 halves = {pairs[0], pairs[1], pairs[2], pairs[3]};
            places.each(p, [&](const Place &place) {
                columns[PANEL_CHUNKS * place.at + (8 * place.line + (chunk ^ place.line) % 8)] = halves;
            });
        }
    }

  private:
    QGEN_STATIC Type type_of(const Product &p) { return IS_NARROW && p.type != FLOAT16 ? BFLOAT16 : p.type; }

    // They are shuffled so that the quads read different banks.
    template <class T> QGEN_DEVICE T *slot(uint32_t n) const {
        return reinterpret_cast<T *>(slots + (n ^ n / (128 / CHUNK_BYTES) % 4) * CHUNK_BYTES);
    }

    QGEN_DEVICE void load_gains(const Product &p, EightValues &gains, int n) const {
        gains.load(p.type_of(p.norm_type), p.norm, 8 * (chunks.begin + n), smaller(8 * chunks.end, p.columns));
    }

    uint8_t *slots;
    Range chunks;
};

// Shared memory: a window of p.window panels, that of sizes_of_threads, then that of the places.
template <bool HAS_NORM, bool IS_NARROW, class Places, int ROTATION = 1> QGEN_DEVICE void prepare_f16(const Product &p) {
    using Own = Window<HAS_NORM, IS_NARROW, ROTATION>;
    let_next_kernel_start();
    const int split = p.splits.remainder(blockIdx.x), step = PANEL_CHUNKS * p.window;
    const Range panels = Range{0, p.panels()}.part(split, p.splits);
    float2 *warp_sizes = reinterpret_cast<float2 *>(shared_memory() + p.window * Own::PANEL_BYTES);
    const Places places(p, p.splits.quotient(blockIdx.x), reinterpret_cast<uint8_t *>(warp_sizes + 32));
    const uint8_t *input = input_of(p, places.first_token);
    const int bytes = type_bytes(p.type), begin = TILE_COLUMNS * panels.begin;
    const int end = smaller(TILE_COLUMNS * panels.end, p.columns);
    prefetch_all_to_l2(input + begin * bytes, (end - begin) * bytes);
    if (HAS_NORM) prefetch_gains(p);
    wait_for_inputs();

    // As a rule there is one window. If there are more, all but the last are read twice.
    const int first = PANEL_CHUNKS * panels.begin, last = PANEL_CHUNKS * panels.end;
    const auto window_at = [&](int chunk) { return Own(shared_memory(), {chunk, smaller(chunk + step, last)}); };
    float2 sizes = {}, unused = {};
    int at = first;
    window_at(at).request(p, input);
    places.find(p);
    QGEN_ROLLED for (;; window_at(at += step).request(p, input)) {
        window_at(at).convert(p, sizes);
        if (at + step >= last) break;
    }
    sizes = sizes_of_threads<HAS_NORM>(sizes, warp_sizes);

    const float gain = gain_for(sizes.x);
    QGEN_ROLLED for (;;) {
        window_at(at).store(p, places, gain);
        if ((at -= step) < first) break;
        sync_warp();
        window_at(at).request(p, input), window_at(at).convert(p, unused);
        sync_warp();
    }
    const float2 own = {inverse_of_power(gain), sizes.y};
    if (threadIdx.x == 0) places.each(p, [&](const Place &place) { split_sizes(p, place.index)[split] = own; });
}

}  // namespace qgen
