// Samples a token, after choose.cuh has found the highest logit: temperature, top-k, top-p and min-p, in that order.
//
// A thread block takes a sequence. Nothing is sorted: each cut, and the draw itself, is a search for the place where a
// running sum reaches a target, by histograms of 10 bits at a time. The sums are integers, so a seed repeats exactly.
#pragma once
#include "choose.cuh"

namespace qgen {

constexpr int BINS = 1024, MOST_GATHERED = 2048;

struct DrawMemory {
    float2 gathered[MOST_GATHERED];  // a logit and its token
    uint32_t bins[BINS], warps[32], found_bin, found_rest;
    int count, padding;
};

// The tokens that may still be drawn. Once a cut leaves few, they are gathered, and later searches read only those.
struct Candidates {
    const Choice &c;
    DrawMemory &memory;
    int count = MOST_GATHERED + 1;

    template <class Visit> QGEN_DEVICE void each(Visit visit) const {
        if (count > MOST_GATHERED) return each_logit(c, blockIdx.x, {0, c.stride / 4}, visit);
        QGEN_ROLLED for (int i = threadIdx.x; i < count; i += BINS) visit(memory.gathered[i].x, as_bits(memory.gathered[i].y));
    }
    template <class Test> QGEN_DEVICE void keep(Test is_kept) {
        if (count <= MOST_GATHERED) return;
        if (threadIdx.x == 0) memory.count = 0;
        sync_threads();
        each([&](float logit, int token) {
            if (!is_kept(logit, token)) return;
            if (const int i = take_number(&memory.count); i < MOST_GATHERED) memory.gathered[i] = {logit, as_float(token)};
        });
        sync_threads();
        count = memory.count;
    }
};

// The sum over the thread block, of numbers whose sum is below 2^51.
QGEN_DEVICE uint64_t sum_of_threads(DrawMemory &memory, uint64_t own) {
    const uint32_t high = sum_of_warp(uint32_t(own >> 20)), low = sum_of_warp(uint32_t(own) % (1 << 20));
    if (lane_index() == 0) memory.bins[threadIdx.x / 32] = high, memory.bins[32 + threadIdx.x / 32] = low;
    sync_threads();
    const uint2 parts = {memory.bins[lane_index()], memory.bins[32 + lane_index()]};
    sync_threads();
    return (uint64_t(sum_of_warp(parts.x)) << 20) + sum_of_warp(parts.y);
}

// The least key at which the amounts of the tokens with keys up to it reach `target_of(total)`, which is from 1 to the
// total. `item(logit, token)` gives a token's key, of 10 * DIGITS bits, and its amount. There is a thread for each bin.
// A cut may drop the candidates beyond that key.
template <int DIGITS, bool IS_CUT, class Item, class Target>
QGEN_DEVICE uint32_t reaching_key(Candidates &candidates, Item item, Target target_of) {
    DrawMemory &memory = candidates.memory;
    uint32_t prefix = 0, target = 0;
    QGEN_ROLLED for (int shift = 10 * (DIGITS - 1); shift >= 0; shift -= 10) {
        memory.bins[threadIdx.x] = 0;
        sync_threads();
        candidates.each([&](float logit, int token) {
            const uint2 own = item(logit, token);
            if (own.y && own.x >> shift >> 10 == prefix) add_to(memory.bins + (own.x >> shift) % BINS, own.y);
        });
        sync_threads();
        const uint32_t own = memory.bins[threadIdx.x];
        uint32_t running = running_sum_of_warp(own);
        if (lane_index() == 31) memory.warps[threadIdx.x / 32] = running;
        sync_threads();
        const uint32_t of_warp = memory.warps[lane_index()];
        running += sum_of_warp(lane_index() < threadIdx.x / 32 ? of_warp : 0);
        if (shift == 10 * (DIGITS - 1)) target = target_of(sum_of_warp(of_warp));
        if (running - own < target && target <= running)
            memory.found_bin = threadIdx.x, memory.found_rest = target - (running - own);
        sync_threads();
        prefix = prefix * BINS + memory.found_bin, target = memory.found_rest;
        if (IS_CUT && shift == 10 * (DIGITS - 1))
            candidates.keep([&](float logit, int token) { return item(logit, token).x >> shift <= prefix; });
    }
    return prefix;
}

// The finalizer of SplitMix64.
QGEN_DEVICE uint64_t scrambled(uint64_t n) {
    n = (n ^ n >> 30) * 0xbf58476d1ce4e5b9ull, n = (n ^ n >> 27) * 0x94d049bb133111ebull;
    return n ^ n >> 31;
}

QGEN_DEVICE void draw(const Choice &c) {
    constexpr float FARTHEST = 63, KEY_UNIT = 0x1p24f, ALL = 0x1p31f;  // keys have 30 bits, and amounts add up to 31
    Candidates candidates = {c, *reinterpret_cast<DrawMemory *>(shared_memory())};
    wait_for_inputs();
    const Sampling &sampling = *c.sampling;
    const uint64_t draws = uint64_t(blockIdx.x) << 32 | load4(&c.sequences[blockIdx.x].written);
    const Best best = best_of(c, blockIdx.x);
    if (!best.is_finite()) return threadIdx.x ? void() : commit(c, blockIdx.x, -1);

    // A token's probability is 2^-distance of the best one's, and its key is that distance.
    const float sharpness = smaller(LOG2_E / sampling.temperature, 1e30f);
    const auto distance = [&](float logit) { return smaller((best.logit - logit) * sharpness, FARTHEST); };
    const auto key = [&](float logit) { return uint32_t(distance(logit) * KEY_UNIT); };
    uint32_t cut = uint32_t(FARTHEST * KEY_UNIT) - 1;
    if (sampling.top_k) {
        const auto one = [&](float logit, int) { return uint2{key(logit), key(logit) <= cut}; };
        cut = reaching_key<3, true>(candidates, one, [&](uint32_t total) { return smaller(total, uint32_t(sampling.top_k)); });
    }

    uint64_t shares = 0;
    const auto share = [&](float logit) { return key(logit) <= cut ? power_of_two(-distance(logit)) : 0; };
    candidates.each([&](float logit, int) { shares += uint32_t(share(logit) * 0x1p30f); });
    const float unit = ALL * 0x1p30f / float(sum_of_threads(candidates.memory, shares));
    const auto amount = [&](float share) { return uint32_t(multiply_add(share, unit, 0.5f)); };
    if (sampling.top_p < 1) {
        const auto mass = [&](float logit, int) { return uint2{key(logit), amount(share(logit))}; };
        const auto target = [&](uint32_t total) { return smaller(uint32_t(sampling.top_p * total) + 1, total); };
        cut = reaching_key<3, true>(candidates, mass, target);
    }

    // Any order of the tokens will do. With the low bits first, neighbours do not queue for one bin.
    const auto swapped = [](uint32_t token) { return token % BINS * BINS + token / BINS; };
    const float least_share = sampling.least_share;
    const auto candidate = [&](float logit, int token) {
        return uint2{swapped(token), share(logit) >= least_share ? amount(share(logit)) : 0};
    };
    const uint64_t seed = scrambled(uint64_t(sampling.seed_high) << 32 | sampling.seed_low);
    const uint64_t random = scrambled(seed + draws * 0x9e3779b97f4a7c15ull) >> 32;
    const auto target = [&](uint32_t total) { return uint32_t(random * total >> 32) + 1; };
    const uint32_t drawn = reaching_key<2, false>(candidates, candidate, target);
    if (threadIdx.x == 0) commit(c, blockIdx.x, swapped(drawn));
}

}  // namespace qgen
