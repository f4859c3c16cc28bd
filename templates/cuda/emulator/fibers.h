// What a kernel sees of the emulator. Each CUDA thread is a fiber, which runs until it must meet other threads.
#pragma once

// These are defined in library.h, which is compiled once for all kernels.
#define QGEN_FROM_LIBRARY extern __attribute__((visibility("default")))

namespace emulator {

using size_t = decltype(sizeof 0);

enum Stop { RUNNING, WARP, BLOCK, FIRST, BARRIER, CLUSTER, DONE };

struct Index {
    unsigned x;
};

QGEN_FROM_LIBRARY Index thread_index, block_index, block_size, grid_size;
QGEN_FROM_LIBRARY unsigned char *shared;
QGEN_FROM_LIBRARY unsigned first_threads;  // that meet at the stop FIRST
QGEN_FROM_LIBRARY unsigned passes;  // over the lanes of any warp, so far

[[noreturn]] QGEN_FROM_LIBRARY void fault(const char *cause);
QGEN_FROM_LIBRARY void stop(Stop why);
QGEN_FROM_LIBRARY const void *checked_global(const void *pointer, size_t bytes, size_t alignment);

// Where the lanes of a warp put what they bring to a meeting. With two of these, a lane can run on to the next meeting.
template <class T> T &meeting_place() {
    static T places[2];
    return places[passes % 2];
}

// Every lane of the warp brings a value, and sees all 32.
template <class T> __attribute__((noinline)) const T *meet(T mine) {
    T *all = meeting_place<T[32]>();
    all[thread_index.x % 32] = mine;
    stop(WARP);
    return all;
}

}  // namespace emulator
