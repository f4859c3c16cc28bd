// Every hardware instruction that the kernels use. emulator/ptx.cuh is its twin for the host.
// No CUDA header is included, so that NVRTC needs no toolkit. What Turing (sm_75) lacks is made from older
// instructions.
#pragma once

#define QGEN_DEVICE __device__ __forceinline__
#define QGEN_STATIC static QGEN_DEVICE
#define QGEN_TABLE static __device__ const
#define QGEN_UNROLL _Pragma("unroll")
#define QGEN_IN_FOURS _Pragma("unroll 4")
#define QGEN_ROLLED _Pragma("unroll 1")
#define QGEN_RARELY(condition) __builtin_expect(bool(condition), false)
#define QGEN_THREADS(count) __launch_bounds__(count)
#define QGEN_REGISTERS(count) __maxnreg__(count)
#define QGEN_KERNEL(name, Arguments, limit) \
    extern "C" __global__ void limit name(const __grid_constant__ Arguments arguments)

namespace qgen {

using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;

// ---- Bits and numbers

QGEN_DEVICE float as_float(uint32_t bits) { return __uint_as_float(bits); }
QGEN_DEVICE uint32_t as_bits(float value) { return __float_as_uint(value); }
QGEN_DEVICE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
QGEN_DEVICE float magnitude(float value) { return fabsf(value); }
QGEN_DEVICE uint32_t funnel_right(uint32_t low, uint32_t high, int shift) { return __funnelshift_r(low, high, shift); }

QGEN_DEVICE uint32_t prmt(uint32_t a, uint32_t b, uint32_t selector) {  // __byte_perm would mask the selector first
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(a), "r"(b), "r"(selector));
    return bytes;
}
QGEN_DEVICE uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t sum) {
    asm("dp4a.u32.u32 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(sum));
    return sum;
}
QGEN_DEVICE uint32_t high_half(uint32_t word) {  // word >> 16, on the multiplier: decoders keep the logic unit busy
    asm("dp2a.lo.u32.u32 %0, %0, 0x0100, 0;" : "+r"(word));
    return word;
}
// Adds a zero that the compiler cannot see through. It would otherwise load the constant again before each prmt.
QGEN_DEVICE uint32_t kept_in_register(uint32_t constant) { return constant + threadIdx.y; }
QGEN_DEVICE void assume(bool is_true) { __builtin_assume(is_true); }
QGEN_DEVICE int signed_bytesum(uint32_t word, int sum) {
    asm("dp4a.s32.s32 %0, %1, 0x01010101, %2;" : "=r"(sum) : "r"(word), "r"(sum));
    return sum;
}
QGEN_DEVICE float reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}
QGEN_DEVICE float inverse_root(float value) {
    asm("rsqrt.approx.f32 %0, %0;" : "+f"(value));
    return value;
}
QGEN_DEVICE float exponential(float value) { return expf(value); }
QGEN_DEVICE float logarithm(float value) { return __logf(value); }
QGEN_DEVICE float power_of_two(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}
QGEN_DEVICE float2 cosine_and_sine(float angle) { return {__cosf(angle), __sinf(angle)}; }  // good from -pi to pi
QGEN_DEVICE float nearest_whole(float value) { return rintf(value); }
QGEN_DEVICE float maximum(float a, float b) { return fmaxf(a, b); }
QGEN_DEVICE float error_function(float value) { return erff(value); }
QGEN_DEVICE float larger_magnitude(float a, float b) {  // a NaN wins: fmaxf would hide it
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(fabsf(a)), "f"(fabsf(b)));
    return a;
#else
    return as_float(max(as_bits(a) & 0x7fffffff, as_bits(b) & 0x7fffffff));
#endif
}

// ---- 16-bit floats, alone in the low half of a word or two to a word

