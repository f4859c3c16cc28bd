// The shape of a Product, and its arrays in any of their types.
#pragma once
#include "arguments.slang"

// A strip is 16 rows, a panel is 256 columns, and a tile is where the two cross.
QGEN_DEVICE uint strips() { return divide_up(p.rows, TILE_ROWS); }
QGEN_DEVICE uint panels() { return divide_up(p.columns, TILE_COLUMNS); }

// A gated product is computed as one matrix whose strips come from `weights` and `gate` in turn.
QGEN_DEVICE uint gated() { return uint(p.activation != UNGATED && p.gate_sums == 0); }
QGEN_DEVICE uint all_strips() { return strips() << gated(); }
QGEN_DEVICE uint index_of(uint expert, uint strip) { return expert * strips() + (strip >> gated()); }

// The first tile of a strip. One past the last strip repeats that.
QGEN_DEVICE Address tiles_of(uint expert, uint strip, uint tile_bytes) {
    const uint real = min(strip, all_strips() - 1);
    const Address tiles = (real & gated()) != 0 ? p.gate.tiles : p.weights.tiles;
    return tiles + uint64_t(index_of(expert, real)) * panels() * tile_bytes;
}

// Where a row has the factor from its header, and then its gain.
QGEN_DEVICE Address row_scales_of(uint expert, uint strip, uint row) {
    const uint real = min(strip, all_strips() - 1);
    const Address scales = (real & gated()) != 0 ? p.gate.row_scales : p.weights.row_scales;
    return scales + 8 * (index_of(expert, real) * TILE_ROWS + row);
}

// For small numbers, such as those of a workgroup's threads.
QGEN_DEVICE uint divided(uint number, Divisor divisor) { return uint(uint64_t(number) * divisor.reciprocal >> 31); }

QGEN_DEVICE Type type_of(int own_type) { return p.type ^ own_type; }
QGEN_DEVICE Address input_of(uint token) { return p.x + int64_t(token / uint(p.sharing.value)) * p.x_stride; }

QGEN_DEVICE int64_t id_of(uint token) {
    if (p.id_bytes == 4) return int(load4(p.ids + 4 * token));
    const uint2 id = load8(p.ids + 8 * token);
    return int64_t(uint64_t(id.y) << 32 | id.x);
}

QGEN_DEVICE float2 widen(Type type, uint pair) {
    return type == FLOAT16 ? from_f16x2(pair) : asfloat(uint2(pair << 16, pair & 0xffff0000));
}

// To the nearest, ties to even, which Vulkan's own conversions do not promise.
QGEN_DEVICE uint narrow(Type type, float value) {
    const uint size = size_bits(value), sign = asuint(value) >> 16 & 0x8000;
    if (size > 0x7f800000) return 0x7fff;
    if (type == BFLOAT16) return sign | (size + 0x7fff + (size >> 16 & 1)) >> 16;
    if (size < 0x38800000) return sign | asuint(asfloat(size) + 0.5) & 0x7ff;  // a subnormal: the addition rounds it
    return sign | min((size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13, 0x7c00);
}

QGEN_DEVICE float load_one(Type type, Address values, int64_t index) {
    if (type == FLOAT32) return asfloat(load4(values + 4 * index));
    return widen(type, load2(values + 2 * index)).x;
}

QGEN_DEVICE void store_one(Type type, Address values, int64_t index, float value) {
    if (type == FLOAT32)
        store4(values + 4 * index, asuint(value));
    else
        store2(values + 2 * index, narrow(type, value));
}

struct Eight {
    float4 low, high;
};

QGEN_DEVICE Eight times(Eight v, float factor) { return {v.low * factor, v.high * factor}; }

QGEN_DEVICE uint4 to_halves(Eight v) {
    return uint4(to_f16x2(v.low.xy), to_f16x2(v.low.zw), to_f16x2(v.high.xy), to_f16x2(v.high.zw));
}
QGEN_DEVICE Eight from_halves(uint4 pairs) {
    return {float4(from_f16x2(pairs.x), from_f16x2(pairs.y)), float4(from_f16x2(pairs.z), from_f16x2(pairs.w))};
}

// A token's columns from 8 * chunk on, not yet converted: the load can then be issued long before they are needed.
struct RawEight {
    uint4 first, second;

    [mutating] QGEN_DEVICE void load(Type type, Address values, uint chunk) {
        const uint half_bytes = type == FLOAT32 ? 16 : 8;
        const Address at = values + 2 * half_bytes * min(chunk, p.columns / 8 - 1);
        first = load16(at);
        second = load16(at + (half_bytes & 16));
    }

    // Past the last column, zeros cancel whatever pads a tile.
    QGEN_DEVICE Eight convert(Type type, uint chunk) {
        if (8 * chunk >= p.columns) return {float4(0), float4(0)};
        if (type == FLOAT32) return {asfloat(first), asfloat(second)};
        return {float4(widen(type, first.x), widen(type, first.y)), float4(widen(type, first.z), widen(type, first.w))};
    }
};

QGEN_DEVICE Eight load_eight(Type type, Address values, uint chunk) {
    RawEight raw = {};
    raw.load(type, values, chunk);
    return raw.convert(type, chunk);
}

QGEN_DEVICE uint peak_bits(Eight v) {
    const uint4 sizes = max(asuint(v.low) & 0x7fffffff, asuint(v.high) & 0x7fffffff);
    return max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
}
