// The one or two tokens that MMVQ's thread block rounds itself, into shared memory. A Panel holds one panel of one
// token, and has `store` for what the format's Rounding gives, and a float `squares` for a norm.
#pragma once
#include "norm.cuh"
#include "rounding.cuh"
#include "token_tiles.cuh"

namespace qgen {

template <class F, class Panel, int TOKENS, int STRIPS> class OwnTokens {
    using R = RoundingOf<F>;

  public:
    static constexpr int SHARED_BYTES_A_BLOCK = TOKENS * sizeof(Panel);  // for each panel of a token's columns

    QGEN_DEVICE OwnTokens(const Product &p, const TokenTile &tile, uint8_t *shared)
        : x(reinterpret_cast<Panel *>(shared)) {
        QGEN_UNROLL for (int token = 0; token < TOKENS; token++) inputs[token] = input_of(p, tile.first + token);
        QGEN_UNROLL for (int token = 0; token < TOKENS; token++)
            if (const int64_t at = 128 * thread_in_grid(); at < p.columns * type_bytes(p.type))
                prefetch_to_l2(inputs[token] + at);
        prefetch_gains(p);
    }

    // Calls `then` once, as soon as this warp's first values are there.
    template <class Then> QGEN_DEVICE void round(const Product &p, Then then) {
        if (p.norm)
            round_normed(p, then);
        else
            round_panels(p, {warp_index(), p.panels()}, warp_count(), then);
        sync_threads();
    }

    // Takes every `step`th of the panels. Many loads are in flight at once, so that their latency is paid once.
    template <class Then> QGEN_DEVICE void round_panels(const Product &p, Range panels, int step, Then then) {
        constexpr int IN_FLIGHT = (4 * STRIPS + TOKENS - 1) / TOKENS;
        QGEN_ROLLED for (int first = panels.begin; first < panels.end; first += IN_FLIGHT * step) {
            EightValues raw[IN_FLIGHT][TOKENS];
            QGEN_UNROLL for (int i = 0; i < IN_FLIGHT; i++)
                QGEN_UNROLL for (int token = 0; token < TOKENS; token++)
                    raw[i][token].load(p, inputs[token], TILE_COLUMNS * (first + i * step) + 8 * lane_index());
            QGEN_UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
                if (first + i * step >= panels.end) break;
                QGEN_UNROLL for (int token = 0; token < TOKENS; token++)
                    x[(first + i * step) * TOKENS + token].store(R::rounded(p.type, raw[i][token]));
                if (i == 0 && first == panels.begin) then();
            }
        }
        if (panels.size() <= 0) then();
    }

  protected:
    QGEN_DEVICE const Panel *tokens_of(int panel) const { return x + panel * TOKENS; }

  private:
    template <class Then> QGEN_DEVICE void round_normed(const Product &p, Then then) {
        const auto squares_of = [&](int token) {
            return [=](int panel) -> float & { return x[panel * TOKENS + token].squares; };
        };
        NormedToken<1> tokens[TOKENS];
        QGEN_UNROLL for (int token = 0; token < TOKENS; token++) tokens[token].load(p, inputs[token]);
        QGEN_UNROLL for (int token = 0; token < TOKENS; token++) tokens[token].measure(p, squares_of(token));
        then();
        sync_threads();
        QGEN_UNROLL for (int token = 0; token < TOKENS; token++)
            tokens[token].apply(p, squares_of(token),
                                [&](int panel, float (&v)[8]) { x[panel * TOKENS + token].store(R::rounded(v)); });
    }

    const uint8_t *inputs[TOKENS];
    Panel *x;  // [panel][token]
};

}  // namespace qgen
