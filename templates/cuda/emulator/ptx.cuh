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
#define QGEN_KERNEL(name, Arguments, limit)                                                    \
    static void name##_body(const Arguments &);                                                \
    extern "C" __attribute__((visibility("default"))) void name(emulator::Launch *launch) {    \
        emulator::run_grid(launch, [](const void *a) { name##_body(*(const Arguments *)a); }); \
    }                                                                                          \
    static void name##_body(const Arguments &arguments)

#define threadIdx emulator::thread_index
#define blockIdx emulator::block_index
#define blockDim emulator::block_size
#define gridDim emulator::grid_size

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

inline uint32_t prmt(uint32_t a, uint32_t b, uint32_t selector) {
    uint32_t result = 0;
    for (int i = 0; i < 4; i++, selector >>= 4) {
        const int8_t byte = int8_t((uint64_t(b) << 32 | a) >> 8 * (selector & 7));
        result |= uint32_t(uint8_t(selector & 8 ? byte >> 7 : byte)) << 8 * i;
    }
    return result;
}
inline uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t sum) {
    for (int at = 0; at < 32; at += 8) sum += uint8_t(a >> at) * uint8_t(b >> at);
    return sum;
}
inline uint32_t high_half(uint32_t word) { return word >> 16; }
inline uint32_t kept_in_register(uint32_t constant) { return constant; }
inline int signed_bytesum(uint32_t word, int sum) {
    return int(dot_bytes(word ^ 0x80808080, 0x01010101, sum - 4 * 128));
}
inline float reciprocal(float value) { return 1 / value; }
inline float inverse_root(float value) { return 1 / __builtin_sqrtf(value); }
inline float exponential(float value) { return __builtin_expf(value); }
inline float power_of_two(float value) { return __builtin_exp2f(value); }
inline float2 cosine_and_sine(float angle) { return {__builtin_cosf(angle), __builtin_sinf(angle)}; }
inline float nearest_whole(float value) { return __builtin_rintf(value); }
inline float maximum(float a, float b) { return __builtin_fmaxf(a, b); }
inline float error_function(float value) { return __builtin_erff(value); }
inline float larger_magnitude(float a, float b) {
    return as_bits(magnitude(a)) > as_bits(magnitude(b)) ? magnitude(a) : magnitude(b);
}

// ---- 16-bit floats

inline float from_f16(uint32_t bits) {
    const uint32_t exponent = bits >> 10 & 31, mantissa = bits & 1023;
    const float value =
        exponent ? as_float((exponent == 31 ? 255 : exponent + 112) << 23 | mantissa << 13) : mantissa * 0x1p-24f;
    return bits & 0x8000 ? -value : value;
}
inline uint32_t round_to_f16(double value) {
    const uint32_t sign = __builtin_signbit(value) ? 0x8000 : 0;
    const double size = __builtin_fabs(value);
    if (!(size < 65520)) return sign | (size == size ? 0x7c00 : 0x7e00);
    const int exponent = size < 0x1p-14 ? -14 : __builtin_ilogb(size);
    return sign | (((exponent + 14) << 10) + uint32_t(__builtin_rint(__builtin_ldexp(size, 10 - exponent))));
}
inline uint32_t round_to_bf16(float v) {
    return v == v ? (as_bits(v) + 0x7fff + (as_bits(v) >> 16 & 1)) >> 16 : 0x7fff;
}
inline uint32_t to_f16x2(float low, float high) { return round_to_f16(low) | round_to_f16(high) << 16; }
inline uint32_t to_bf16x2(float low, float high) { return round_to_bf16(low) | round_to_bf16(high) << 16; }
inline uint32_t multiply_add_f16x2(uint32_t a, uint32_t b, uint32_t c) {
    const auto half = [=](int at) {
        return round_to_f16(double(from_f16(a >> at)) * from_f16(b >> at) + from_f16(c >> at)) << at;
    };
    return half(0) | half(16);
}
inline uint32_t twice(uint32_t pair, int half) { return (pair >> 16 * half & 0xffff) * 0x10001; }

// ---- Warps and thread blocks

inline void sync_warp() { emulator::meet(0); }
inline void sync_threads() { emulator::stop(emulator::BLOCK); }
template <class T> T shuffle(T value, int lane) { return emulator::meet(value)[lane % 32]; }
template <class T> T shuffle_in_quad(T value, int lane) { return shuffle(value, (threadIdx.x & 28) + lane % 4); }
template <class T> T shuffle_xor(T value, int mask) { return shuffle(value, threadIdx.x % 32 ^ mask); }
inline int take_number(int *counter) { return (*counter)++; }
inline uint32_t largest_of_warp(uint32_t value) {
    const uint32_t *all = emulator::meet(value);
    for (int lane = 0; lane < 32; lane++) value = all[lane] > value ? all[lane] : value;
    return value;
}
inline void add_to(uint32_t *counter, uint32_t amount) { *counter += amount; }
inline bool is_last_to_arrive(uint32_t *counter, uint32_t count) {
    sync_threads();
    if (threadIdx.x == 0) *counter = *counter >= count - 1 ? 0 : *counter + 1;
    sync_threads();
    return *counter == 0;
}
// Thread blocks run one after another here, so they cannot form clusters.
inline void arrive_in_cluster() { emulator::fault("a cluster"); }
inline void wait_for_cluster() { arrive_in_cluster(); }
inline float *in_first_of_cluster(float *shared) { return shared; }
inline uint8_t *shared_memory() { return emulator::launch->shared; }
inline void let_next_kernel_start() {}
inline void wait_for_inputs() {
    emulator::self().has_waited = true;
    if (!emulator::reveal_inputs()) emulator::fault("a write before wait_for_inputs()");
}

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
inline void prefetch_to_l2(const void *from) { emulator::buffer_of(from, 1); }
inline void prefetch_to_l1(const void *from) { load1(from); }

// A copy spoils its target at once and lands as late as it may, so a missing wait or sync gives wrong results.
inline void start_copy16(void *shared, const void *global) {
    emulator::Fiber &fiber = emulator::self();
    if (fiber.copy_count == sizeof fiber.copies / sizeof *fiber.copies) emulator::fault("too many copies in flight");
    memset(emulator::checked_shared(shared, 16), emulator::POISON, 16);
    fiber.copies[fiber.copy_count++] = {shared, emulator::checked_global(global, 16, 16), fiber.groups};
}
inline void commit_copies() { emulator::self().groups++; }
template <int PENDING> void wait_for_copies() {
    emulator::Fiber &fiber = emulator::self();
    int kept = 0;
    for (int i = 0; i < fiber.copy_count; i++) {
        const emulator::Copy copy = fiber.copies[i];
        if (copy.group < fiber.groups - PENDING)
            memcpy(copy.to, copy.from, 16);
        else
            fiber.copies[kept++] = copy;
    }
    fiber.copy_count = kept;
}

// ---- Tensor cores

// c + rows @ columns, where `dot` multiplies one lane's share of a row by the matching share of a column.
template <class Sums, class Share, class Dot> Sums mma(Sums c, Share row0, Share row8, Share column, Dot dot) {
    struct Operands {
        Share row0, row8, column;
    };
    const Operands *all = emulator::meet(Operands{row0, row8, column});
    const Operands *rows = all + (threadIdx.x & 28), *even = all + threadIdx.x % 4 * 8, *odd = even + 4;
    for (int t = 0; t < 4; t++) {
        c.x += dot(rows[t].row0, even[t].column), c.y += dot(rows[t].row0, odd[t].column);
        c.z += dot(rows[t].row8, even[t].column), c.w += dot(rows[t].row8, odd[t].column);
    }
    return c;
}
template <bool SIGNED> int4 mma_int8(int4 c, uint2 row0, uint2 row8, uint2 column) {
    return mma(c, row0, row8, column, [](const uint2 &row, const uint2 &column) {
        int sum = 0;
        for (int i = 0; i < 8; i++)
            sum += (SIGNED ? ((const int8_t *)&row)[i] : ((const uint8_t *)&row)[i]) * ((const int8_t *)&column)[i];
        return sum;
    });
}
inline float4 mma_float(float4 c, float2 row0, float2 row8, float2 column) {
    return mma(c, row0, row8, column, [](float2 row, float2 column) { return row.x * column.x + row.y * column.y; });
}

template <bool TRANSPOSED> uint4 load_matrices(const void *row) {
    const uint4 *rows = emulator::meet(*static_cast<uint4 *>(emulator::checked_shared(const_cast<void *>(row), 16)));
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const auto half = [&](int matrix, int i) -> uint32_t {
        return reinterpret_cast<const uint16_t *>(rows + 8 * matrix + (TRANSPOSED ? 2 * t + i : g))[TRANSPOSED ? g : 2 * t + i];
    };
    const auto pair = [&](int matrix) { return half(matrix, 0) | half(matrix, 1) << 16; };
    return {pair(0), pair(1), pair(2), pair(3)};
}
inline float4 mma_f16(float4 c, uint4 rows, uint2 column) {
    const auto floats = [](uint32_t a, uint32_t b) {
        return float4{from_f16(a), from_f16(a >> 16), from_f16(b), from_f16(b >> 16)};
    };
    return mma(c, floats(rows.x, rows.z), floats(rows.y, rows.w), floats(column.x, column.y),
               [](const float4 &a, const float4 &b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; });
}

// ---- Hopper only. Bulk copies and wgmma finish at once here, so their ordering is left to the GPU tests.

inline void init_barrier(uint64_t *barrier) { *barrier = 0; }
inline bool is_chosen_lane() { return threadIdx.x % 32 == 0; }
inline void expect_bytes(uint64_t *barrier, uint32_t bytes) { *barrier += uint64_t(bytes) << 32; }
inline void start_bulk_copy(void *shared, const void *global, uint32_t bytes, uint64_t *barrier) {
    memcpy(emulator::checked_shared(shared, bytes), emulator::checked_global(global, bytes, 16), bytes);
    *barrier -= uint64_t(bytes) << 32;
    *barrier += *barrier >> 32 == 0;
}
inline void wait_for_barrier(uint64_t *barrier, int parity) {
    emulator::self().barrier = barrier, emulator::self().parity = parity;
    emulator::stop(emulator::BARRIER);
}
inline bool count_arrival(uint32_t *counter, uint32_t last) {
    return !(*counter = *counter == last ? 0 : *counter + 1);
}
inline uint64_t matrix_descriptor(const void *shared) {
    return (static_cast<const uint8_t *>(shared) - shared_memory()) / 16;
}
inline void wgmma_fence() {}
inline void wgmma_commit() {}
template <int PENDING> void wgmma_wait() { sync_warp(); }
template <class T> void pin(T &) {}

}  // namespace qgen
