// Lays tokens out for mmq.slang, as f16 [tile][32-group][token of the tile][16 words]. A workgroup takes a token (y).
//
// A power of two brings the token into f16's range. MMQ decodes lane t's 8 weights to the words (0, 2), (1, 3), (4, 6)
// and (5, 7), or float levels in their order. Nibble 4t + i of WORD_PLACES says where in the group it then multiplies
// word i.
#pragma once
#include "measure.slang"
#include "operators.slang"
#include "token_tiles.slang"
#if HADAMARD
#include "rotation.slang"
#endif

static const uint KEPT = 4;  // a thread's first chunks stay in registers, and any others are read twice

QGEN_DEVICE void store_chunk(Address token, Address input, uint chunk, Eight raw, float gain) {
#if HADAMARD
    const Eight v = rotated(raw, input, chunk, gain);
#else
    const Eight v = times(gained(raw, chunk), gain);
#endif
#if FLOAT_LEVELS
    const uint4 words = to_halves(v);
#else
    const uint4 words = uint4(to_f16x2(v.low.xz), to_f16x2(v.low.yw), to_f16x2(v.high.xz), to_f16x2(v.high.yw));
#endif
    const Address group = token + uint64_t(chunk / 4) * p.tile_tokens * 64;
    const uint own_places = uint(uint64_t(WORD_PLACES) >> 16 * (chunk % 4));
    QGEN_UNROLL for (int i = 0; i < 4; i++) store4(group + 4 * (own_places >> 4 * i & 15), words[i]);
}

void prepare_f16() {
    const uint token = workgroup().y, chunks = panels() * TILE_COLUMNS / 8, thread = thread_index();
    const int place = place_of(token);
    if (place < 0) return;
    const Address input = input_of(token);
    RawEight kept[KEPT] = {};
    Sizes sizes = {0, 0};
    QGEN_INNER for (uint i = 0; i < KEPT; i++) kept[i].load(p.type, input, i * THREADS + thread);
    QGEN_INNER for (uint i = 0; i < KEPT; i++)
        sizes.add(kept[i].convert(p.type, i * THREADS + thread), i * THREADS + thread);
    for (uint chunk = KEPT * THREADS + thread; chunk < chunks; chunk += THREADS)
        sizes.add(load_eight(p.type, input, chunk), chunk);
    sizes.join();

#if HADAMARD
    const float gain = gain_for(asfloat(sizes.peak)) * (1.0 / 16);  // a rotation can make the peak 16 times larger
#else
    const float gain = gain_for(asfloat(sizes.peak));
#endif
    if (thread == 0)
        store4(p.scratch + p.token_scales_at + 4 * place, asuint(inverse_of_power(gain) * sizes.norming()));
    const uint line = place % uint(p.tile_tokens);
    const Address to = p.scratch + uint64_t(place - line) * chunks * 16 + 64 * line;
    QGEN_INNER for (uint i = 0; i < KEPT; i++) {
        const uint chunk = i * THREADS + thread;
        if (chunk < chunks) store_chunk(to, input, chunk, kept[i].convert(p.type, chunk), gain);
    }
    for (uint chunk = KEPT * THREADS + thread; chunk < chunks; chunk += THREADS)
        store_chunk(to, input, chunk, load_eight(p.type, input, chunk), gain);
}
QGEN_SHADER(prepare_f16)
