// How a warp of MMVQ reads the tokens that prepare_panels.cuh has rounded. There are two ways with one interface:
// `panel_of` gives a panel of 8 tokens, `lane_for` the lane whose values to take, and `read16` and `read8` their bytes.
#pragma once
#include "token_tiles.cuh"

namespace qgen {

template <class Panel> QGEN_DEVICE const Panel *prepared_panels(const Product &p, const TokenTile &tokens, int tile) {
    return p.in_scratch<const Panel>(0) + int64_t(tokens.first / 8 + tile) * p.panels();
}

// From global memory into registers, ahead of their use. The thread block's teams share these reads in L1.
template <class F, class Panel, int TILES, bool STAGED> class PreparedTokens {
  public:
    static constexpr int SHARED_BYTES = 0;

    QGEN_DEVICE PreparedTokens(const Product &p, const TokenTile &tokens, uint8_t *) : count(tokens.count) {
        QGEN_UNROLL for (int tile = 0; tile < TILES; tile++) panels[tile] = prepared_panels<Panel>(p, tokens, tile);
    }

    // Columns past the last token repeat the first, which costs no traffic.
    QGEN_DEVICE int lane_for(int tile, int lane) const { return 8 * tile + lane / 4 < count ? lane : lane % 4; }
    QGEN_DEVICE const Panel &panel_of(int tile, int panel) const { return panels[tile][panel]; }
    QGEN_STATIC uint4 read16(const void *from) { return load16(from); }
    QGEN_STATIC uint2 read8(const void *from) { return load8(from); }

  private:
    const Panel *panels[TILES];
    int count;
};

// Through two stages of the warp's own in shared memory. A load into registers returns only after the weights that
// were asked for before it, and the assembler often waits for it early; a copy holds nothing up.
template <class F, class Panel, int TILES> class PreparedTokens<F, Panel, TILES, true> {
    static constexpr int PANEL_BYTES = sizeof(Panel), STAGE_BYTES = TILES * PANEL_BYTES;
    static_assert(PANEL_BYTES % LINE_BYTES == 0);

  public:
    static constexpr int SHARED_BYTES = 2 * STAGE_BYTES;

    QGEN_DEVICE PreparedTokens(const Product &p, const TokenTile &tokens, uint8_t *shared)
        : memory(shared), count(tokens.count) {
        QGEN_UNROLL for (int tile = 0; tile < TILES; tile++)
            from[tile] = worked_out(reinterpret_cast<const uint8_t *>(prepared_panels<Panel>(p, tokens, tile)) + own());
    }

    // Moves on to the panel that was asked for last, and asks for another. The ring's take() must come between two
    // calls, and wait for all copies.
    QGEN_DEVICE void advance(int panel, bool is_wanted) {
        QGEN_UNROLL for (int tile = 0; tile < TILES; tile++) {
            uint8_t *to = memory + (stage + own()) + tile * PANEL_BYTES;
            const uint8_t *panel_from = from[tile] + uint64_t(uint32_t(panel)) * PANEL_BYTES;
            Panel::template each_run<F>(8 * tile + quad_index() < count, [&](int at, bool is_own) {
                if (is_wanted && is_own) start_copy16(to + at, panel_from + at);
            });
        }
        commit_copies();
        stage = STAGE_BYTES - stage;
    }

    // Columns past the last token hold stale bits.
    QGEN_DEVICE int lane_for(int, int lane) const { return lane; }
    QGEN_DEVICE const Panel &panel_of(int tile, int) const {
        return reinterpret_cast<const Panel *>(memory + stage)[tile];
    }
    QGEN_STATIC uint4 read16(const void *from) { return *static_cast<const uint4 *>(from); }
    QGEN_STATIC uint2 read8(const void *from) { return *static_cast<const uint2 *>(from); }

  private:
    QGEN_STATIC int own() { return 16 * lane_index(); }

    const uint8_t *from[TILES];
    uint8_t *memory;
    int count, stage = 0;
};

}  // namespace qgen
