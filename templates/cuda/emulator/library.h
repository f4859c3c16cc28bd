// The part of the emulator that all kernels share. It is compiled once and with full optimization, so whatever is
// long or slow belongs here, and not in ptx.cuh.
#pragma once
#include "scheduler.h"
#include "wgmma.cuh"

namespace qgen {

using namespace emulator;

// ---- Bits and numbers

uint32_t prmt(uint32_t a, uint32_t b, uint32_t selector) {
    uint32_t result = 0;
    for (int i = 0; i < 4; i++, selector >>= 4) {
        const int8_t byte = int8_t((uint64_t(b) << 32 | a) >> 8 * (selector & 7));
        result |= uint32_t(uint8_t(byte >> (selector >> 3 & 1) * 7)) << 8 * i;
    }
    return result;
}
void assume(bool is_true) {
    if (!is_true) fault("a false assumption");
}
uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t sum) {
    for (int at = 0; at < 32; at += 8) sum += uint8_t(a >> at) * uint8_t(b >> at);
    return sum;
}

// It has no branch, so that a loop over it gets vector instructions.
float from_f16(uint32_t bits) {
    const int32_t size = bits & 0x7fff;
    const uint32_t is_subnormal = -(size < 0x400), is_not_finite = -(size >= 0x7c00);
    const uint32_t normal = (size << 13) + (112 << 23) | (is_not_finite & 0x7f800000);
    return as_float((bits & 0x8000) << 16 | (is_subnormal & as_bits(size * 0x1p-24f)) | (~is_subnormal & normal));
}
static uint32_t round_to_f16(double value) {
    const uint32_t sign = __builtin_signbit(value) ? 0x8000 : 0;
    const double size = __builtin_fabs(value);
    if (!(size < 65520)) return sign | (size == size ? 0x7c00 : 0x7e00);
    const int exponent = size < 0x1p-14 ? -14 : int(__builtin_bit_cast(uint64_t, size) >> 52) - 1023;
    // The last place of this double is worth as much as the result's, so the sum is rounded as the result must be.
    const double large = __builtin_bit_cast(double, uint64_t(1023 + exponent + 52 - 10) << 52);
    return sign | (((exponent + 14) << 10) + uint32_t(__builtin_bit_cast(uint64_t, large + size)));
}
static uint32_t round_to_bf16(float v) {
    return v == v ? (as_bits(v) + 0x7fff + (as_bits(v) >> 16 & 1)) >> 16 : 0x7fff;
}
uint32_t to_f16x2(float low, float high) { return round_to_f16(low) | round_to_f16(high) << 16; }
uint32_t to_bf16x2(float low, float high) { return round_to_bf16(low) | round_to_bf16(high) << 16; }
uint32_t multiply_add_f16x2(uint32_t a, uint32_t b, uint32_t c) {
    const auto half = [=](int at) {
        return round_to_f16(double(from_f16(a >> at)) * from_f16(b >> at) + from_f16(c >> at)) << at;
    };
    return half(0) | half(16);
}

// ---- Warps and thread blocks

uint32_t largest_of_warp(uint32_t value) {
    const uint32_t *all = meet(value);
    for (int lane = 0; lane < 32; lane++) value = all[lane] > value ? all[lane] : value;
    return value;
}
int total_of_warp(int value) {
    const int *all = meet(value);
    for (int lane = value = 0; lane < 32; lane++) value += all[lane];
    return value;
}
void arrive_in_cluster() { self().arrivals++; }
void wait_for_cluster() { stop(CLUSTER); }
float *in_cluster(float *own, int rank) {
    if (rank >= launch->cluster || has_ended(rank)) fault("a use of the shared memory of a thread block that is gone");
    return reinterpret_cast<float *>(shared_of(rank)) + (own - reinterpret_cast<float *>(shared));
}
void wait_for_inputs() {
    self().has_waited = true;
    if (!reveal_inputs()) fault("a write before wait_for_inputs()");
}

// ---- Global memory

void prefetch_to_l2(const void *from) { buffer_of(from, 1); }

void start_copy16(void *shared, const void *global) {
    Fiber &fiber = self();
    if (fiber.copy_count == sizeof fiber.copies / sizeof *fiber.copies) fault("too many copies in flight");
    memset(checked_shared(shared, 16), POISON, 16);
    fiber.copies[fiber.copy_count++] = {shared, checked_global(global, 16, 16), fiber.groups};
}
void commit_copies() { self().groups++; }
void land_copies(int pending_groups) {
    Fiber &fiber = self();
    int kept = 0;
    for (int i = 0; i < fiber.copy_count; i++) {
        const Copy copy = fiber.copies[i];
        if (copy.group < fiber.groups - pending_groups)
            memcpy(copy.to, copy.from, 16);
        else
            fiber.copies[kept++] = copy;
    }
    fiber.copy_count = kept;
}

// ---- Tensor cores

