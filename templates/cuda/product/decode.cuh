// What generated decoders are built from. Kernels see a format only through its Decoder, here called F:
//
//   F::load(w, tile, lane)           this lane's bits of a tile of 16 rows x 256 weights
//   F::levels(w, group, half, table) weights 8t to 8t + 7 of a 32-group in row g + 8 * half, as level * F::MULTIPLIER;
//                                    a template argument is XORed into them
//   F::scale(w, slot, half)          one of the scales that this lane decodes for its quad (slots.cuh); likewise offset
//
// With F::FLOATS, these take the place of F::levels:
//
//   F::exact_level(w, group, half, i) the level of weight 8t + i, in float32
//   F::halves(w, group, half, table)  if F::HAS_HALVES, all 8 as f16, over F::HALF_UNIT; only finite levels are right
#pragma once
#include "operators.cuh"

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

QGEN_DEVICE uint32_t scaled_byte(uint32_t word, int byte, uint32_t factor, uint32_t addend) {
    return dot_bytes(word, factor << 8 * byte, addend);
}
QGEN_DEVICE uint2 low_bytes(const uint32_t (&v)[8]) {
    const auto four = [&](int i) { return prmt(prmt(v[i], v[i + 1], 0x40), prmt(v[i + 2], v[i + 3], 0x40), 0x5410); };
    return {four(0), four(4)};
}

// ---- Codes to levels

// Each nibble's bit 2 chooses between the same byte of `clear` and of `set`.
QGEN_DEVICE uint2 apply_signs(uint2 clear, uint2 set, uint32_t choices) {
    const uint32_t selector = choices | 0x32103210;
    return {prmt(clear.x, set.x, selector), prmt(clear.y, set.y, high_half(selector))};
}

// Eight nibbles name eight bytes of a palette. Of 8 bytes, one from 8 on gives copies of a byte's top bit.
QGEN_DEVICE uint2 pick(const uint32_t (&palette)[2], uint32_t nibbles) {
    return {prmt(palette[0], palette[1], nibbles), prmt(palette[0], palette[1], high_half(nibbles))};
}
QGEN_DEVICE uint2 pick(const uint32_t (&palette)[4], uint32_t nibbles) {
    const uint32_t low[] = {palette[0], palette[1]}, high[] = {palette[2], palette[3]}, within = nibbles & 0x77777777;
    return apply_signs(pick(low, within), pick(high, within), nibbles >> 1 & 0x44444444);
}

// Eight halves from their low bytes and their high bytes.
QGEN_DEVICE uint4 interleaved(uint2 low, uint2 high) {
    return {prmt(low.x, high.x, 0x5140), prmt(low.x, high.x, 0x7362), prmt(low.y, high.y, 0x5140),
            prmt(low.y, high.y, 0x7362)};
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
        return low_bytes(bytes);
    }
}

template <int WIDTH> QGEN_DEVICE uint4 look_up_halves(const uint32_t *table, const uint32_t (&offsets)[8 / WIDTH]) {
    if constexpr (WIDTH == 8) {
        return entry_at<uint4>(table, offsets[0]);
    } else if constexpr (WIDTH == 4) {
        const uint2 first = entry_at<uint2>(table, offsets[0]), second = entry_at<uint2>(table, offsets[1]);
        return {first.x, first.y, second.x, second.y};
    } else {
        const auto word = [&](int i) { return entry_at<uint32_t>(table, offsets[i]); };
        const auto pair = [&](int i) { return WIDTH == 2 ? word(i) : prmt(word(2 * i), word(2 * i + 1), 0x5410); };
        return {pair(0), pair(1), pair(2), pair(3)};
    }
}

// Copies the format's table to shared memory, if it belongs there. A kernel starts this before it asks for any weights,
// behind which the table would have to queue. A sync_threads() must follow finish().
template <class F> class TableCopy {
    static constexpr int SPREAD = (F::TABLE_COPIES + 3) / 4;  // an item fills 16 bytes so many times
    static constexpr int ITEMS = F::SHARED_TABLE_BYTES / 16 / SPREAD;
    static constexpr int IN_FLIGHT = ITEMS < 1024 ? (ITEMS + 127) / 128 : 8;

  public:
    QGEN_DEVICE explicit TableCopy(int threads = blockDim.x) : threads(threads) {
        QGEN_UNROLL for (int i = 0; i < IN_FLIGHT; i++)
            if (const int item = threadIdx.x + i * threads; item < ITEMS) first[i] = load(item);
    }

    QGEN_DEVICE const uint32_t *finish(uint8_t *shared) const {
        QGEN_UNROLL for (int i = 0; i < IN_FLIGHT; i++)
            if (const int item = threadIdx.x + i * threads; item < ITEMS) store(shared, item, first[i]);
        QGEN_ROLLED for (int item = threadIdx.x + IN_FLIGHT * threads; ITEMS > 0 && item < ITEMS; item += threads)
            store(shared, item, load(item));
        return ITEMS ? reinterpret_cast<const uint32_t *>(shared) : F::global_table();
    }

  private:
    // A word that is stored several times, or else 16 bytes.
    QGEN_STATIC uint4 load(int item) {
        const uint32_t *words = F::global_table();
        return F::TABLE_COPIES > 1 ? uint4{words[item], words[item], words[item], words[item]}
                                   : reinterpret_cast<const uint4 *>(words)[item];
    }
    QGEN_STATIC void store(uint8_t *shared, uint32_t item, uint4 bytes) {
        QGEN_UNROLL for (int i = 0; i < SPREAD; i++)  // neighbouring lanes start in different banks
            reinterpret_cast<uint4 *>(shared)[item * SPREAD + (i + item * SPREAD / 8) % SPREAD] = bytes;
    }

    int threads;  // the first so many take part
    uint4 first[IN_FLIGHT + !IN_FLIGHT];
};

// ---- The language's operators

QGEN_DEVICE float quotient(float dividend, float divisor) { return dividend / divisor; }
QGEN_DEVICE int32_t byte_of_sixteen(uint4 table, uint32_t index) {
    const uint32_t selector = (index & 7) * 0x1111 + 0x8880;  // the byte, then three copies of its sign
    return index & 8 ? prmt(table.z, table.w, selector) : prmt(table.x, table.y, selector);
}

}  // namespace qgen
