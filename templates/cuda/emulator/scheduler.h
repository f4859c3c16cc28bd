// Runs a CUDA grid on one host thread: one cluster, one thread block, one warp and one lane at a time.
#pragma once
#include <stdio.h>
#include <ucontext.h>

#include "memory.h"

namespace emulator {

constexpr int MAX_THREADS = 4096;  // of a cluster
constexpr int STACK_BYTES = (64 << 10) + 320;  // at a power of two, all would compete for the same places in a cache

// For __builtin_setjmp, which is several times as fast as the C library's. A function that jumps is marked `noipa`, or
// its callers would count on registers that another fiber changes.
using Registers = void *[5];

struct Copy {
    void *to;
    const void *from;
    int group;
};

// An mbarrier. A phase ends when it has all its arrivals, and all the bytes that those announced.
struct Barrier {
    unsigned short phases;
    unsigned char arrivals, missing_arrivals;
    int missing_bytes;

    void count(int arrived, int announced_bytes) {
        missing_arrivals -= arrived, missing_bytes += announced_bytes;
        if (!missing_arrivals && !missing_bytes) phases++, missing_arrivals = arrivals;
    }
};

struct Fiber {
    Registers registers;
    Stop stop;
    bool has_waited;  // for the kernel before this one
    const Barrier *barrier;
    unsigned parity;
    unsigned arrivals;  // at the cluster's barrier
    int copy_count, groups;
    Copy copies[256];  // asynchronous ones that have not landed
};

Index thread_index, block_index, block_size, grid_size;
unsigned char *shared;
unsigned first_threads, passes;

static Fiber cluster_fibers[MAX_THREADS];
static Fiber *fibers;  // of the thread block that is running
static unsigned ready_fibers;  // so many wait in `run_fiber` for a kernel
static Registers scheduler, failure;

static Fiber &self() { return fibers[thread_index.x]; }

// GCC allows no __builtin_longjmp in a function that has a __builtin_setjmp.
[[noreturn]] __attribute__((noipa)) static void jump_to(Registers registers) { __builtin_longjmp(registers, 1); }

void fault(const char *cause) {
    snprintf(launch->fault, sizeof launch->fault, "%s (block %u, thread %u)", cause, block_index.x, thread_index.x);
    jump_to(failure);
}

// Each lane hands on to the next, and the last to the scheduler.
__attribute__((noipa)) void stop(Stop why) {
    self().stop = why;
    if (__builtin_setjmp(self().registers)) return;
    jump_to(thread_index.x % 32 == 31 ? scheduler : fibers[++thread_index.x].registers);
}

__attribute__((noipa)) static void run_lanes(unsigned first) {
    thread_index.x = first, passes++;
    if (!__builtin_setjmp(scheduler)) jump_to(self().registers);
}

static void run_fiber() {
    if (!__builtin_setjmp(self().registers)) jump_to(scheduler);
    for (;;) launch->kernel(launch->arguments), stop(DONE);
}

__attribute__((noipa)) static void create(unsigned thread) {
    alignas(64) static unsigned char stacks[MAX_THREADS][STACK_BYTES];
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[thread], 0, STACK_BYTES};
    makecontext(&context, run_fiber, 0);
    fibers = cluster_fibers, thread_index.x = thread;
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

static bool has_cluster_arrived(unsigned arrivals) {
    for (unsigned first = 0; first < launch->cluster * block_size.x; first += 32)
        if (cluster_fibers[first].stop != DONE && cluster_fibers[first].arrivals < arrivals) return false;
    return true;
}

static bool can_run(const Fiber &f) {
    if (f.stop == CLUSTER) return has_cluster_arrived(f.arrivals);
    return f.stop <= WARP || (f.stop == BARRIER && f.barrier->phases % 2 != f.parity);
}

static bool run_warp(unsigned first) {
    bool ran = false;
    for (; can_run(fibers[first]); ran = true) {
        run_lanes(first);
        for (unsigned lane = 0; lane < 32; lane++)
            if (fibers[first + lane].stop != fibers[first].stop) fault("the lanes of a warp went different ways");
    }
    return ran;
}

static unsigned char *shared_of(int rank) { return launch->shared + rank * launch->shared_pitch; }
static bool has_ended(int rank) { return cluster_fibers[rank * block_size.x].stop == DONE; }

static void release(Stop stop) {
    for (unsigned i = 0; i < block_size.x; i++)
        if (fibers[i].stop == stop) fibers[i].stop = RUNNING;
}

// Until it ends, or waits for its cluster. False if it could do nothing.
static bool run_block(int rank) {
    fibers = cluster_fibers + rank * block_size.x, shared = shared_of(rank);
    for (bool has_run = false;; has_run = true) {
        bool ran = false;
        unsigned stopped[DONE + 1] = {};  // threads
        for (unsigned first = 0; first < block_size.x; first += 32)
            ran |= run_warp(first), stopped[fibers[first].stop] += 32;
        if (stopped[FIRST] && stopped[FIRST] == first_threads)
            release(FIRST);
        else if (stopped[BLOCK] && stopped[BLOCK] + stopped[DONE] == block_size.x)
            release(BLOCK);
        else if (!ran)
            return has_run;
    }
}

static void run_cluster(unsigned first_block) {
    Fiber *const end = cluster_fibers + launch->cluster * block_size.x;
    for (int rank = 0; rank < launch->cluster; rank++)
        memset(shared_of(rank), POISON, launch->shared_bytes + GUARD_BYTES);
    for (Fiber *f = cluster_fibers; f < end; f++)
        f->stop = RUNNING, f->copy_count = 0, f->groups = 0, f->arrivals = 0, f->has_waited = false;
    for (bool ran = true; ran;) {
        ran = false;
        for (int rank = 0; rank < launch->cluster; rank++) block_index.x = first_block + rank, ran |= run_block(rank);
    }
    for (Fiber *f = cluster_fibers; f < end; f += 32)
        if (f->stop != DONE) fault("deadlock on a barrier");
    for (int rank = 0; rank < launch->cluster; rank++)
        if (!is_poison(shared_of(rank) + launch->shared_bytes, GUARD_BYTES))
            fault("a write past the end of shared memory");
}

__attribute__((noipa)) static void run_blocks() {
    if (launch->cluster * block_size.x > MAX_THREADS || grid_size.x % launch->cluster)
        fault("a cluster of a wrong size");
    for (; ready_fibers < launch->cluster * block_size.x; ready_fibers++) create(ready_fibers);
    for (unsigned first = 0; first < grid_size.x; first += launch->cluster) run_cluster(first);
    if (hidden) fault("no thread called wait_for_inputs(), so the next kernel could overtake the one before");
}

extern "C" __attribute__((visibility("default"))) void qgen_run_grid(Launch *request) {
    launch = request;
    block_size.x = launch->threads, grid_size.x = launch->grid;
    hide_inputs();
    if (__builtin_setjmp(failure))
        reveal_inputs(), ready_fibers = 0;
    else
        run_blocks();
    if (!restore_guards() && !*launch->fault) strcpy(launch->fault, "a write outside a buffer");
}

const void *checked_global(const void *pointer, size_t bytes, size_t alignment) {
    if (size_t(pointer) & (alignment - 1)) fault("a misaligned read");
    if (buffer_of(pointer, bytes).is_awaited && !self().has_waited) fault("a read before wait_for_inputs()");
    return pointer;
}

}  // namespace emulator
