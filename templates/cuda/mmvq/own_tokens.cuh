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
    static constexpr int SHARED_BYTES_A_WARP = 0;

    QGEN_DEVICE OwnTokens(const Product &p, const TokenTile &tile, uint8_t *shared)
        : x(reinterpret_cast<Panel *>(shared)) {
        QGEN_UNROLL for (int token = 0; token < TOKENS; token++) inputs[token] = input_of(p, tile.first + token);
        QGEN_UNROLL for (int token = 0; token < TOKENS; token++)
            if (const int64_t at = 128 * thread_in_grid(); at < p.columns * type_bytes(p.type))
                prefetch_to_l2(inputs[token] + at);
        prefetch_gains(p);
    }

    // The warp will round every `step`th of these panels. This comes before wait_for_inputs().
    QGEN_DEVICE void aim(const Product &p, Range panels, int step) {
        QGEN_UNROLL for (int token = 0; token < TOKENS; token++) shares[token].aim(p, inputs[token], panels, step);
        rounding = R::worked_out();
    }

    // Calls `then` once, after it has asked for this warp's first values.
    template <class Then> QGEN_DEVICE void round(const Product &p, Then then) {
        if (p.norm)
            round_normed(p, then);
        else
            round_plain(p, p.panels(), then);
        sync_threads();
    }

    // For a range of at most so many panels. Many loads are in flight at once, so that their latency is paid once.
    template <class Then> QGEN_DEVICE void round_plain(const Product &p, int most, Then then) {
        constexpr int IN_FLIGHT = (4 * STRIPS + TOKENS - 1) / TOKENS;
        QGEN_ROLLED for (int first = 0; shares[0].panel(first) - shares[0].panel(0) < most; first += IN_FLIGHT) {
            EightValues raw[IN_FLIGHT][TOKENS];
            QGEN_UNROLL for (int i = 0; i < IN_FLIGHT; i++)
                QGEN_UNROLL for (int token = 0; token < TOKENS; token++)
                    raw[i][token] = shares[token].load(p, first + i);
            sync_warp();  // the assembler would otherwise put the later loads off
            if (first == 0) then();
            QGEN_UNROLL for (int i = 0; i < IN_FLIGHT; i++)
                if (shares[0].has(first + i))
                    QGEN_UNROLL for (int token = 0; token < TOKENS; token++)
                        x[shares[0].panel(first + i) * TOKENS + token].store(rounding.rounded(p.type, raw[i][token]));
        }
    }

  protected:
    QGEN_DEVICE const Panel *tokens_of(int panel) const { return x + panel * TOKENS; }

  private:
    template <class Then> QGEN_DEVICE void round_normed(const Product &p, Then then) {
        const auto squares_of = [&](int token) {
            return [=](int panel) -> float & { return x[panel * TOKENS + token].squares; };
        };
        NormedToken<2 / TOKENS> tokens[TOKENS];
        QGEN_UNROLL for (int token = 0; token < TOKENS; token++) tokens[token].load(p, shares[token]);
        QGEN_UNROLL for (int token = 0; token < TOKENS; token++) tokens[token].measure(p, squares_of(token));
        then();
        sync_threads();
        QGEN_UNROLL for (int token = 0; token < TOKENS; token++)
            tokens[token].apply(p, squares_of(token), [&](int panel, float (&v)[8]) {
                x[panel * TOKENS + token].store(rounding.rounded(v));
            });
    }

    const uint8_t *inputs[TOKENS];
    TokenShare shares[TOKENS];
    R rounding;
    Panel *x;  // [panel][token]
};

}  // namespace qgen
