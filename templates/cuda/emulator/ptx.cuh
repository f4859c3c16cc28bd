// The host's twin of ../ptx.cuh: the same functions, for g++, on the fibers of fibers.h.
#pragma once
#include "fibers.h"

#define QGEN_DEVICE inline
#define QGEN_STATIC static inline
#define QGEN_TABLE static const
#define QGEN_UNROLL
#define QGEN_IN_FOURS
#define QGEN_ROLLED
#define QGEN_RARELY(condition) (condition)
#define QGEN_KERNEL(name, Arguments, limit) \
    extern "C" __attribute__((visibility("default"))) void name(const Arguments &arguments)

#define threadIdx emulator::thread_index
#define blockIdx emulator::block_index
#define blockDim emulator::block_size
#define gridDim emulator::grid_size

extern "C" int printf(const char *, ...);  // CUDA has it built in

namespace qgen {

using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;

struct uint2 {
    uint32_t x, y;
};
struct uint4 {
    uint32_t x, y, z, w;
};
struct int4 {
    int x, y, z, w;
};
struct float2 {
    float x, y;
};
struct float4 {
    float x, y, z, w;
};

// ---- Bits and numbers

inline float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t as_bits(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float magnitude(float value) { return __builtin_fabsf(value); }
inline uint32_t funnel_right(uint32_t low, uint32_t high, int shift) {
    return uint32_t((uint64_t(high) << 32 | low) >> shift);
}

QGEN_FROM_LIBRARY uint32_t prmt(uint32_t a, uint32_t b, uint32_t selector);
QGEN_FROM_LIBRARY uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t sum);
inline uint32_t high_half(uint32_t word) { return word >> 16; }
inline uint32_t kept_in_register(uint32_t constant) { return constant; }
QGEN_FROM_LIBRARY void assume(bool is_true);
inline int signed_bytesum(uint32_t word, int sum) {
    return int(dot_bytes(word ^ 0x80808080, 0x01010101, sum - 4 * 128));
}
inline float reciprocal(float value) { return 1 / value; }
inline float inverse_root(float value) { return 1 / __builtin_sqrtf(value); }
inline float exponential(float value) { return __builtin_expf(value); }
inline float logarithm(float value) { return __builtin_logf(value); }
inline float power_of_two(float value) { return __builtin_exp2f(value); }
inline float2 cosine_and_sine(float angle) { return {__builtin_cosf(angle), __builtin_sinf(angle)}; }
inline float nearest_whole(float value) { return __builtin_rintf(value); }
inline float maximum(float a, float b) { return __builtin_fmaxf(a, b); }
inline float error_function(float value) { return __builtin_erff(value); }
inline float larger_magnitude(float a, float b) {
    return as_bits(magnitude(a)) > as_bits(magnitude(b)) ? magnitude(a) : magnitude(b);
}

// ---- 16-bit floats

QGEN_FROM_LIBRARY float from_f16(uint32_t bits);
QGEN_FROM_LIBRARY uint32_t to_f16x2(float low, float high);
QGEN_FROM_LIBRARY uint32_t to_bf16x2(float low, float high);
QGEN_FROM_LIBRARY uint32_t multiply_add_f16x2(uint32_t a, uint32_t b, uint32_t c);
inline uint32_t twice(uint32_t pair, int half) { return (pair >> 16 * half & 0xffff) * 0x10001; }

// ---- Warps and thread blocks

inline void sync_warp() { emulator::stop(emulator::WARP); }
inline void sync_threads() { emulator::stop(emulator::BLOCK); }
template <int THREADS> void sync_first() { emulator::first_threads = THREADS, emulator::stop(emulator::FIRST); }
template <class T> T shuffle(T value, int lane) { return emulator::meet(value)[lane % 32]; }
template <class T> T shuffle_in_quad(T value, int lane) { return shuffle(value, (threadIdx.x & 28) + lane % 4); }
template <class T> T shuffle_xor(T value, int mask) { return shuffle(value, threadIdx.x % 32 ^ mask); }
inline int take_number(int *counter) { return (*counter)++; }
QGEN_FROM_LIBRARY uint32_t largest_of_warp(uint32_t value);
QGEN_FROM_LIBRARY int total_of_warp(int value);
inline void add_to(uint32_t *counter, uint32_t amount) { *counter += amount; }
inline bool is_last_to_arrive(uint32_t *counter, uint32_t count) {
    sync_threads();
    if (threadIdx.x == 0) *counter = *counter >= count - 1 ? 0 : *counter + 1;
    sync_threads();
    return *counter == 0;
}
QGEN_FROM_LIBRARY void arrive_in_cluster();
QGEN_FROM_LIBRARY void wait_for_cluster();
QGEN_FROM_LIBRARY float *in_cluster(float *shared, int rank);
inline void arrive_in_cluster_unordered() { arrive_in_cluster(); }
inline void offer_shared_memory() { arrive_in_cluster(); }
inline uint8_t *shared_memory() { return emulator::shared; }
inline uint32_t shared_address(const void *pointer) { return static_cast<const uint8_t *>(pointer) - shared_memory(); }
template <class T> T *in_shared(uint32_t address) { return reinterpret_cast<T *>(shared_memory() + address); }
inline void let_next_kernel_start() {}
QGEN_FROM_LIBRARY void wait_for_inputs();
inline void wait_when_ready() { wait_for_inputs(); }

// ---- Global memory

template <class T> T checked_load(const void *from) {
    return *static_cast<const T *>(emulator::checked_global(from, sizeof(T), sizeof(T)));
}
inline uint4 load16(const void *from) { return checked_load<uint4>(from); }
inline uint4 load16_once(const void *from) { return checked_load<uint4>(from); }
inline uint2 load8(const void *from) { return checked_load<uint2>(from); }
inline uint32_t load4(const void *from) { return checked_load<uint32_t>(from); }
inline uint32_t load4_past_l1(const void *from) { return load4(from); }
inline uint32_t load2(const void *from) { return checked_load<uint16_t>(from); }
inline uint32_t load1(const void *from) { return checked_load<uint8_t>(from); }
QGEN_FROM_LIBRARY void prefetch_to_l2(const void *from);
inline void prefetch_all_to_l2(const uint8_t *from, uint32_t bytes) {
    prefetch_to_l2(from), prefetch_to_l2(from + bytes - 1);
}
inline void prefetch_to_l1(const void *from) { load1(from); }

// A copy spoils its target at once and lands as late as it may, so a missing wait or sync gives wrong results.
QGEN_FROM_LIBRARY void start_copy16(void *shared, const void *global);
QGEN_FROM_LIBRARY void commit_copies();
QGEN_FROM_LIBRARY void land_copies(int pending_groups);
template <int PENDING> void wait_for_copies() { land_copies(PENDING); }

// ---- Tensor cores

QGEN_FROM_LIBRARY int4 mma_signed(int4 c, uint2 row0, uint2 row8, uint2 column);
QGEN_FROM_LIBRARY int4 mma_unsigned(int4 c, uint2 row0, uint2 row8, uint2 column);
template <bool SIGNED> int4 mma_int8(int4 c, uint2 row0, uint2 row8, uint2 column) {
    return SIGNED ? mma_signed(c, row0, row8, column) : mma_unsigned(c, row0, row8, column);
}
template <bool SIGNED> int4 mma_int8_part(int4 c, uint32_t row0, uint32_t row8, uint32_t column) {
    return mma_int8<SIGNED>(c, {row0}, {row8}, {column});
}
QGEN_FROM_LIBRARY float4 mma_float(float4 c, float2 row0, float2 row8, float2 column);
QGEN_FROM_LIBRARY float4 mma_f16(float4 c, uint4 rows, uint2 column);
constexpr bool HAS_BF16_MMA = true;
QGEN_FROM_LIBRARY float4 mma_bf16(uint4 rows, uint2 column);
QGEN_FROM_LIBRARY uint4 load_matrices(const void *row, bool transposed);
template <bool TRANSPOSED> uint4 load_matrices(const void *row) { return load_matrices(row, TRANSPOSED); }

// ---- Hopper only. Bulk copies and wgmma finish at once here, so their ordering is left to the GPU tests.

QGEN_FROM_LIBRARY void init_barrier(uint64_t *barrier, int arrivals = 1);
QGEN_FROM_LIBRARY void expect_bytes(uint64_t *barrier, uint32_t bytes);
inline void arrive_at_barrier(uint64_t *barrier) { expect_bytes(barrier, 0); }
inline bool is_chosen_lane() { return threadIdx.x % 32 == 0; }
QGEN_FROM_LIBRARY void start_bulk_copy(void *shared, const void *global, uint32_t bytes, uint64_t *barrier);
QGEN_FROM_LIBRARY void wait_for_barrier(uint64_t *barrier, int parity);
template <int COUNT> void raise_registers() {}
template <int COUNT> void lower_registers() {}
inline uint64_t matrix_descriptor(const void *shared, uint32_t offset) {
    return (static_cast<const uint8_t *>(shared) + offset - shared_memory()) / 16;
}
inline void wgmma_fence() {}
inline void wgmma_commit() {}
template <int PENDING> void wgmma_wait() { sync_warp(); }
template <class T> void pin(T &) {}

}  // namespace qgen
