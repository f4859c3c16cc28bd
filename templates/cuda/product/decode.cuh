// What generated decoders are built from. Kernels see a format only through its Decoder, here called F:
//
//   F::load(w, tile, lane)           this lane's bits of a tile of 16 rows x 256 weights
//   F::levels(w, group, half, table) weights 8t to 8t + 7 of a 32-group in row g + 8 * half, as level * F::MULTIPLIER;
//                                    a template argument is XORed into them
//   F::scale(w, slot, half)          one of the scales that this lane decodes for its quad (slots.cuh); likewise offset
#pragma once
#include "threads.cuh"

namespace qgen {

// ---- Fetching bits

template <int START, int BYTES> QGEN_DEVICE void load_plane(uint32_t *words, const uint8_t *plane, int index) {
    uint32_t *to = words + START / 4;
    if constexpr (BYTES == 16) {
        const uint4 v = reinterpret_cast<const uint4 *>(plane)[index];
        to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w;
    } else if constexpr (BYTES == 8) {
        const uint2 v = reinterpret_cast<const uint2 *>(plane)[index];
        to[0] = v.x, to[1] = v.y;
    } else if constexpr (BYTES == 4) {
        *to = reinterpret_cast<const uint32_t *>(plane)[index];
    } else if constexpr (BYTES == 2) {
        *to = reinterpret_cast<const uint16_t *>(plane)[index];
    } else {
        *to = START % 4 ? *to | uint32_t(plane[index]) << 16 : plane[index];
    }
}

QGEN_DEVICE uint32_t extract(uint32_t word, int shift, int bits) { return word >> shift & ~0u >> (32 - bits); }
QGEN_DEVICE uint32_t extract(uint32_t low, uint32_t high, int shift, int bits) {
    return extract(funnel_right(low, high, shift), 0, bits);
}
QGEN_DEVICE uint32_t sign_extend(uint32_t raw, int bits) { return int32_t(raw << (32 - bits)) >> (32 - bits); }
QGEN_DEVICE uint32_t scaled_byte(uint32_t word, int byte, uint32_t factor, uint32_t addend) {
    return dot_bytes(word, factor << 8 * byte, addend);
}
QGEN_DEVICE uint32_t low_bytes(const uint32_t *v) {
    return prmt(prmt(v[0], v[1], 0x40), prmt(v[2], v[3], 0x40), 0x5410);
}

// ---- Codes to levels

// Each nibble's bit 2 chooses between the same byte of `clear` and of `set`.
QGEN_DEVICE uint2 apply_signs(uint2 clear, uint2 set, uint32_t choices) {
    const uint32_t selector = choices | 0x32103210;
    return {prmt(clear.x, set.x, selector), prmt(clear.y, set.y, high_half(selector))};
}

// Eight nibbles name eight bytes of a palette.
QGEN_DEVICE uint2 pick(const uint32_t (&palette)[2], uint32_t nibbles) {
    return {prmt(palette[0], palette[1], nibbles), prmt(palette[0], palette[1], high_half(nibbles))};
}
QGEN_DEVICE uint2 pick(const uint32_t (&palette)[4], uint32_t nibbles) {
    const uint32_t low[] = {palette[0], palette[1]}, high[] = {palette[2], palette[3]}, within = nibbles & 0x77777777;
    return apply_signs(pick(low, within), pick(high, within), nibbles >> 1 & 0x44444444);
}

// A small table of words is stored several times, interleaved, so that lanes meet less often in a bank.
template <int COPIES> QGEN_DEVICE uint32_t own_copy() { return 4 * (threadIdx.x % COPIES); }

template <class T> QGEN_DEVICE T entry_at(const uint32_t *table, uint32_t offset) {
    return *reinterpret_cast<const T *>(reinterpret_cast<const uint8_t *>(table) + offset);
}
template <int WIDTH> QGEN_DEVICE uint2 look_up(const uint32_t *table, const uint32_t (&offsets)[8 / WIDTH]) {
    if constexpr (WIDTH == 8) {
        return entry_at<uint2>(table, offsets[0]);
    } else if constexpr (WIDTH == 4) {
        return {entry_at<uint32_t>(table, offsets[0]), entry_at<uint32_t>(table, offsets[1])};
    } else if constexpr (WIDTH == 2) {
        uint32_t pairs[4];
        QGEN_UNROLL for (int i = 0; i < 4; i++) pairs[i] = entry_at<uint16_t>(table, offsets[i]);
        return {prmt(pairs[0], pairs[1], 0x5410), prmt(pairs[2], pairs[3], 0x5410)};
    } else {
        uint32_t bytes[8];
        QGEN_UNROLL for (int i = 0; i < 8; i++) bytes[i] = entry_at<uint8_t>(table, offsets[i]);
        return {low_bytes(bytes), low_bytes(bytes + 4)};
    }
}

// Four bytes negated at once. The less is known about them, the more it takes to stop borrows between them.
QGEN_DEVICE uint32_t negate_positive(uint32_t bytes) { return 0x01010100 - bytes; }
QGEN_DEVICE uint32_t negate_natural(uint32_t bytes) { return (0x80808080 - bytes) ^ 0x80808080; }
QGEN_DEVICE uint32_t negate_any(uint32_t bytes) { return (0x80808080 - (bytes & 0x7f7f7f7f)) ^ (~bytes & 0x80808080); }

// Copies the format's table to the start of shared memory, if it belongs there. A sync_threads() must follow.
template <class F> QGEN_DEVICE const uint32_t *stage_table(uint8_t *shared) {
    if constexpr (F::SHARED_TABLE_BYTES > 0) {
        QGEN_IN_FOURS for (uint32_t i = threadIdx.x; i < F::SHARED_TABLE_BYTES / 16; i += blockDim.x) {
            const uint32_t *from = F::global_table() + 4 * i / F::TABLE_COPIES;
            reinterpret_cast<uint4 *>(shared)[i] =
                F::TABLE_COPIES > 1 ? uint4{*from, *from, *from, *from} : *reinterpret_cast<const uint4 *>(from);
        }
    }
    return F::SHARED_TABLE_BYTES ? reinterpret_cast<const uint32_t *>(shared) : F::global_table();
}

// ---- The language's types and operators

QGEN_DEVICE uint32_t bytesum(uint32_t word, uint32_t sum) { return dot_bytes(word, 0x01010101, sum); }
QGEN_DEVICE float from_ue4m3(uint32_t raw) {  // shifted into an f16, it is 256 times too small
    return raw == 0x7f ? 0 : from_f16((raw & 0x7f) << 7) * 256;
}
template <class T> QGEN_DEVICE float pow2(T exponent) {  // two factors reach the subnormals, and infinity
    const int n = int(smaller(larger(exponent, T(-200)), T(200))), first = n >> 1;
    return as_float(uint32_t(first + 127) << 23) * as_float(uint32_t(n - first + 127) << 23);
}
template <class T> QGEN_DEVICE T magnitude(T value) { return value < 0 ? -value : value; }
template <class A, class B> QGEN_DEVICE auto floor_div(A a, B b) {
    return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
}
template <class A, class B> QGEN_DEVICE auto floor_mod(A a, B b) { return a - floor_div(a, b) * b; }
template <class T> QGEN_DEVICE T power(T base, uint64_t exponent) {
    T result = 1;
    for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
    return result;
}
QGEN_DEVICE int32_t byte_of_sixteen(uint4 table, uint32_t index) {
    const uint32_t selector = (index & 7) * 0x1111 + 0x8880;  // the byte, then three copies of its sign
    return index & 8 ? prmt(table.z, table.w, selector) : prmt(table.x, table.y, selector);
}

}  // namespace qgen