QGEN_DEVICE float from_f16(uint32_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(uint16_t(bits)));
    return value;
}
QGEN_DEVICE uint32_t to_f16x2(float low, float high) {
    uint32_t pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
    asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(pair)
        : "f"(low), "f"(high));
#endif
    return pair;
}
QGEN_DEVICE uint32_t to_bf16x2(float low, float high) {
#if __CUDA_ARCH__ >= 800
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    const auto to_even = [](float v) { return v == v ? as_bits(v) + 0x7fff + (as_bits(v) >> 16 & 1) : 0x7fff0000; };
    return prmt(to_even(low), to_even(high), 0x7632);
#endif
}
QGEN_DEVICE uint32_t multiply_add_f16x2(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(c) : "r"(a), "r"(b), "r"(c));
    return c;
}
QGEN_DEVICE uint32_t twice(uint32_t pair, int half) {  // the assembler folds this into the instruction that uses it
    if (half)
        asm("{ .reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h}; }" : "+r"(pair));
    else
        asm("{ .reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l}; }" : "+r"(pair));
    return pair;
}

// ---- Warps and thread blocks

QGEN_DEVICE void sync_warp() { __syncwarp(); }
QGEN_DEVICE void sync_threads() { __syncthreads(); }
// Only the first so many threads take part.
template <int THREADS> QGEN_DEVICE void sync_first() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }
template <class T> QGEN_DEVICE T shuffle(T value, int lane) { return __shfl_sync(~0u, value, lane); }
template <class T> QGEN_DEVICE T shuffle_in_quad(T value, int lane) { return __shfl_sync(~0u, value, lane, 4); }
template <class T> QGEN_DEVICE T shuffle_xor(T value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
QGEN_DEVICE int take_number(int *counter) { return atomicAdd(counter, 1); }
QGEN_DEVICE uint32_t largest_of_warp(uint32_t value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(~0u, value);
#else
    QGEN_UNROLL for (int mask = 1; mask < 32; mask *= 2) value = max(value, shuffle_xor(value, mask));
    return value;
#endif
}
QGEN_DEVICE int total_of_warp(int value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_add_sync(~0u, value);
#else
    QGEN_UNROLL for (int mask = 1; mask < 32; mask *= 2) value += shuffle_xor(value, mask);
    return value;
#endif
}
QGEN_DEVICE void add_to(uint32_t *counter, uint32_t amount) { atomicAdd(counter, amount); }

// All threads of `count` thread blocks call this. It is true in the one that comes last, which then sees what the
// others wrote before. The counter, in global memory, starts and ends at zero.
QGEN_DEVICE bool is_last_to_arrive(uint32_t *counter, uint32_t count) {
    uint32_t before = 0;
    __syncthreads();
    if (threadIdx.x == 0)
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(before)
                     : "l"(counter), "r"(count - 1)
                     : "memory");
    return __syncthreads_or(threadIdx.x == 0 && before == count - 1);
}

// Clusters of thread blocks, from sm_90 on. A wait ends when all threads of the cluster have arrived.
#if __CUDA_ARCH__ >= 900
QGEN_DEVICE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
QGEN_DEVICE void arrive_in_cluster_unordered() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
// This arrival orders only this thread block's own shared memory, and so need not wait for its global writes.
QGEN_DEVICE void offer_shared_memory() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
    asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
#else
    arrive_in_cluster();
#endif
}
QGEN_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
// The same place in the shared memory of the cluster's thread block `rank`.
QGEN_DEVICE float *in_cluster(float *shared, int rank) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
    return shared;
}
#else
QGEN_DEVICE void arrive_in_cluster() {}
QGEN_DEVICE void arrive_in_cluster_unordered() {}
QGEN_DEVICE void offer_shared_memory() {}
QGEN_DEVICE void wait_for_cluster() {}
QGEN_DEVICE float *in_cluster(float *shared, int) { return shared; }
#endif

