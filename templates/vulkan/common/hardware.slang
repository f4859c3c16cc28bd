// Memory, threads and single instructions. No subgroup size is assumed, but every subgroup is full.
#pragma once

#define QGEN_DEVICE [ForceInline]
#define QGEN_STATIC [ForceInline] static
#define QGEN_ROLLED [loop]
#if COMPACT  // a CPU's driver compiles long code slowly
#define QGEN_UNROLL [loop]
#define QGEN_INNER [loop]
#else
#define QGEN_UNROLL [ForceUnroll]  // by Slang, so that the index can choose among a tile's bits
#define QGEN_INNER [unroll]  // by the driver, which is faster at it
#endif

// ---- Memory

typedef uint64_t Address;

QGEN_DEVICE uint4 load16(Address at) { return loadAligned<16>((uint4 *)at); }
QGEN_DEVICE uint2 load8(Address at) { return loadAligned<8>((uint2 *)at); }
QGEN_DEVICE uint load4(Address at) { return *(uint *)at; }
QGEN_DEVICE uint load2(Address at) { return uint(*(uint16_t *)at); }
QGEN_DEVICE uint load1(Address at) { return uint(*(uint8_t *)at); }
QGEN_DEVICE void store16(Address at, uint4 value) { storeAligned<16>((uint4 *)at, value); }
QGEN_DEVICE void store8(Address at, uint2 value) { storeAligned<8>((uint2 *)at, value); }
QGEN_DEVICE void store4(Address at, uint value) { *(uint *)at = value; }
QGEN_DEVICE void store2(Address at, uint value) { *(uint16_t *)at = uint16_t(value); }
QGEN_DEVICE void store1(Address at, uint value) { *(uint8_t *)at = uint8_t(value); }

// ---- Threads

QGEN_DEVICE uint subgroup_index() { return spirv_asm { result:$$uint = OpLoad builtin(SubgroupId:uint) }; }
QGEN_DEVICE uint subgroup_count() { return THREADS / WaveGetLaneCount(); }

// Counted through the subgroups, so that a quad, which is four neighbouring threads, always lies within one.
QGEN_DEVICE uint thread_index() { return subgroup_index() * WaveGetLaneCount() + WaveGetLaneIndex(); }
QGEN_DEVICE void sync_threads() { GroupMemoryBarrierWithGroupSync(); }

QGEN_DEVICE uint shuffle(uint value, uint lane) {
    return spirv_asm {
        OpCapability GroupNonUniformShuffle;
        result:$$uint = OpGroupNonUniformShuffle Subgroup $value $lane
    };
}
QGEN_DEVICE uint shuffle_xor(uint value, uint mask) {
    return spirv_asm {
        OpCapability GroupNonUniformShuffle;
        result:$$uint = OpGroupNonUniformShuffleXor Subgroup $value $mask
    };
}
QGEN_DEVICE float shuffle_xor(float value, uint mask) { return asfloat(shuffle_xor(asuint(value), mask)); }

// From one of `count` neighbouring threads.
QGEN_DEVICE uint shuffle_among(uint count, uint value, uint source) {
    return shuffle(value, WaveGetLaneIndex() & ~(count - 1) | source);
}

// ---- Numbers

// Without it, a driver may assume that no value is infinite or a NaN.
QGEN_DEVICE void keep_special_values() {
    spirv_asm { OpCapability SignedZeroInfNanPreserve; OpExecutionMode __entryPoint SignedZeroInfNanPreserve 32 };
}

QGEN_DEVICE int dot_signed(uint a, uint b, int sum) {
    return sum + spirv_asm {
        OpCapability DotProduct;
        OpCapability DotProductInput4x8BitPacked;
        result:$$int = OpSDot $a $b 0
    };
}
QGEN_DEVICE uint dot_bytes(uint a, uint b, uint sum) {
    return sum + spirv_asm {
        OpCapability DotProduct;
        OpCapability DotProductInput4x8BitPacked;
        result:$$uint = OpUDot $a $b 0
    };
}

#define smaller min
#define larger max
QGEN_DEVICE float as_float(uint bits) { return asfloat(bits); }
QGEN_DEVICE uint as_bits(float value) { return asuint(value); }
QGEN_DEVICE float magnitude(float value) { return abs(value); }
QGEN_DEVICE float not_a_number() { return asfloat(0x7fc00000); }
QGEN_DEVICE uint divide_up(uint a, uint b) { return (a + b - 1) / b; }
QGEN_DEVICE uint funnel_right(uint low, uint high, int shift) { return low >> shift | high << (32 - shift); }

// A magnitude as bits that sort as it does, with a NaN above all.
QGEN_DEVICE uint size_bits(float value) { return asuint(value) & 0x7fffffff; }

QGEN_DEVICE float2 from_f16x2(uint pair) {
    return spirv_asm { result:$$float2 = OpExtInst glsl450 UnpackHalf2x16 $pair };
}
QGEN_DEVICE float from_f16(uint raw) { return from_f16x2(raw).x; }

// The device chooses the direction in which it rounds.
QGEN_DEVICE uint to_f16x2(float2 pair) { return spirv_asm { result:$$uint = OpExtInst glsl450 PackHalf2x16 $pair }; }
