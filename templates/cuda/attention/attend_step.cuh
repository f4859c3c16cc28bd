// Attention for one new token of each sequence, whose key and value it also appends to the cache.
//
// A thread block takes ROWS query heads of one key head, as the rows of an mma. It and its fellow splits share out the
// tiles of positions among their warps, from the newest back, and each warp fetches its first before the wait for qkv.
// Warps are merged in shared memory. Splits are merged by the first of their cluster, or else by the last to end.
//
// Shared memory: the queries' tile, a tile with the new key and value, each warp's tiles and later its parts, and
// then, in a cluster, the splits' parts.
#pragma once
#include "attending.cuh"

namespace qgen {

// A part is one row's sums, followed by its peak and its total.
template <int SIZE, int ROWS> struct Parts {
    static constexpr int SUMS = 8 * HeadTile<SIZE>::UNITS, PITCH = SUMS + 4, FLOATS = ROWS * PITCH;

    struct Merged {
        float2 sums;
        float peak, total;
    };

    // Merges `count` sets of parts that lie `stride` floats apart. A thread takes two columns of a row at a time.
    template <class Use> QGEN_STATIC void merge(const float *parts, int count, int stride, Use use) {
        constexpr int AT_ONCE = 8;
        QGEN_ROLLED for (int i = threadIdx.x; i < ROWS * SIZE / 2; i += blockDim.x) {
            const int row = i / (SIZE / 2), column = i % (SIZE / 2) * 2;
            Merged all = {{}, NO_PEAK, 0};
            QGEN_ROLLED for (int first = 0; first < count; first += AT_ONCE) {
                float2 sums[AT_ONCE], ends[AT_ONCE];
                float peak = all.peak;
                QGEN_UNROLL for (int n = 0; n < AT_ONCE; n++) {
                    const float *part = parts + smaller(first + n, count - 1) * stride + row * PITCH;
                    sums[n] = *reinterpret_cast<const float2 *>(part + column);
                    ends[n] = *reinterpret_cast<const float2 *>(part + SUMS);
                }
                QGEN_UNROLL for (int n = 0; n < AT_ONCE; n++) peak = maximum(peak, ends[n].x);
                const float shrink = power_of_two(all.peak - peak);
                all = {{all.sums.x * shrink, all.sums.y * shrink}, peak, all.total * shrink};
                QGEN_UNROLL for (int n = 0; n < AT_ONCE; n++) {
                    const float weight = first + n < count ? power_of_two(ends[n].x - peak) : 0;
                    all.sums = {multiply_add(sums[n].x, weight, all.sums.x),
                                multiply_add(sums[n].y, weight, all.sums.y)};
                    all.total = multiply_add(ends[n].y, weight, all.total);
                }
            }
            use(row, column, all);
        }
    }

    QGEN_STATIC void store(float *parts, int row, int column, float2 pair) {
        if (row < ROWS) *reinterpret_cast<float2 *>(parts + row * PITCH + column) = pair;
    }

    QGEN_STATIC void store(float *parts, const Attending<SIZE, 1, 1> &warp) {
        const float2 totals = warp.totals(0);
        QGEN_UNROLL for (int unit = 0; unit < HeadTile<SIZE>::UNITS; unit++) {
            const float4 c = warp.sums[0][unit];
            store(parts, quad_index(), 8 * unit + 2 * place_in_quad(), {c.x, c.y});
            if (ROWS > 8) store(parts, quad_index() + 8, 8 * unit + 2 * place_in_quad(), {c.z, c.w});
        }
        if (place_in_quad() < 2)
            store(parts, quad_index() + 8 * place_in_quad(), SUMS,
                  place_in_quad() ? float2{warp.peaks[0].y, totals.y} : float2{warp.peaks[0].x, totals.x});
    }
};

template <int SIZE, int ROWS, int WARPS> struct StepMemory {
    static constexpr int TILE = HeadTile<SIZE>::BYTES, PARTS = Parts<SIZE, ROWS>::FLOATS * sizeof(float);
    static constexpr int WARP = 2 * TILE > PARTS ? 2 * TILE : PARTS, BYTES = 2 * TILE + WARPS * WARP;
};

template <int SIZE, int ROWS, int WARPS> QGEN_DEVICE void attend_step(const Attention &a) {
    using Tile = HeadTile<SIZE>;
    using Part = Parts<SIZE, ROWS>;
    using Memory = StepMemory<SIZE, ROWS, WARPS>;
    constexpr int JOBS = (ROWS + 2 + WARPS - 1) / WARPS;  // the heads that a warp finishes: queries, the key, the value
    let_next_kernel_start();
    if (a.in_cluster) arrive_in_cluster();

    const int warp = warp_index(), split = blockIdx.x % a.splits, group = blockIdx.x / a.splits;
    const int token = group / (a.heads / ROWS), first_head = group % (a.heads / ROWS) * ROWS;
    const int key_head = first_head / (a.heads / a.key_heads);
    const Sequence sequence = a.sequences[token];
    const int position = sequence.length, newest = position / TILE_PLACES;
    const int oldest = larger(position - a.window + 1, 0) / TILE_PLACES, step = WARPS * a.splits;
    uint8_t *queries = shared_memory(), *fresh = queries + Tile::BYTES, *warps = fresh + Tile::BYTES;
    uint8_t *own = warps + warp * Memory::WARP;
    const auto request = [&](int tile, bool values) {
        if (tile >= oldest)
            Tile::template request<32>(own + values * Tile::BYTES,
                                       Tile::in_cache(a, sequence, key_head, tile) + values * Tile::BYTES);
        commit_copies();
    };
    const int first_tile = newest - (warp * a.splits + split);
    request(first_tile, false), request(first_tile, true);

    // Only the first split needs the new key and value. Rows without a query stay as they are: they affect no other.
    const int jobs = split ? ROWS : ROWS + 2;
    Head<SIZE, 1> heads[JOBS];
    QGEN_UNROLL for (int i = 0; i < JOBS; i++) {
        const int job = smaller(warp + i * WARPS, jobs - 1);
        heads[i].describe(a, job < ROWS ? first_head + job : a.heads + (job - ROWS) * a.key_heads + key_head);
    }
    const Turns<SIZE, 1> turns(a, position);
    if (a.sinks) prefetch_to_l1(a.sinks + (first_head + threadIdx.x % ROWS) * type_bytes(a.vector_type));
    if (a.in_cluster) wait_for_cluster();  // all of its shared memory now exists
    wait_for_inputs();

    QGEN_UNROLL for (int i = 0; i < JOBS; i++) heads[i].fetch(a, token);
    QGEN_UNROLL for (int i = 0; i < JOBS; i++) {
        const int job = warp + i * WARPS;
        if (job >= jobs) break;
        heads[i].finish(a, turns);
        heads[i].store(a, job < ROWS ? queries : fresh, job < ROWS ? job : job - ROWS);
        if (job >= ROWS) heads[i].store(a, heads[i].tile_in_cache(a, sequence, position), position % TILE_PLACES);
    }
    sync_threads();

    Attending<SIZE, 1, 1> attending;
    QGEN_ROLLED for (int tile = first_tile; tile >= oldest; tile -= step) {
        const auto await = [&](bool values) {
            wait_for_copies<1>();
            sync_warp();
            if (tile != newest) return;
            if (lane_index() < Tile::UNITS)
                *reinterpret_cast<uint4 *>(own + values * Tile::BYTES +
                                           Tile::unit_at(lane_index(), position % TILE_PLACES)) =
                    *reinterpret_cast<const uint4 *>(fresh + Tile::unit_at(lane_index(), values));
            sync_warp();
        };
        await(false);
        attending.score(a, queries, own);
        sync_warp();
        request(tile - step, false);
        attending.mask(position - tile * TILE_PLACES, 0, a.window);
        await(true);
        attending.add(own + Tile::BYTES);
        sync_warp();
        request(tile - step, true);
    }
    Part::store(reinterpret_cast<float *>(own), attending);
    sync_threads();

    const auto write = [&](int row, int column, const typename Part::Merged &all) {
        const float inverse = inverse_of_total(a, all.total, all.peak, sink_of(a, first_head + row));
        store_two(a.type, a.y, (int64_t(token) * a.heads + first_head + row) * SIZE + column,
                  {all.sums.x * inverse, all.sums.y * inverse});
    };
    float *inbox = reinterpret_cast<float *>(shared_memory() + Memory::BYTES);
    float *splits = a.in_cluster ? in_cluster(inbox, 0)
                                 : reinterpret_cast<float *>(a.scratch) + int64_t(group) * a.splits * Part::FLOATS;
    Part::merge(reinterpret_cast<float *>(warps), WARPS, Memory::WARP / sizeof(float),
                [&](int row, int column, const typename Part::Merged &all) {
                    if (a.splits == 1) return write(row, column, all);
                    Part::store(splits + split * Part::FLOATS, row, column, all.sums);
                    if (column == 0) Part::store(splits + split * Part::FLOATS, row, Part::SUMS, {all.peak, all.total});
                });
    if (a.in_cluster) {
        arrive_in_cluster();
        if (split) return;
        wait_for_cluster();
        Part::merge(inbox, a.splits, Part::FLOATS, write);
    } else if (a.splits > 1 && is_last_to_arrive(a.counters + group, a.splits)) {
        Part::merge(splits, a.splits, Part::FLOATS, write);
    }
}

}  // namespace qgen
