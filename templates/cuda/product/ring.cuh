// A warp's ring of tiles in shared memory. One step is one panel of STRIPS strips. There are two kinds with one
// interface: the constructor starts to fill the ring, fill_up() must follow once, and take() moves the oldest step to
// registers. Weights never change, so the filling need not wait for the kernel before. Past the warp's last strip, a
// tile holds stale bits.
#pragma once
#include "arguments.cuh"

namespace qgen {

// From one tile of a ring to the next.
template <class F> constexpr int TILE_PITCH = (F::TILE_BYTES + LINE_BYTES - 1) / LINE_BYTES * LINE_BYTES;

// Where the tiles of each step lie. The warp visits its strips in batches, each from its first panel to its last.
template <class F, int STRIPS> class TileWalk {
  public:
    QGEN_DEVICE TileWalk(const Product &p, int expert, Range strips, Range panels, int lane_offset)
        : p(p), expert(expert), lane_offset(lane_offset), strips(strips), panels(panels) {
        start_batch();
    }

    // Calls `fetch` with the next step's tiles and their number, which is 0 or less after the last.
    template <class Fetch> QGEN_DEVICE void step(Fetch fetch) {
        fetch(next, strips.size());
        QGEN_UNROLL for (int i = 0; i < STRIPS; i++) next[i] += F::TILE_BYTES;
        panels_left--;
    }

    // Call before each step. It stands apart so that its branch does not cut the ring's loads off from their use.
    QGEN_DEVICE void turn() {
        if (panels_left) return;
        strips.begin += STRIPS;
        if (strips.size() > 0) start_batch();
    }

  private:
    QGEN_DEVICE void start_batch() {
        panels_left = panels.size();
        QGEN_UNROLL for (int i = 0; i < STRIPS; i++) {
            const uint32_t tile = p.index_of(expert, strips.begin + i) * p.panels() + panels.begin;
            next[i] = p.matrix_of(strips.begin + i).tiles + (uint64_t(tile) * F::TILE_BYTES + lane_offset);
        }
    }

    const Product &p;
    const uint8_t *next[STRIPS];
    int expert, lane_offset, panels_left;
    Range strips, panels;
};

// Each lane copies 16 bytes at a time. A slot is refilled as soon as it has been read.
template <class F, int STRIPS, int DEPTH> class LaneRing {
    static constexpr int AT_ONCE = DEPTH > 1 ? DEPTH - 1 : 1;  // the slots that do not wait for fill_up()

  public:
    static constexpr int STEP_BYTES = STRIPS * TILE_PITCH<F>, BYTES = DEPTH * STEP_BYTES;
    static constexpr bool WAITS_FOR_ALL_COPIES = DEPTH == 1;  // of start_copy16(), in take()

    QGEN_DEVICE LaneRing(uint8_t *memory, const Product &p, int expert, Range strips, Range panels)
        : memory(memory), walk(p, expert, strips, panels, 16 * lane_index()) {
        QGEN_UNROLL for (int i = 0; i < AT_ONCE; i++) walk.turn(), request(i * STEP_BYTES);
    }

    QGEN_DEVICE void fill_up() {
        QGEN_UNROLL for (int i = AT_ONCE; i < DEPTH; i++) walk.turn(), request(i * STEP_BYTES);
    }

    QGEN_DEVICE void take(typename F::Tile (&tiles)[STRIPS]) {
        walk.turn();
        wait_for_copies<DEPTH - 1>();
        sync_warp();
        QGEN_UNROLL for (int i = 0; i < STRIPS; i++) F::load(tiles[i], memory + slot + i * TILE_PITCH<F>, lane_index());
        sync_warp();
        request(slot);
        slot = slot + STEP_BYTES == BYTES ? 0 : slot + STEP_BYTES;
    }

  private:
    QGEN_DEVICE void request(int to) {
        walk.step([&](const uint8_t *const *from, int count) {
            QGEN_UNROLL for (int i = 0; i < STRIPS; i++)
                QGEN_UNROLL for (int at = 0; at < F::TILE_BYTES; at += 512) {
                    const bool inside = at + 512 <= F::TILE_BYTES || at + 16 * lane_index() < F::TILE_BYTES;
                    if (i < count && inside)
                        start_copy16(memory + to + i * TILE_PITCH<F> + at + 16 * lane_index(), from[i] + at);
                }
        });
        commit_copies();
    }

    uint8_t *memory;
    TileWalk<F, STRIPS> walk;
    int slot = 0;
};

// Hopper's copy engine brings whole tiles. That takes fewer instructions and registers, but a slot is refilled only one
// step after it was read: by then its values have been used, and no fence is needed.
template <class F, int STRIPS, int DEPTH> class BulkRing {
  public:
    static constexpr int STEP_BYTES = STRIPS * TILE_PITCH<F>, BYTES = DEPTH * STEP_BYTES + LINE_BYTES;
    static constexpr bool WAITS_FOR_ALL_COPIES = false;

    QGEN_DEVICE BulkRing(uint8_t *memory, const Product &p, int expert, Range strips, Range panels)
        : memory(memory),
          full(reinterpret_cast<uint64_t *>(memory + DEPTH * STEP_BYTES)),
          walk(p, expert, strips, panels, 0) {
        if (lane_index() < DEPTH) init_barrier(full + lane_index());
        sync_warp();
        QGEN_ROLLED for (int i = 0; i < DEPTH; i++) request(i);
    }

    QGEN_DEVICE void fill_up() {}

    QGEN_DEVICE void take(typename F::Tile (&tiles)[STRIPS]) {
        sync_warp();
        if (slot >= 0) request(slot);
        if (++slot == DEPTH) slot = 0, parity ^= 1;
        wait_for_barrier(full + slot, parity);
        QGEN_UNROLL for (int i = 0; i < STRIPS; i++)
            F::load(tiles[i], memory + slot * STEP_BYTES + i * TILE_PITCH<F>, lane_index());
    }

  private:
    QGEN_DEVICE void request(int to) {
        walk.turn();
        walk.step([&](const uint8_t *const *from, int count) {
            if (count <= 0 || !is_chosen_lane()) return;
            expect_bytes(full + to, smaller(count, STRIPS) * F::TILE_BYTES);
            QGEN_UNROLL for (int i = 0; i < STRIPS; i++)
                if (i < count)
                    start_bulk_copy(memory + to * STEP_BYTES + i * TILE_PITCH<F>, from[i], F::TILE_BYTES, full + to);
        });
    }

    uint8_t *memory;
    uint64_t *full;
    TileWalk<F, STRIPS> walk;
    int slot = -1, parity = 0;
};

}  // namespace qgen
