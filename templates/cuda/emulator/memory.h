// The memory that a launch may use, and the checks that it uses no other.
#pragma once
#include <stdlib.h>
#include <string.h>

#include "fibers.h"

namespace emulator {

constexpr int GUARD_BYTES = 1024;
constexpr unsigned char POISON = 0xff;  // a NaN in every float type

// It has GUARD_BYTES of poison on both sides.
struct Buffer {
    unsigned char *begin, *end;
    size_t is_awaited;  // whether the kernel before this one may still be using it
};

// runtime/cuda/emulator.py mirrors this struct.
struct Launch {
    void (*kernel)(const void *);
    const void *arguments;
    unsigned char *shared;  // for each thread block of a cluster, with GUARD_BYTES more than shared_bytes
    const Buffer *buffers;  // in the order of their addresses
    int buffer_count, grid, threads, cluster, shared_bytes, shared_pitch;
    char fault[256];
};

static Launch *launch;

static bool is_poison(const unsigned char *begin, size_t bytes) {
    return !bytes || (*begin == POISON && !memcmp(begin, begin + 1, bytes - 1));
}

// False if a guard was overwritten.
static bool restore_guards() {
    bool are_intact = true;
    for (const Buffer *buffer = launch->buffers; buffer < launch->buffers + launch->buffer_count; buffer++)
        for (unsigned char *guard : (unsigned char *[]){buffer->begin - GUARD_BYTES, buffer->end})
            if (!is_poison(guard, GUARD_BYTES)) are_intact = false, memset(guard, POISON, GUARD_BYTES);
    return are_intact;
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
        is_intact &= is_poison(begin, bytes);
        memcpy(begin, hidden + at, bytes);
    });
    free(hidden), hidden = nullptr;
    return is_intact;
}

static const Buffer &buffer_of(const void *pointer, size_t bytes) {
    const unsigned char *begin = static_cast<const unsigned char *>(pointer);
    const Buffer *buffer = launch->buffers;
    for (int count = launch->buffer_count; count > 1; count -= count / 2)
        buffer += buffer[count / 2].begin <= begin ? count / 2 : 0;
    if (!launch->buffer_count || begin < buffer->begin || begin + bytes > buffer->end)
        fault("a read outside every buffer");
    return *buffer;
}

static void *checked_shared(void *pointer, size_t bytes) {
    const unsigned char *begin = static_cast<unsigned char *>(pointer);
    if (size_t(pointer) % 16 || begin < shared || begin + bytes > shared + launch->shared_bytes)
        fault("a copy to a bad place in shared memory");
    return pointer;
}

}  // namespace emulator
