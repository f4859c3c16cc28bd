// Runs a CUDA grid on one host thread: one thread block, one warp and one lane at a time.
#pragma once
#include <stdio.h>
#include <ucontext.h>

#include "memory.h"

namespace emulator {

constexpr int MAX_THREADS = 1024;
constexpr int STACK_BYTES = (64 << 10) + 320;  // at a power of two, all would compete for the same places in a cache

// For __builtin_setjmp, which is several times as fast as the C library's. A function that jumps is marked `noipa`, or its
// callers would count on registers that another fiber changes.
using Registers = void *[5];

struct Copy {
    void *to;
    const void *from;
    int group;
};

struct Fiber {
    Registers registers;
    Stop stop;
    bool has_waited;  // for the kernel before this one
    const unsigned long long *barrier;
    unsigned parity;
    int copy_count, groups;
    Copy copies[256];  // asynchronous ones that have not landed
};

Index thread_index, block_index, block_size, grid_size;
unsigned char *shared;
unsigned passes;

static Fiber fibers[MAX_THREADS];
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
    thread_index.x = thread;
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// An mbarrier is emulated as the count of its finished phases, under the bytes that it still expects.
static bool can_run(const Fiber &f) { return f.stop <= WARP || (f.stop == BARRIER && *f.barrier % 2 != f.parity); }

static bool run_warp(unsigned first) {
    bool ran = false;
    for (; can_run(fibers[first]); ran = true) {
        run_lanes(first);
        for (unsigned lane = 0; lane < 32; lane++)
            if (fibers[first + lane].stop != fibers[first].stop) fault("the lanes of a warp went different ways");
    }
    return ran;
}

static void run_block() {
    memset(shared, POISON, launch->shared_bytes + GUARD_BYTES);
    for (unsigned i = 0; i < block_size.x; i++)
        fibers[i].stop = RUNNING, fibers[i].copy_count = 0, fibers[i].groups = 0, fibers[i].has_waited = false;
    for (;;) {
        bool ran = false;
        int stopped[DONE + 1] = {};
        for (unsigned first = 0; first < block_size.x; first += 32)
            ran |= run_warp(first), stopped[fibers[first].stop]++;
        if (stopped[BARRIER] && !ran) fault("deadlock on a barrier");
        if (stopped[BARRIER]) continue;
        if (!stopped[BLOCK]) break;
        for (unsigned i = 0; i < block_size.x; i++)
            if (fibers[i].stop == BLOCK) fibers[i].stop = RUNNING;
    }
    if (!is_poison(shared + launch->shared_bytes, GUARD_BYTES)) fault("a write past the end of shared memory");
}

__attribute__((noipa)) static void run_blocks() {
    for (; ready_fibers < block_size.x; ready_fibers++) create(ready_fibers);
    for (block_index.x = 0; block_index.x < grid_size.x; block_index.x++) run_block();
    if (hidden) fault("no thread called wait_for_inputs(), so the next kernel could overtake the one before");
}

extern "C" __attribute__((visibility("default"))) void qgen_run_grid(Launch *request) {
    launch = request, shared = launch->shared;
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
