// Rounds tokens for mmvq.slang. The p.shares workgroups (x) of a token (y) take its chunks of 8 columns in turn.
#pragma once
#include "measure.slang"
#include "records.slang"
#include "token_tiles.slang"
#if HADAMARD
#include "rotation.slang"
#endif

void prepare_panels() {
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
#if HADAMARD
        const Rounded q = rounded(rotated(raw, input, chunk, norming));
#else
        const Rounded q = rounded(gained({raw.low * norming, raw.high * norming}, chunk));
#endif
        const Address to =
            record_of(place / uint(p.tile_tokens), chunk / 32) + place % uint(p.tile_tokens) * (16 * RECORD_PIECES);
        store_levels(to + 4 * levels_word(chunk), q.levels);
        if (chunk % 4 == 0) store4(to + 4 * scale_word(chunk), asuint(q.scale));
        if (chunk % 2 == 0) store4(to + 4 * sum_word(chunk), asuint(q.sum));
    }
}
QGEN_SHADER(prepare_panels)
