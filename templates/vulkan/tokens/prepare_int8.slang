// Rounds tokens for mmvq.slang. The p.shares workgroups (x) of a token (y) take its chunks of 8 columns in turn.
#pragma once
#include "int8.slang"
#include "measure.slang"
#include "token_tiles.slang"

void prepare_int8() {
    const uint token = workgroup().y, chunks = panels() * TILE_COLUMNS / 8;
    const int place = place_of(token);
    if (place < 0) return;
    const Address input = input_of(token);
    Sizes sizes = {0, 0};
    if (p.norm != 0) {
        for (uint chunk = thread_index(); chunk < chunks; chunk += THREADS)
            sizes.add(load_eight(p.type, input, chunk), chunk);
        sizes.join();
    }
    const float norming = sizes.norming();
    for (uint chunk = workgroup().x * THREADS + thread_index(); chunk < chunks; chunk += p.shares.value * THREADS) {
        const Eight raw = load_eight(p.type, input, chunk);
        const Rounded q = round_to_int8(gained({raw.low * norming, raw.high * norming}, chunk));
        const Address to =
            record_of(place / uint(p.tile_tokens), chunk / 32) + place % uint(p.tile_tokens) * (16 * RECORD_PIECES);
        store8(to + 4 * levels_word(chunk), q.levels);
        if (chunk % 4 == 0) store4(to + 4 * scale_word(chunk), asuint(q.scale));
        if (chunk % 2 == 0) store4(to + 4 * sum_word(chunk), asuint(q.sum));
    }
}
QGEN_SHADER(prepare_int8)