QGEN_DEVICE uint8_t *shared_memory() {
    extern __shared__ __align__(1024) uint8_t memory[];
    return memory;
}
QGEN_DEVICE uint32_t shared_address(const void *pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }
template <class T> QGEN_DEVICE T *in_shared(uint32_t address) {
    return static_cast<T *>(__cvta_shared_to_generic(address));
}

// Dependent launch: a kernel may start before the last one ends, and must wait before it touches anything but weights.
#if __CUDA_ARCH__ >= 900
QGEN_DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
QGEN_DEVICE void wait_for_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
QGEN_DEVICE void let_next_kernel_start() {}
QGEN_DEVICE void wait_for_inputs() {}
#endif

// The wait of a kernel that has values from worked_out(). The assembler moves a shuffle past anything but a branch,
// so here is one that is never taken.
QGEN_DEVICE void wait_when_ready() {
    asm volatile("{ .reg .pred never; .reg .b32 n; mov.u32 n, %ntid.y; setp.ne.u32 never, n, 1; @never exit; }");
    wait_for_inputs();
}

// ---- Global memory. These loads are volatile so that the compiler cannot hoist them above wait_for_inputs().

QGEN_DEVICE uint4 load16(const void *from) {
    uint4 v;
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
    return v;
}
QGEN_DEVICE uint4 load16_once(const void *from) { return __ldcs(static_cast<const uint4 *>(from)); }
QGEN_DEVICE uint2 load8(const void *from) {
    uint2 v;
    asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(from));
    return v;
}
QGEN_DEVICE uint32_t load4(const void *from) {
    uint32_t v;
    asm volatile("ld.global.u32 %0, [%1];" : "=r"(v) : "l"(from));
    return v;
}
QGEN_DEVICE uint32_t load4_past_l1(const void *from) {  // before wait_for_inputs(), L1 may hold older values
    uint32_t v;
    asm volatile("ld.global.cg.u32 %0, [%1];" : "=r"(v) : "l"(from));
    return v;
}
QGEN_DEVICE uint32_t load2(const void *from) {
    uint32_t v;
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(v) : "l"(from));
    return v;
}
QGEN_DEVICE uint32_t load1(const void *from) {
    uint32_t v;
    asm volatile("ld.global.u8 %0, [%1];" : "=r"(v) : "l"(from));
    return v;
}
// L2 is coherent, so this may come before wait_for_inputs().
QGEN_DEVICE void prefetch_to_l2(const void *from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }
QGEN_DEVICE void prefetch_all_to_l2(const uint8_t *from, uint32_t bytes) {  // a whole thread block calls this
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}
QGEN_DEVICE void prefetch_to_l1(const void *from) { asm volatile("prefetch.global.L1 [%0];" ::"l"(from)); }

#if __CUDA_ARCH__ >= 800
// No L2 hint here: with one, ptxas 13.0 can emit an illegal instruction.
QGEN_DEVICE void start_copy16(void *shared, const void *global) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global) : "memory");
}
QGEN_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> QGEN_DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
#else
QGEN_DEVICE void start_copy16(void *shared, const void *global) {
    *static_cast<uint4 *>(shared) = __ldg(static_cast<const uint4 *>(global));
}
QGEN_DEVICE void commit_copies() {}
template <int PENDING> QGEN_DEVICE void wait_for_copies() {}
#endif

// ---- Tensor cores
//
// mma_int8 is 16 x 8 x 32: each lane brings 8 levels of its two rows, and the matching 8 of one column.
// mma_int8_part is half as deep, and each lane brings 4.
// mma_float is 16 x 8 x 8 to float32's accuracy: each lane brings 2 values of its two rows, and 2 of one column.

#if __CUDA_ARCH__ >= 800