// c + rows @ columns. Each lane brings `SHARE` values of two rows and of one column.
template <class T, int SHARE, class Sums, class Given, class GivenColumn>
static Sums mma(Sums c, const Given *row0, const Given *row8, const GivenColumn *column) {
    struct Operands {
        T rows[16][4 * SHARE], columns[8][4 * SHARE];
    };
    Operands &all = meeting_place<Operands>();
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const auto bring = [=](T *to, const auto *__restrict share) {
        for (int i = 0; i < SHARE; i++) to[SHARE * t + i] = share[i];
    };
    bring(all.rows[g], row0), bring(all.rows[g + 8], row8), bring(all.columns[g], column);
    stop(WARP);
    const T *upper = all.rows[g], *lower = all.rows[g + 8], *even = all.columns[2 * t], *odd = all.columns[2 * t + 1];
    for (int k = 0; k < 4 * SHARE; k++)
        c.x += upper[k] * even[k], c.y += upper[k] * odd[k], c.z += lower[k] * even[k], c.w += lower[k] * odd[k];
    return c;
}
int4 mma_signed(int4 c, uint2 row0, uint2 row8, uint2 column) {
    return mma<short, 8>(c, (const int8_t *)&row0, (const int8_t *)&row8, (const int8_t *)&column);
}
int4 mma_unsigned(int4 c, uint2 row0, uint2 row8, uint2 column) {
    return mma<short, 8>(c, (const uint8_t *)&row0, (const uint8_t *)&row8, (const int8_t *)&column);
}
float4 mma_float(float4 c, float2 row0, float2 row8, float2 column) {
    return mma<float, 2>(c, &row0.x, &row8.x, &column.x);
}

// The four numbers of two words.
template <bool IS_BF16> struct Halves {
    float values[4];

    Halves(uint32_t a, uint32_t b) {
        const uint32_t bits[] = {a, a >> 16, b, b >> 16};
        for (int i = 0; i < 4; i++) values[i] = IS_BF16 ? as_float(bits[i] << 16) : from_f16(bits[i]);
    }
};
template <class H> float4 mma_halves(float4 c, uint4 rows, uint2 column) {
    return mma<float, 4>(c, H(rows.x, rows.z).values, H(rows.y, rows.w).values, H(column.x, column.y).values);
}
float4 mma_f16(float4 c, uint4 rows, uint2 column) { return mma_halves<Halves<false>>(c, rows, column); }
float4 mma_bf16(uint4 rows, uint2 column) { return mma_halves<Halves<true>>({}, rows, column); }

uint4 load_matrices(const void *row, bool transposed) {
    const uint4 *rows = meet(*static_cast<uint4 *>(checked_shared(const_cast<void *>(row), 16)));
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const auto half = [&](int matrix, int i) -> uint32_t {
        return reinterpret_cast<const uint16_t *>(rows + 8 * matrix +
                                                  (transposed ? 2 * t + i : g))[transposed ? g : 2 * t + i];
    };
    const auto pair = [&](int matrix) { return half(matrix, 0) | half(matrix, 1) << 16; };
    return {pair(0), pair(1), pair(2), pair(3)};
}

// ---- Hopper only

void init_barrier(uint64_t *barrier, int arrivals) {
    *barrier = __builtin_bit_cast(uint64_t, Barrier{0, uint8_t(arrivals), uint8_t(arrivals)});
}
void expect_bytes(uint64_t *barrier, uint32_t bytes) { reinterpret_cast<Barrier *>(barrier)->count(1, bytes); }
void start_bulk_copy(void *shared, const void *global, uint32_t bytes, uint64_t *barrier) {
    memcpy(checked_shared(shared, bytes), checked_global(global, bytes, 16), bytes);
    reinterpret_cast<Barrier *>(barrier)->count(0, -bytes);
}
void wait_for_barrier(uint64_t *barrier, int parity) {
    self().barrier = reinterpret_cast<Barrier *>(barrier), self().parity = parity;
    stop(BARRIER);
}

// Each lane brings its share of the rows, and of the tokens in shared memory, as floats.
void wgmma(float *d, int token_count, const uint32_t (&a)[4], uint64_t descriptor) {
    using Four = float __attribute__((vector_size(16), aligned(4)));
    struct Operands {
        Four rows[16][4], tokens[256][4];
    };
    Operands &all = meeting_place<Operands>();
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const auto four = [](uint32_t low, uint32_t high) { return __builtin_bit_cast(Four, Halves<false>(low, high)); };
    all.rows[g][t] = four(a[0], a[2]), all.rows[g + 8][t] = four(a[1], a[3]);
    for (int token = g; token < token_count; token += 8) {
        const auto pair = [=](int k) {
            const uint64_t address = 16 * descriptor + 128 * token + 2 * k, swizzled = address ^ (address >> 3 & 0x70);
            return *reinterpret_cast<const uint32_t *>(shared + swizzled);
        };
        all.tokens[token][t] = four(pair(2 * t), pair(2 * t + 8));
    }
    stop(WARP);
    const auto dot = [&](int row, int token) {
        const Four *x = all.rows[row], *y = all.tokens[token],
                   sums = x[0] * y[0] + x[1] * y[1] + x[2] * y[2] + x[3] * y[3];
        return sums[0] + sums[1] + sums[2] + sums[3];
    };
    for (int token = 2 * t; token < token_count; token += 8, d += 4)
        d[0] += dot(g, token), d[1] += dot(g, token + 1), d[2] += dot(g + 8, token), d[3] += dot(g + 8, token + 1);
}

}  // namespace qgen
