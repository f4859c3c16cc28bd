// What generated decoders are built from. Shaders see a format only through its Decoder, here called F:
//
//   F.load(w, tile, lane)           this lane's bits of a tile of 16 rows x 256 weights
//   F.levels(w, group, half, table) weights 8t to 8t + 7 of a 32-group in row g + 8 * half, as level * F.MULTIPLIER,
//                                   XORed with the constant FLIP
//   F.scale(w, slot, half)          one of the scales that this lane decodes for its quad; likewise offset
//
// With FLOAT_LEVELS, these take the place of F.levels:
//
//   F.exact_level(w, group, half, i) the level of weight 8t + i, in float32
//   F.halves(w, group, half, table)  with HALF_LEVELS, all 8 as f16, over F.HALF_UNIT; only finite levels are right
//
// Lane (g, t) of a tile is number 4g + t. A thread may play several lanes.
#pragma once
#include "arguments.slang"
#include "operators.slang"

QGEN_DEVICE void load_plane<let START : int, let BYTES : int, let N : int>(inout uint words[N], Address plane,
                                                                           int index) {
    const int first = START / 4;
    const Address at = plane + uint(index) * BYTES;
    if (BYTES == 16) {
        const uint4 v = load16(at);
        QGEN_UNROLL for (int i = 0; i < 4; i++) words[(first + i) % N] = v[i];
    } else if (BYTES == 8) {
        const uint2 v = load8(at);
        QGEN_UNROLL for (int i = 0; i < 2; i++) words[(first + i) % N] = v[i];
    } else if (BYTES == 4) {
        words[first] = load4(at);
    } else if (BYTES == 2) {
        words[first] = load2(at);
    } else {
        words[first] = START % 4 != 0 ? words[first] | load1(at) << 16 : load1(at);
    }
}

QGEN_DEVICE uint scaled_byte(uint word, int byte, uint factor, uint addend) {
    return extract(word, 8 * byte, 8) * factor + addend;
}
QGEN_DEVICE uint four_bytes(uint a, uint b, uint c, uint d) {
    return a & 255 | (b & 255) << 8 | (c & 255) << 16 | d << 24;
}
QGEN_DEVICE uint2 low_bytes(uint v[8]) {
    return uint2(four_bytes(v[0], v[1], v[2], v[3]), four_bytes(v[4], v[5], v[6], v[7]));
}

// Bit 2 of a byte chooses between that byte of `clear.x` and of `set.x`, and bit 6 does so for y.
QGEN_DEVICE uint2 apply_signs(uint2 clear, uint2 set, uint choices) {
    const uint2 mask = (uint2(choices >> 2, choices >> 6) & 0x01010101) * 255;
    return clear & ~mask | set & mask;
}

// ---- The table. An offset counts entries, and an Entry is one word or two, or with float levels up to four.

struct Table {
    uint copy;  // the one that this thread reads
};

// Shared memory holds STAGED_COPIES of it, interleaved, so that threads meet less often in a bank.
#ifndef STAGED_COPIES
#define STAGED_COPIES 0
#endif
#if STAGED_COPIES
groupshared Entry staged_table[TABLE_ENTRIES * STAGED_COPIES];
#endif
static const uint STAGED_BYTES = sizeof(Entry) * TABLE_ENTRIES * STAGED_COPIES;

QGEN_DEVICE Entry stored_entry(uint offset) {
    return loadAligned<sizeof(Entry)>((Entry *)(dispatch.table + offset * sizeof(Entry)));
}

// A sync_threads() must follow.
QGEN_DEVICE Table stage_table() {
#if STAGED_COPIES
    static const uint COUNT = TABLE_ENTRIES * STAGED_COPIES;
    QGEN_INNER for (uint first = 0; first < COUNT; first += THREADS) {
        const uint i = first + thread_index();
        if (COUNT % THREADS == 0 || i < COUNT) staged_table[i] = stored_entry(i / STAGED_COPIES);
    }
    return {thread_index() % STAGED_COPIES};
#else
    return {0};
#endif
}

#if FLOAT_LEVELS
typedef Entry Words;
#else
typedef uint2 Words;
#endif
QGEN_DEVICE Words table_entry(Table table, uint offset) {
#if STAGED_COPIES
    return staged_table[offset * STAGED_COPIES + table.copy];
#else
    return stored_entry(offset);
#endif
}
QGEN_DEVICE uint own_copy<let COPIES : int>() { return 0; }  // `table_entry` finds it

#if FLOAT_LEVELS
QGEN_DEVICE uint4 widened(uint entry) { return uint4(entry, 0, 0, 0); }
QGEN_DEVICE uint4 widened(uint2 entry) { return uint4(entry, 0, 0); }
QGEN_DEVICE uint4 widened(uint4 entry) { return entry; }

QGEN_DEVICE uint4 look_up_halves<let WIDTH : int, let N : int>(Table table, uint offsets[N]) {
    uint4 pairs = 0;
    QGEN_UNROLL for (int i = 0; i < N; i++) {
        const uint4 entry = widened(table_entry(table, offsets[i]));
        QGEN_UNROLL for (int word = 0; word < (WIDTH + 1) / 2; word++)
            pairs[i * WIDTH / 2 + word] |= entry[word] << (16 * i * WIDTH % 32);
    }
    return pairs;
}
#else
QGEN_DEVICE uint table_word(Table table, uint offset) { return table_entry(table, offset).x; }

QGEN_DEVICE uint2 look_up<let WIDTH : int, let N : int>(Table table, uint offsets[N]) {
    if (WIDTH == 8) return table_entry(table, offsets[0]);
    uint2 bytes = 0;
    QGEN_UNROLL for (int i = 0; i < N; i++)
        bytes[i * WIDTH / 4] += table_word(table, offsets[i]) << (8 * i * WIDTH % 32);
    return bytes;
}
#endif

// A table of the spec that an expression reads. It lies after the entries.
struct StoredNumbers {
    uint first_byte;
    __subscript(uint index) -> int64_t {
        get { return *(int64_t *)(dispatch.table + first_byte + 8 * index); }
    }
};

// ---- The language's operators

QGEN_DEVICE int byte_of_sixteen(uint4 table, uint index) {
    const uint2 eight = (index & 8) != 0 ? table.zw : table.xy;
    return int(((index & 4) != 0 ? eight.y : eight.x) << (24 - 8 * (index & 3))) >> 24;
}

// Vulkan's division may miss by 2.5 in the last place, which only a product can afford.
QGEN_DEVICE float quotient(float dividend, float divisor) {
#if EXACT_QUOTIENTS
    const uint a = size_bits(dividend), b = size_bits(divisor),
               sign = (asuint(dividend) ^ asuint(divisor)) & 0x80000000;
    if (min(a, b) >= 0x800000 && max(a, b) < 0x7f800000) {
        const uint64_t top = uint64_t(a & 0x7fffff | 0x800000) << 26, bottom = b & 0x7fffff | 0x800000;
        const uint digits = uint(top / bottom) | uint(top % bottom != 0);
        const int bits = int(asuint(float(digits)) >> 23) + int(a >> 23) - int(b >> 23) - 26;
        const uint size = bits <= 0     ? 0
                          : bits >= 255 ? 0x7f800000
                                        : uint(bits) << 23 | asuint(float(digits)) & 0x7fffff;
        return asfloat(sign | size);
    }
#endif
    return dividend / divisor;
}
