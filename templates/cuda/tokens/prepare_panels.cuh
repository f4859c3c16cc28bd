// Rounds tokens for MMVQ and for the int8 MMQ. A warp takes one panel of one token at a time. R is a Rounding.
#pragma once
#include "norm.cuh"
#include "places.cuh"
#include "rounding.cuh"

namespace qgen {

template <int GROUP, class Places>
QGEN_DEVICE void store_prepared(const Product &p, const Places &places, int panel, Quantized q) {
    using S = Slots<GROUP>;
    const int group = quad_index(), t = place_in_quad();
    const float sum = group_sum<GROUP>(q);
    if (GROUP == 16 && p.is_half_deep) q.levels = by_parts(q.levels);
    places.each(p, [&](const Place &own) {
        const uint32_t place = own.index;
        PreparedPanel &to = p.in_scratch<PreparedPanel>(0)[int64_t(place / 8) * p.panels() + panel];
        const int column = place % 8;
        to.levels[group / 2][4 * column + t][group % 2] = q.levels;
        if (t == 0) to.scales[group / 2][column / 2][group % 2][column % 2] = q.scale;
        if (t % (GROUP / 8) == 0) to.sums[4 * column + S::owner_of(group, S::own_part())][S::slot_of(group)] = sum;
    });
}

template <int, class Places>
QGEN_DEVICE void store_prepared(const Product &p, const Places &places, int panel, const Halves &x) {
    places.each(p, [&](const Place &own) {
        const uint32_t place = own.index;
        PreparedHalves &to = p.in_scratch<PreparedHalves>(0)[int64_t(place / 8) * p.panels() + panel];
        to.pairs[quad_index()][4 * (place % 8) + place_in_quad()] = x.pairs;
        if (lane_index() == 0) to.scales[place % 8] = x.scale;
    });
}

// A thread block takes one panel of 8 tokens.
template <class R> QGEN_DEVICE void prepare_panels(const Product &p) {
    let_next_kernel_start();
    const int panel = blockIdx.x % p.panels(), token = blockIdx.x / p.panels() * 8 + warp_index();
    TokenShare share;
    share.aim(p, input_of(p, token), {panel, panel + 1}, 1);
    if (token < p.tokens) share.prefetch_first(p);
    const R rounding = R::worked_out();
    wait_when_ready();
    if (token >= p.tokens) return;
    store_prepared<R::GROUP>(p, OwnPlace(p, token, nullptr), panel, rounding.rounded(p.type, share.load(p, 0)));
}

// With experts, a thread block takes an input. Shared memory: that of its places.
template <class R> QGEN_DEVICE void prepare_routed_panels(const Product &p) {
    let_next_kernel_start();
    const RoutedPlaces places(p, blockIdx.x, shared_memory());
    TokenShare share;
    share.aim(p, input_of(p, places.first_token));
    wait_when_ready();

    EightValues raw = share.load(p, 0);
    places.find(p);
    QGEN_ROLLED for (int i = 0; share.has(i); i++) {
        const auto rounded = R().rounded(p.type, raw);
        raw = share.load(p, i + 1);
        store_prepared<R::GROUP>(p, places, share.panel(i), rounded);
    }
}

// So it does with a norm. Shared memory: a float for each panel, then from a multiple of 16 bytes, that of its places.
template <class R, class Places> QGEN_DEVICE void prepare_normed_panels(const Product &p) {
    const auto squares = [](int panel) -> float & { return reinterpret_cast<float *>(shared_memory())[panel]; };
    let_next_kernel_start();
    const Places places(p, blockIdx.x, shared_memory() + sizeof(float4) * divide_up(p.panels(), 4));
    prefetch_gains(p);
    TokenShare share;
    share.aim(p, input_of(p, places.first_token));
    const R rounding = R::worked_out();
    wait_when_ready();

    NormedToken<2> token;
    token.load(p, share);
    places.find(p);
    token.measure(p, squares);
    sync_threads();
    token.apply(p, squares,
                [&](int panel, float (&v)[8]) { store_prepared<R::GROUP>(p, places, panel, rounding.rounded(v)); });
}

}  // namespace qgen
