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
    QGEN_DEVICE TileRing(uint8_t *memory, const Product &p, int expert, Range strips, Range blocks)
        : memory(memory), p(p), expert(expert), strips(strips), blocks(blocks) {
        start_batch();
        QGEN_UNROLL for (int i = 0; i < DEPTH; i++) advance(), request(i * STEP_BYTES);
    }

    // Moves the oldest step to registers and refills its slot. Past the warp's last strip, a tile holds stale bits.
    QGEN_DEVICE void take(typename F::Tile (&tiles)[STRIPS]) {
        advance();
        wait_for_copies<DEPTH - 1>();
        sync_warp();
        QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++)
            F::load(tiles[strip], memory + slot + strip * F::TILE_BYTES, lane_index());
        sync_warp();
        request(slot);
        slot = slot + STEP_BYTES == BYTES ? 0 : slot + STEP_BYTES;
    }

    QGEN_DEVICE bool has_requested_all() const { return strips.size() <= 0; }

  private:
    QGEN_DEVICE void start_batch() {
        blocks_left = blocks.size();
        QGEN_UNROLL for (int i = 0; i < STRIPS; i++) {
            const uint32_t tile = p.index_of(expert, strips.begin + i) * p.blocks() + blocks.begin;
            next[i] = p.matrix_of(strips.begin + i).tiles + (uint64_t(tile) * F::TILE_BYTES + 16 * lane_index());
        }
    }
    QGEN_DEVICE void advance() {
        if (blocks_left == 0) {
            strips.begin += STRIPS;
            if (strips.size() > 0) start_batch();
        }
    }

    QGEN_DEVICE void request(int to) {
        QGEN_UNROLL for (int strip = 0; strip < STRIPS; strip++) {
            QGEN_UNROLL for (int at = 0; at < F::TILE_BYTES; at += 512) {
                const bool inside = at + 512 <= F::TILE_BYTES || at + 16 * lane_index() < F::TILE_BYTES;
                if (strip < strips.size() && inside)
                    start_copy16(memory + to + strip * F::TILE_BYTES + at + 16 * lane_index(), next[strip] + at);
            }
            next[strip] += F::TILE_BYTES;
        }
        commit_copies();
        blocks_left--;
    }

    uint8_t *memory;
    const Product &p;
    const uint8_t *next[STRIPS];
    int expert;
    Range strips, blocks;  // the strips are those that are still to be requested
    int blocks_left, slot = 0;
};

}  // namespace qgen
