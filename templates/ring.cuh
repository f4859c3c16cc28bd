// A warp's ring of tiles in shared memory. One step is one block of STRIPS strips.
// The warp visits its strips in batches, and each batch from its first block to its last.
#pragma once
#include "arguments.cuh"
#include "threads.cuh"

namespace qgen {

template <class F, int STRIPS, int DEPTH> class TileRing {
  public:
    static constexpr int STEP_BYTES = STRIPS * F::TILE_BYTES, BYTES = DEPTH * STEP_BYTES;

    // Starts to fill the ring. Weights never change, so this need not wait for the kernel before.
    QGEN_DEVICE TileRing(uint8_t *memory, const Product &p, Range strips, Range blocks)
        : memory(memory), strip_bytes(int64_t(p.blocks()) * F::TILE_BYTES), blocks(blocks.size()),
          strips_left(blocks.size() ? strips.size() : 0), blocks_left(blocks.size()) {
        next = p.tiles + strips.begin * strip_bytes + int64_t(blocks.begin) * F::TILE_BYTES + 16 * lane_index();
        QGEN_UNROLL for (int i = 0; i < DEPTH; i++) request(i * STEP_BYTES);
    }

    // Asks L2 for the steps that follow the ring's, one for each lane.
    QGEN_DEVICE void prefetch(int steps) const {
        const int step = blocks - blocks_left + lane_index(), first = step / larger(blocks, 1) * STRIPS;
        const uint8_t *from = next - 16 * lane_index() + (step % larger(blocks, 1) - (blocks - blocks_left)) * F::TILE_BYTES;
        QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++)
            if (lane_index() < steps && first + strip < strips_left) prefetch_to_l2(from + (first + strip) * strip_bytes, F::TILE_BYTES);
    }

    // Moves the oldest step to registers and refills its slot. Past the warp's last strip, a tile holds stale bits.
    QGEN_DEVICE void take(typename F::Tile (&tiles)[STRIPS]) {
        wait_for_copies<DEPTH - 1>();
        sync_warp();
        QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++)
            F::load(tiles[strip], memory + slot + strip * F::TILE_BYTES, lane_index());
        sync_warp();
        request(slot);
        slot = slot + STEP_BYTES == BYTES ? 0 : slot + STEP_BYTES;
    }

  private:
    QGEN_DEVICE void request(int to) {
        QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) {
            const uint8_t *from = next + strip * strip_bytes;
            QGEN_UNROLL for (int at = 0; at < F::TILE_BYTES; at += 512) {
                const bool inside = at + 512 <= F::TILE_BYTES || at + 16 * lane_index() < F::TILE_BYTES;
                if (strip < strips_left && inside)
                    start_copy16(memory + to + strip * F::TILE_BYTES + at + 16 * lane_index(), from + at);
            }
        }
        commit_copies();
        next += F::TILE_BYTES;
        if (--blocks_left == 0) {
            next += STRIPS * strip_bytes - int64_t(blocks) * F::TILE_BYTES;
            blocks_left = blocks, strips_left -= STRIPS;
        }
    }

    uint8_t *memory;
    const uint8_t *next;
    int64_t strip_bytes;
    int blocks, strips_left, blocks_left, slot = 0;
};

}  // namespace qgen