template <bool SIGNED> QGEN_DEVICE int4 mma_int8(int4 c, uint2 row0, uint2 row8, uint2 column) {
    int4 d;
#define QGEN_MMA(type)                                                                                          \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." type                                                           \
        ".s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%11,%12,%13};"                                     \
        : "=r"(d.x), "=r"(d.y), "=r"(d.z), "=r"(d.w)                                                            \
        : "r"(row0.x), "r"(row8.x), "r"(row0.y), "r"(row8.y), "r"(column.x), "r"(column.y), "r"(c.x), "r"(c.y), \
          "r"(c.z), "r"(c.w))
    if constexpr (SIGNED)
        QGEN_MMA("s8");
    else
        QGEN_MMA("u8");
#undef QGEN_MMA
    return d;
}

template <bool SIGNED> QGEN_DEVICE int4 mma_int8_part(int4 c, uint32_t row0, uint32_t row8, uint32_t column) {
    int4 d;
#define QGEN_MMA(type)                                                                                        \
    asm("mma.sync.aligned.m16n8k16.row.col.s32." type ".s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%7,%8,%9,%10};" \
        : "=r"(d.x), "=r"(d.y), "=r"(d.z), "=r"(d.w)                                                          \
        : "r"(row0), "r"(row8), "r"(column), "r"(c.x), "r"(c.y), "r"(c.z), "r"(c.w))
    if constexpr (SIGNED)
        QGEN_MMA("s8");
    else
        QGEN_MMA("u8");
#undef QGEN_MMA
    return d;
}

QGEN_DEVICE float4 mma_tf32(float4 c, float2 row0, float2 row8, float2 column) {  // reads the top 19 bits of each float
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(as_bits(row0.x)), "r"(as_bits(row8.x)), "r"(as_bits(row0.y)), "r"(as_bits(row8.y)),
          "r"(as_bits(column.x)), "r"(as_bits(column.y)));
    return c;
}
QGEN_DEVICE float2 below_tf32(float2 v) {
    return {v.x - as_float(as_bits(v.x) & 0xffffe000), v.y - as_float(as_bits(v.y) & 0xffffe000)};
}
QGEN_DEVICE float4 mma_float(float4 c, float2 row0, float2 row8, float2 column) {
    c = mma_tf32(c, row0, row8, column);
    c = mma_tf32(c, row0, row8, below_tf32(column));
    return mma_tf32(c, below_tf32(row0), below_tf32(row8), column);
}

#else

template <bool SIGNED> QGEN_DEVICE void mma_quarter(int &even, int &odd, uint32_t row, uint32_t column) {
#define QGEN_MMA(type)                                                                       \
    asm("mma.sync.aligned.m8n8k16.row.col.s32." type ".s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};" \
        : "+r"(even), "+r"(odd)                                                              \
        : "r"(row), "r"(column))
    if constexpr (SIGNED)
        QGEN_MMA("s8");
    else
        QGEN_MMA("u8");
#undef QGEN_MMA
}
template <bool SIGNED> QGEN_DEVICE int4 mma_int8_part(int4 c, uint32_t row0, uint32_t row8, uint32_t column) {
    mma_quarter<SIGNED>(c.x, c.y, row0, column), mma_quarter<SIGNED>(c.z, c.w, row8, column);
    return c;
}
template <bool SIGNED> QGEN_DEVICE int4 mma_int8(int4 c, uint2 row0, uint2 row8, uint2 column) {
    return mma_int8_part<SIGNED>(mma_int8_part<SIGNED>(c, row0.x, row8.x, column.x), row0.y, row8.y, column.y);
}

QGEN_DEVICE float4 mma_float(float4 c, float2 row0, float2 row8, float2 column) {
    QGEN_UNROLL for (int k = 0; k < 8; k++) {
        const float a0 = shuffle_in_quad(k % 2 ? row0.y : row0.x, k / 2),
                    a8 = shuffle_in_quad(k % 2 ? row8.y : row8.x, k / 2);
        const float b = k % 2 ? column.y : column.x;
        const float even = shuffle(b, threadIdx.x % 4 * 8 + k / 2), odd = shuffle(b, threadIdx.x % 4 * 8 + 4 + k / 2);
        c = {multiply_add(a0, even, c.x), multiply_add(a0, odd, c.y), multiply_add(a8, even, c.z),
             multiply_add(a8, odd, c.w)};
    }
    return c;
}

