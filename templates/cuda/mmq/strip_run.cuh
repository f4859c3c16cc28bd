// Copies the tiles of some neighbouring strips to shared memory, one panel after another. One lane calls the copying.
#pragma once
#include "arguments.cuh"

namespace qgen {

constexpr int STRIP_SCALE_BYTES = TILE_ROWS * sizeof(float2);

template <class F, int STRIPS> class StripRun {
  public:
    // `first` is even. Past the matrix's last strip, nothing is copied, and a stage keeps stale bits.
    QGEN_DEVICE StripRun(const Product &p, int expert, int first, int panel)
        : p(p), expert(expert), first(first), count(smaller(STRIPS, p.all_strips() - first)) {
        QGEN_UNROLL for (int odd = 0; odd < 2; odd++)
            from[odd] = p.matrix_of(odd).tiles + (index_of(odd) * p.panels() + panel) * F::TILE_BYTES;
        step = int64_t(p.panels()) * (2 * F::TILE_BYTES) >> p.gated();
    }

    QGEN_DEVICE int bytes(bool with_scales) const { return count * (F::TILE_BYTES + with_scales * STRIP_SCALE_BYTES); }
    QGEN_DEVICE void advance() { from[0] += F::TILE_BYTES, from[1] += F::TILE_BYTES; }

    // Its instructions take their turns from a multiplying warp, so the usual case has no branch.
    QGEN_DEVICE void copy_tiles(uint8_t *to, uint64_t *barrier) const {
        const auto copy = [&](int n) {
            start_bulk_copy(to + n * F::TILE_BYTES, (n % 2 ? from[1] : from[0]) + n / 2 * step, F::TILE_BYTES, barrier);
        };
        if (QGEN_RARELY(count < STRIPS)) {
            QGEN_ROLLED for (int n = 0; n < count; n++) copy(n);
        } else {
            QGEN_UNROLL for (int n = 0; n < STRIPS; n++) copy(n);
        }
    }

    QGEN_DEVICE void copy_row_scales(float2 *to, uint64_t *barrier) const {
        QGEN_ROLLED for (int n = 0; n < count; n++) {
            const float2 *scales = p.matrix_of(n).row_scales + index_of(n) * TILE_ROWS;
            start_bulk_copy(to + n * TILE_ROWS, scales, STRIP_SCALE_BYTES, barrier);
        }
    }

  private:
    QGEN_DEVICE int64_t index_of(int n) const { return p.index_of(expert, first + n); }

    const Product &p;
    int expert, first, count;
    const uint8_t *from[2];  // of the first two strips, which lie in two matrices if there is a gate
    int64_t step;            // from a strip to the next but one
};

}  // namespace qgen
