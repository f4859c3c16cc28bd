// Reading inputs and writing y, in any of their types.
#pragma once
#include "arguments.cuh"
#include "threads.cuh"

namespace qgen {

constexpr float LOG2_E = 1.44269504f;

QGEN_DEVICE float not_a_number() { return as_float(0x7fc00000); }
QGEN_DEVICE float infinity() { return as_float(0x7f800000); }
QGEN_DEVICE float negative_infinity() { return -infinity(); }
QGEN_DEVICE int type_bytes(Type type) { return type == FLOAT32 ? 4 : 2; }

// cap * tanh(v / cap)
QGEN_DEVICE float capped(float v, float cap) {
    return multiply_add(-2 * cap, reciprocal(1 + power_of_two(v * (2 * LOG2_E * reciprocal(cap)))), cap);
}

QGEN_DEVICE float4 as_floats(uint4 v) { return {as_float(v.x), as_float(v.y), as_float(v.z), as_float(v.w)}; }
QGEN_DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
QGEN_DEVICE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
QGEN_DEVICE float4 multiply_add(float4 a, float4 b, float4 c) {
    return {multiply_add(a.x, b.x, c.x), multiply_add(a.y, b.y, c.y), multiply_add(a.z, b.z, c.z),
            multiply_add(a.w, b.w, c.w)};
}
QGEN_DEVICE float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }

QGEN_DEVICE float2 widen(Type type, uint32_t pair) {
    if (type == FLOAT16) return {from_f16(pair), from_f16(pair >> 16)};
    return {as_float(pair << 16), as_float(pair & 0xffff0000)};
}
QGEN_DEVICE uint32_t narrow(Type type, float low, float high) {
    return type == FLOAT16 ? to_f16x2(low, high) : to_bf16x2(low, high);
}

QGEN_DEVICE const uint8_t *input_of(const Product &p, int token) {
    return p.x + p.sharing.quotient(token) * p.x_stride;
}

QGEN_DEVICE int64_t id_of(const Product &p, int64_t token) {
    if (p.id_bytes == 4) return int32_t(load4(p.ids + 4 * token));
    const uint2 id = load8(p.ids + 8 * token);
    return int64_t(uint64_t(id.y) << 32 | id.x);
}

QGEN_DEVICE float load_one(Type type, const uint8_t *values, int64_t index) {
    return type == FLOAT32 ? as_float(load4(values + 4 * index)) : widen(type, load2(values + 2 * index)).x;
}

QGEN_DEVICE void store_one(Type type, uint8_t *values, int64_t index, float value) {
    if (type == FLOAT32)
        reinterpret_cast<float *>(values)[index] = value;
    else
        reinterpret_cast<uint16_t *>(values)[index] = uint16_t(narrow(type, value, 0));
}

QGEN_DEVICE void store_two(Type type, uint8_t *values, int64_t index, float2 v) {  // `index` is even
    if (type == FLOAT32)
        *reinterpret_cast<float2 *>(values + 4 * index) = v;
    else
        *reinterpret_cast<uint32_t *>(values + 2 * index) = narrow(type, v.x, v.y);
}

// Eight neighbouring activations, not yet converted: the load can then be issued long before they are needed.
struct alignas(16) EightValues {
    uint4 first, second;

    QGEN_DEVICE void load(Type type, const uint8_t *from, bool is_inside) {
        first = second = {};  // past the last column, zeros cancel whatever pads the tile
        if (is_inside) first = load16(from);
        if (is_inside && type == FLOAT32) second = load16(from + 16);
    }
    QGEN_DEVICE void load(Type type, const uint8_t *values, int column, int columns) {
        load(type, values + column * type_bytes(type), column < columns);
    }

    QGEN_DEVICE void convert(Type type, float (&values)[8]) const {
        const uint32_t words[] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
        if (type == FLOAT32) {
            QGEN_UNROLL for (int i = 0; i < 8; i++) values[i] = as_float(words[i]);
        } else {
            QGEN_UNROLL for (int i = 0; i < 4; i++) {
                const float2 pair = widen(type, words[i]);
                values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
            }
        }
    }
};

// Four neighbouring values, aligned to their size together and not yet converted.
struct FourValues {
    uint4 raw;

    QGEN_DEVICE void load(Type type, const uint8_t *values, int64_t index) {
        if (type == FLOAT32) {
            raw = load16(values + 4 * index);
        } else {
            const uint2 pairs = load8(values + 2 * index);
            raw.x = pairs.x, raw.y = pairs.y;
        }
    }
    QGEN_DEVICE float4 convert(Type type) const {
        const float2 low = widen(type, raw.x), high = widen(type, raw.y);
        return type == FLOAT32 ? as_floats(raw) : float4{low.x, low.y, high.x, high.y};
    }
};

QGEN_DEVICE void store_aligned_four(Type type, uint8_t *values, int64_t index, float4 v) {
    if (type == FLOAT32)
        *reinterpret_cast<float4 *>(values + 4 * index) = v;
    else
        *reinterpret_cast<uint2 *>(values + 2 * index) = {narrow(type, v.x, v.y), narrow(type, v.z, v.w)};
}

// With 16-bit values that is one store, so that neighbouring lanes write whole sectors.
QGEN_DEVICE void store_aligned_eight(Type type, uint8_t *values, int64_t index, float4 a, float4 b) {
    if (type == FLOAT32)
        return store_aligned_four(FLOAT32, values, index, a), store_aligned_four(FLOAT32, values, index + 4, b);
    *reinterpret_cast<uint4 *>(values + 2 * index) = {narrow(type, a.x, a.y), narrow(type, a.z, a.w),
                                                      narrow(type, b.x, b.y), narrow(type, b.z, b.w)};
}

}  // namespace qgen
