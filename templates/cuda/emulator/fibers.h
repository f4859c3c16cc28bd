// Runs a CUDA grid on one host thread. Each CUDA thread is a fiber, which runs until it must meet other threads.
#pragma once
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

namespace emulator {

constexpr int MAX_THREADS = 1024, GUARD_BYTES = 1024;
constexpr unsigned char POISON = 0xff;  // a NaN in every float type

struct Buffer {
    unsigned char *begin, *end;
    size_t is_awaited;  // whether the kernel before this one may still be using it
};

// runtime/cuda/emulator.py mirrors this struct.
struct Launch {
    const void *arguments;
    unsigned char *stacks, *shared;  // `shared` has GUARD_BYTES more than shared_bytes
    const Buffer *buffers;
    int buffer_count, stack_bytes, grid, threads, shared_bytes;
    char fault[256];
};

enum Stop { RUNNING, WARP, BLOCK, BARRIER, DONE };

struct Copy {
    void *to;
    const void *from;
    int group;
};

struct Fiber {
    jmp_buf registers;
    Stop stop;
    bool has_waited;    // for the kernel before this one
    unsigned meetings;  // of its warp, so far
    const unsigned long long *barrier;
    unsigned parity;
    Copy copies[256];  // asynchronous ones that have not landed
    int copy_count, groups;
};

struct Index {
    unsigned x;
};

static Launch *launch;
static void (*kernel)(const void *);
static Fiber fibers[MAX_THREADS];
static Index thread_index, block_index, block_size, grid_size;
static jmp_buf scheduler, failure;

static Fiber &self() { return fibers[thread_index.x]; }

[[noreturn]] static void fault(const char *cause) {
    snprintf(launch->fault, sizeof launch->fault, "%s (block %u, thread %u)", cause, block_index.x, thread_index.x);
    _longjmp(failure, 1);
}

// Until a thread first waits for the kernel before, the awaited buffers hold poison, and their bytes are kept here.
static unsigned char *hidden;

template <class Visit> static void visit_awaited(Visit visit) {
    size_t at = 0;
    for (const Buffer *buffer = launch->buffers; buffer < launch->buffers + launch->buffer_count; buffer++)
        if (const size_t bytes = buffer->end - buffer->begin; buffer->is_awaited)
            visit(buffer->begin, bytes, at), at += bytes;
}

static void hide_inputs() {
    size_t total = 0;
    visit_awaited([&](unsigned char *, size_t bytes, size_t) { total += bytes; });
    hidden = static_cast<unsigned char *>(malloc(total + 1));
    visit_awaited([](unsigned char *begin, size_t bytes, size_t at) {
        memcpy(hidden + at, begin, bytes), memset(begin, POISON, bytes);
    });
}

// False if the poison was overwritten.
static bool reveal_inputs() {
    bool is_intact = true;
    if (!hidden) return is_intact;
    visit_awaited([&](unsigned char *begin, size_t bytes, size_t at) {
        is_intact &= !bytes || (*begin == POISON && !memcmp(begin, begin + 1, bytes - 1));
        memcpy(begin, hidden + at, bytes);
    });
    free(hidden), hidden = nullptr;
    return is_intact;
}

__attribute__((noinline)) static void stop(Stop why) {
    self().stop = why;
    if (!_setjmp(self().registers)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) static void resume(unsigned thread) {
    thread_index.x = thread;
    if (!_setjmp(scheduler)) _longjmp(self().registers, 1);
}

static void run_fiber() {
    for (;;) stop(DONE), kernel(launch->arguments);
}

__attribute__((noinline)) static void create(unsigned thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {launch->stacks + size_t(thread) * launch->stack_bytes, 0, size_t(launch->stack_bytes)};
    makecontext(&context, run_fiber, 0);
    thread_index.x = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

// An mbarrier is emulated as the count of its finished phases, under the bytes that it still expects.
static bool can_run(const Fiber &f) { return f.stop <= WARP || (f.stop == BARRIER && *f.barrier % 2 != f.parity); }

static bool run_warp(unsigned first) {
    bool ran = false;
    for (; can_run(fibers[first]); ran = true) {
        for (unsigned lane = 0; lane < 32; lane++) resume(first + lane);
        for (unsigned lane = 0; lane < 32; lane++)
            if (fibers[first + lane].stop != fibers[first].stop) fault("the lanes of a warp went different ways");
    }
    return ran;
}

static void run_block() {
    memset(launch->shared, POISON, launch->shared_bytes + GUARD_BYTES);
    for (unsigned i = 0; i < block_size.x; i++)
        fibers[i].stop = RUNNING, fibers[i].copy_count = 0, fibers[i].meetings = 0, fibers[i].has_waited = false;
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
    for (int i = 0; i < GUARD_BYTES; i++)
        if (launch->shared[launch->shared_bytes + i] != POISON) fault("a write past the end of shared memory");
}

static void run_grid(Launch *request, void (*entry)(const void *)) {
    launch = request, kernel = entry;
    block_size.x = launch->threads, grid_size.x = launch->grid;
    hide_inputs();
    if (_setjmp(failure)) return void(reveal_inputs());
    for (unsigned thread = 0; thread < block_size.x; thread++) create(thread);
    for (block_index.x = 0; block_index.x < grid_size.x; block_index.x++) run_block();
    if (hidden) fault("no thread called wait_for_inputs(), so the next kernel could overtake the one before");
}

static const Buffer &buffer_of(const void *pointer, size_t bytes) {
    static int last;
    const unsigned char *begin = static_cast<const unsigned char *>(pointer);
    for (int tries = 0; tries < launch->buffer_count; tries++, last++) {
        const Buffer &buffer = launch->buffers[last %= launch->buffer_count];
        if (begin >= buffer.begin && begin + bytes <= buffer.end) return buffer;
    }
    fault("a read outside every buffer");
}

static const void *checked_global(const void *pointer, size_t bytes, size_t alignment) {
    if (size_t(pointer) % alignment) fault("a misaligned read");
    if (buffer_of(pointer, bytes).is_awaited && !self().has_waited) fault("a read before wait_for_inputs()");
    return pointer;
}

static void *checked_shared(void *pointer, size_t bytes) {
    const unsigned char *begin = static_cast<unsigned char *>(pointer);
    if (size_t(pointer) % 16 || begin < launch->shared || begin + bytes > launch->shared + launch->shared_bytes)
        fault("a copy to a bad place in shared memory");
    return pointer;
}

// Every lane of the warp brings a value, and sees all 32. Two sets of places let a lane run on to the next meeting.
template <class T> static const T *meet(const T &mine) {
    static T places[2][MAX_THREADS];
    T *set = places[self().meetings++ % 2];
    set[thread_index.x] = mine;
    stop(WARP);
    return set + thread_index.x / 32 * 32;
}

}  // namespace emulator