#endif

// Four matrices of 8 x 8 halves, as fragments. Lane 8m + r names row r of matrix m, 16 bytes of shared memory.
template <bool TRANSPOSED> QGEN_DEVICE uint4 load_matrices(const void *row) {
    uint4 v;
#define QGEN_LOAD(how)                                                                 \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)                          \
                 : "r"(shared_address(row))                                            \
                 : "memory")
    if constexpr (TRANSPOSED)
        QGEN_LOAD(".trans");
    else
        QGEN_LOAD("");
#undef QGEN_LOAD
    return v;
}

// 16 x 8 x 16 on halves. `rows` holds rows g and g + 8 of the first 8 columns, and then those of the last 8.
QGEN_DEVICE float4 mma_f16(float4 c, uint4 rows, uint2 column) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(rows.x), "r"(rows.y), "r"(rows.z), "r"(rows.w), "r"(column.x), "r"(column.y));
#else
    QGEN_UNROLL for (int i = 0; i < 2; i++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
            : "r"(i ? rows.z : rows.x), "r"(i ? rows.w : rows.y), "r"(i ? column.y : column.x));
#endif
    return c;
}

// The same on bfloat16, from zero. Turing lacks it.
#if __CUDA_ARCH__ >= 800
constexpr bool HAS_BF16_MMA = true;
#else
constexpr bool HAS_BF16_MMA = false;
#endif
QGEN_DEVICE float4 mma_bf16(uint4 rows, uint2 column) {
    float4 c = {};
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(rows.x), "r"(rows.y), "r"(rows.z), "r"(rows.w), "r"(column.x), "r"(column.y));
#endif
    return c;
}

// ---- Hopper only: bulk copies, their barriers, and the fences round wgmma (wgmma.cuh has the product itself)

QGEN_DEVICE void init_barrier(uint64_t *barrier, int arrivals = 1) {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;" ::"r"(shared_address(barrier)),
        "r"(arrivals)
        : "memory");
}
QGEN_DEVICE void arrive_at_barrier(uint64_t *barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}
QGEN_DEVICE bool is_chosen_lane() {  // unlike a test of the lane's index, it lets the compiler use uniform registers
    uint32_t chosen;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
    return chosen;
}
QGEN_DEVICE void expect_bytes(uint64_t *barrier, uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
                 : "memory");
}
QGEN_DEVICE void start_bulk_copy(void *shared, const void *global, uint32_t bytes, uint64_t *barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(shared)),
                 "l"(global), "r"(bytes), "r"(shared_address(barrier))
                 : "memory");
}
QGEN_DEVICE void wait_for_barrier(uint64_t *barrier, int parity) {
    asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }" ::"r"(
                     shared_address(barrier)),
                 "r"(parity)
                 : "memory");
}

// A warpgroup changes the number of its registers.
template <int COUNT> QGEN_DEVICE void raise_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> QGEN_DEVICE void lower_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Rows of 128 bytes with the 128-byte swizzle, 8 rows to a kilobyte. Adding 1 moves it by 16 bytes.
QGEN_DEVICE uint64_t matrix_descriptor(const void *shared, uint32_t offset) {
    return 0x4000004000000000ull | (0x10000 | (shared_address(shared) & 0x3ffff) >> 4) + offset / 16;
}
QGEN_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
QGEN_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> QGEN_DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Stops the compiler from moving a register's computation, or its use, across a fence or a wait.
QGEN_DEVICE void pin(uint32_t &value) { asm volatile("" : "+r"(value)::"memory"); }
QGEN_DEVICE void pin(float &value) { asm volatile("" : "+f"(value)::"memory"); }

}  // namespace qgen
