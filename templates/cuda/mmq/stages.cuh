// A ring of stages in shared memory, which one warp fills by bulk copies and several warps read.
// Each of those warps keeps its own place in the ring.
#pragma once
#include "threads.cuh"

namespace qgen {

struct StageBarriers {
    uint64_t full, empty;
};

template <int BYTES> class Stages {
  public:
    // There is one pair of barriers more than there are stages.
    QGEN_DEVICE Stages(uint8_t *memory, StageBarriers *barriers, int count)
        : memory(memory), barriers(barriers), count(count), previous(count) {}

    // One warp calls this, and a sync_threads() must follow.
    QGEN_DEVICE void init(int readers) const {
        if (lane_index() > count) return;
        init_barrier(&barriers[lane_index()].full), init_barrier(&barriers[lane_index()].empty, readers);
    }

    // Waits until the next stage is free. In one lane, `copy` then gets its memory and its barrier, and starts to copy
    // so many bytes.
    template <class Copy> QGEN_DEVICE void fill(uint32_t bytes, Copy copy) {
        wait_for_barrier(&barriers[stage].empty, parity ^ 1);
        if (is_chosen_lane())
            expect_bytes(&barriers[stage].full, bytes), copy(memory + stage * BYTES, &barriers[stage].full);
        sync_warp();
        advance();
    }

    // Waits until the next stage is full, and returns its offset.
    QGEN_DEVICE uint32_t wait() const {
        wait_for_barrier(&barriers[stage].full, parity);
        return stage * BYTES;
    }

    // Moves past that stage, and frees it.
    QGEN_DEVICE void leave() {
        release(stage);
        advance();
    }

    // Moves past that stage, which is still being read, and frees the one before. At first that is the spare barrier.
    QGEN_DEVICE void leave_previous() {
        release(previous);
        previous = stage;
        advance();
    }

  private:
    QGEN_DEVICE void advance() {
        if (++stage == count) stage = 0, parity ^= 1;
    }
    QGEN_DEVICE void release(int which) const {
        sync_warp();
        if (lane_index() == 0) arrive_at_barrier(&barriers[which].empty);
    }

    uint8_t *memory;
    StageBarriers *barriers;
    int count, previous, stage = 0, parity = 0;
};

}  // namespace qgen
