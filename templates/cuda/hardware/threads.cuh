// Who a thread is, and how work is shared out.
#pragma once
#include "ptx.cuh"

namespace qgen {

QGEN_DEVICE int lane_index() { return threadIdx.x % 32; }
QGEN_DEVICE int quad_index() { return threadIdx.x % 32 / 4; }  // "g": a fragment's row, or its column
QGEN_DEVICE int place_in_quad() { return threadIdx.x % 4; }    // "t"
QGEN_DEVICE int warp_index() {
    return shuffle(int(threadIdx.x / 32), 0);
}  // the shuffle tells the compiler it is uniform
QGEN_DEVICE int warp_count() { return blockDim.x / 32; }
QGEN_DEVICE int64_t thread_in_grid() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

// The compiler puts arithmetic off until its result is needed, which is often just after wait_for_inputs(), where it
// delays everything. A shuffle that changes nothing makes it work the value out here. A whole warp must call this.
QGEN_DEVICE uint32_t worked_out(uint32_t value) { return shuffle_xor(value, 0); }
QGEN_DEVICE uint4 worked_out(uint4 v) { return {worked_out(v.x), worked_out(v.y), worked_out(v.z), worked_out(v.w)}; }
template <class T> QGEN_DEVICE const T *worked_out(const T *pointer) {
    const uint64_t address = reinterpret_cast<uint64_t>(pointer);
    return reinterpret_cast<const T *>(uint64_t(worked_out(address >> 32)) << 32 | worked_out(address));
}

// From sm_90 on, an address in shared memory also needs a special register, which the compiler reads at each use.
template <class T> QGEN_DEVICE T *worked_out_shared(T *pointer) {
    return in_shared<T>(worked_out(shared_address(pointer)));
}

// A warp's start_copy16() is up to twice as slow unless its bytes in shared memory start at a multiple of this.
constexpr int LINE_BYTES = 128;

template <class T> QGEN_DEVICE T smaller(T a, T b) { return a < b ? a : b; }
template <class T> QGEN_DEVICE T larger(T a, T b) { return a > b ? a : b; }
QGEN_DEVICE int divide_up(int a, int b) { return (a + b - 1) / b; }

template <class T> QGEN_DEVICE T sum_of_warp(T value) {
    QGEN_UNROLL for (int mask = 1; mask < 32; mask *= 2) value += shuffle_xor(value, mask);
    return value;
}

// The sum over this lane and those before it.
template <class T> QGEN_DEVICE T running_sum_of_warp(T value) {
    QGEN_UNROLL for (int step = 1; step < 32; step *= 2) {
        const T lower = shuffle(value, (lane_index() - step) & 31);
        if (lane_index() >= step) value += lower;
    }
    return value;
}

// A number with its reciprocal, which the host works out: a division would delay a kernel's first load.
struct Divisor {
    int value;
    uint32_t reciprocal;  // 2^31 / value + 1

    QGEN_DEVICE operator int() const { return value; }
    QGEN_DEVICE int quotient(int n) const {
        const uint32_t guess = uint32_t(uint64_t(uint32_t(n)) * reciprocal >> 31);
        return guess - (guess * value > uint32_t(n));
    }
    QGEN_DEVICE int remainder(int n) const { return n - quotient(n) * value; }
};

struct Range {
    int begin, end;

    QGEN_DEVICE int size() const { return end - begin; }

    // The first parts take one more, so that neighbouring warps, which have different schedulers, get equal work.
    template <class Parts> QGEN_DEVICE Range part(int index, Parts parts) const {
        const int each = parts.quotient(size()), extra = size() - each * parts;
        const int first = begin + each * index + smaller(index, extra);
        return {first, first + each + (index < extra)};
    }
};

}  // namespace qgen
