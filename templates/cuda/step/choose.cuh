// The end of a step: bans, the repetition penalty, and the likeliest token. draw.cuh samples one instead.
// `splits` thread blocks share out a sequence's logits, and the last to end merges their results.
#pragma once
#include "step_arguments.cuh"
#include "values.cuh"

namespace qgen {

constexpr int FOURS_AT_ONCE = 4;  // that one thread loads

// One thread calls this for each sequence.
QGEN_DEVICE void commit(const Choice &c, int sequence, int token) {
    Sequence &own = c.sequences[sequence];
    c.tokens[sequence] = c.chosen[sequence * CHOSEN_STEPS + own.written % CHOSEN_STEPS] = token;
    if (token >= 0) c.seen[int64_t(sequence) * (c.stride / 32) + token / 32] |= 1u << token % 32;
    own.length++, own.written++;
}

// Of equal logits the first wins, and a NaN counts as infinity.
struct Best {
    float logit = negative_infinity();
    int token = 0x7fffffff;

    QGEN_DEVICE void take(float other, int its_token) {
        if (other != other) other = infinity();
        if (other > logit || (other == logit && its_token < token)) logit = other, token = its_token;
    }
    QGEN_DEVICE void take(float2 stored) { take(stored.x, as_bits(stored.y)); }
    QGEN_DEVICE void merge_warp() {
        QGEN_UNROLL for (int mask = 1; mask < 32; mask *= 2) take(shuffle_xor(logit, mask), shuffle_xor(token, mask));
    }
    QGEN_DEVICE float2 stored() const { return {logit, as_float(token)}; }
    QGEN_DEVICE bool is_finite() const { return magnitude(logit) < infinity(); }
};

// A warp merges what the splits have stored; there are at most 32.
QGEN_DEVICE Best best_of(const Choice &c, int sequence) {
    const uint2 stored = load8(c.parts + sequence * c.splits + smaller(lane_index(), c.splits - 1));
    Best best = {as_float(stored.x), int(stored.y)};
    best.merge_warp();
    return best;
}

// Calls `visit` with each of some logits, and its token. The range counts fours.
template <class Visit> QGEN_DEVICE void each_logit(const Choice &c, int sequence, Range fours, Visit visit) {
    const float *logits = c.logits + int64_t(sequence) * c.stride;
    QGEN_ROLLED for (int first = fours.begin + threadIdx.x; first < fours.end; first += FOURS_AT_ONCE * blockDim.x) {
        uint4 raw[FOURS_AT_ONCE] = {};
        QGEN_UNROLL for (int i = 0; i < FOURS_AT_ONCE; i++)
            if (const int four = first + i * blockDim.x; four < fours.end) raw[i] = load16(logits + 4 * four);
        QGEN_UNROLL for (int i = 0; i < FOURS_AT_ONCE; i++) {
            const int token = 4 * (first + i * blockDim.x), end = smaller(4 * fours.end, c.vocabulary);
            const uint32_t bits[] = {raw[i].x, raw[i].y, raw[i].z, raw[i].w};
            QGEN_UNROLL for (int j = 0; j < 4; j++)
                if (token + j < end) visit(as_float(bits[j]), token + j);
        }
    }
}

// Makes them the model's logits.
QGEN_DEVICE void complete_logits(const Choice &c, int sequence, Range fours) {
    float4 *logits = reinterpret_cast<float4 *>(c.logits + int64_t(sequence) * c.stride);
    const float4 *rests = reinterpret_cast<const float4 *>(c.rests) + int64_t(sequence) * (c.stride / 4);
    const float factor = c.divisor ? reciprocal(c.divisor) : 1;
    QGEN_ROLLED for (int first = fours.begin + threadIdx.x; first < fours.end; first += FOURS_AT_ONCE * blockDim.x) {
        float4 a[FOURS_AT_ONCE] = {}, b[FOURS_AT_ONCE] = {};
        QGEN_UNROLL for (int i = 0; i < FOURS_AT_ONCE; i++)
            if (const int four = first + i * blockDim.x; four < fours.end)
                a[i] = logits[four], b[i] = c.rests ? rests[four] : float4{};
        QGEN_UNROLL for (int i = 0; i < FOURS_AT_ONCE; i++) {
            float4 v = (a[i] + b[i]) * factor;
            if (c.cap) v = {capped(v.x, c.cap), capped(v.y, c.cap), capped(v.z, c.cap), capped(v.w, c.cap)};
            if (const int four = first + i * blockDim.x; four < fours.end) logits[four] = v;
        }
    }
}

// Shared memory: a pair of floats for each warp.
QGEN_DEVICE void choose(const Choice &c) {
    const int sequence = blockIdx.x / c.splits, split = blockIdx.x % c.splits, each = divide_up(c.stride / 4, c.splits);
    let_next_kernel_start();
    wait_for_inputs();
    const Range fours = {split * each, smaller((split + 1) * each, c.stride / 4)};
    const int bans = load4(&c.sampling->ban_count), written = load4(&c.sequences[sequence].written);
    const float penalty = as_float(load4(&c.sampling->penalty));
    const uint32_t *seen = c.seen + int64_t(sequence) * (c.stride / 32);
    if (c.rests || c.divisor || c.cap) {
        complete_logits(c, sequence, fours);
        if (bans) sync_threads();
    }
    QGEN_ROLLED for (int i = threadIdx.x; i < bans; i += blockDim.x)
        if (const Ban ban = c.sampling->bans[i];
            written < ban.steps && ban.token / 4 >= fours.begin && ban.token / 4 < fours.end)
            c.logits[int64_t(sequence) * c.stride + ban.token] = negative_infinity();
    if (bans) sync_threads();
    Best best;
    each_logit(c, sequence, fours, [&](float logit, int token) {
        if (penalty != 1 && seen[token / 32] >> token % 32 & 1)
            c.logits[int64_t(sequence) * c.stride + token] = logit = logit < 0 ? logit * penalty : logit / penalty;
        best.take(logit, token);
    });
    float2 *warps = reinterpret_cast<float2 *>(shared_memory());
    best.merge_warp();
    if (lane_index() == 0) warps[threadIdx.x / 32] = best.stored();
    sync_threads();
    if (threadIdx.x == 0) {
        for (int warp = 1; warp < warp_count(); warp++) best.take(warps[warp]);
        c.parts[blockIdx.x] = best.stored();
    }
    if (!c.is_greedy || !is_last_to_arrive(c.counters + sequence, c.splits) || threadIdx.x >= 32) return;
    best = best_of(c, sequence);
    if (lane_index() == 0) commit(c, sequence, best.is_finite() ? best.token : -1);
}

}  // namespace qgen
