// Heads on their way from a product to the tensor cores: bias, norm, rotation, and the layout of a tile.
//
// A tile holds one head at 16 places, which are positions or queries, in f16 as [unit of 8 values][place]. Any 8
// neighbouring places of a unit are then one matrix for load_matrices(), and a tile is copied as it stands.
#pragma once
#include "norm.cuh"
#include "step_arguments.cuh"

namespace qgen {

template <int SIZE> struct HeadTile {
    static constexpr int UNITS = (SIZE + 15) / 16 * 2, BYTES = UNITS * TILE_PLACES * 16;

    QGEN_STATIC int unit_at(int unit, int place) { return (unit * TILE_PLACES + place) * 16; }

    // The keys of the positions from 16 * tile on. Their values follow.
    QGEN_STATIC uint8_t *in_cache(const Attention &a, const Sequence &sequence, int key_head, int tile) {
        return sequence.cache + (a.layer * a.key_heads + key_head) * sequence.head_bytes + int64_t(tile) * 2 * BYTES;
    }

    // Starts this thread's share of a copy by THREADS threads.
    template <int THREADS> QGEN_STATIC void request(uint8_t *to, const uint8_t *from) {
        const int own = threadIdx.x % THREADS * 16;
        QGEN_UNROLL for (int at = 0; at < BYTES; at += 16 * THREADS)
            if (at + 16 * THREADS <= BYTES || at + own < BYTES) start_copy16(to + at + own, from + at + own);
    }
};

// A head, spread over some neighbouring lanes. Value n is rotated with value n + rotated / 2, so a lane has such pairs,
// in runs of RUN: 1 gives a whole warp little to do, and 8 takes the fewest instructions for each head. The values that
// are not rotated form further pairs in the same way.
template <int SIZE, int RUN> struct Pairs {
    static constexpr int RUNS = SIZE / 2 / RUN, LANES = RUNS > 16 ? 32 : RUNS > 8 ? 16 : RUNS > 4 ? 8 : 4;
    static constexpr int COUNT = (RUNS + LANES - 1) / LANES * RUN;
    float halves[2][COUNT];

    QGEN_STATIC int index(int i) { return (i / RUN * LANES + lane_index() % LANES) * RUN + i % RUN; }
    QGEN_STATIC bool exists(int i) { return RUNS % LANES == 0 || index(i) < SIZE / 2; }
    QGEN_STATIC bool is_rotated(const Attention &a, int i) { return a.rotated == SIZE || index(i) < a.rotated / 2; }
    QGEN_STATIC int column(const Attention &a, int i, int half) {
        return index(i) + (is_rotated(a, i) ? half * a.rotated / 2 : half ? SIZE / 2 : a.rotated / 2);
    }

    // Zeros if `values` is null. Converting comes last, so that all loads are in flight at once.
    QGEN_DEVICE void load(const Attention &a, Type type, const uint8_t *values, int64_t head) {
        const uint8_t *from = values + head * SIZE * type_bytes(type);
        if constexpr (RUN == 8) {
            EightValues raw[2];
            QGEN_UNROLL for (int half = 0; half < 2; half++)
                raw[half].load(type, from, column(a, 0, half), values && exists(0) ? SIZE : 0);
            raw[0].convert(type, halves[0]), raw[1].convert(type, halves[1]);
        } else {
            uint32_t raw[2 * COUNT] = {};
            QGEN_UNROLL for (int n = 0; n < 2 * COUNT; n++)
                if (const int at = column(a, n / 2, n % 2); values && exists(n / 2))
                    raw[n] = type == FLOAT32 ? load4(from + 4 * at) : load2(from + 2 * at);
            QGEN_UNROLL for (int n = 0; n < 2 * COUNT; n++)
                halves[n % 2][n / 2] = type == FLOAT32 ? as_float(raw[n]) : widen(type, raw[n]).x;
        }
    }

    QGEN_DEVICE void store(const Attention &a, uint8_t *tile, int place) const {
        const auto at = [&](int n) { return tile + HeadTile<SIZE>::unit_at(n / 8, place) + n % 8 * 2; };
        QGEN_UNROLL for (int half = 0; half < 2; half++)
            QGEN_UNROLL for (int i = 0; i < COUNT; i += RUN) {
                const float *v = halves[half] + i;
                uint8_t *to = at(column(a, i, half));
                if (!exists(i)) continue;
                if constexpr (RUN == 8)
                    *reinterpret_cast<uint4 *>(to) = {to_f16x2(v[0], v[1]), to_f16x2(v[2], v[3]), to_f16x2(v[4], v[5]),
                                                      to_f16x2(v[6], v[7])};
                else
                    store_one(FLOAT16, to, 0, *v);
            }
        for (int n = SIZE + lane_index() % LANES; n < 8 * HeadTile<SIZE>::UNITS; n += LANES)
            store_one(FLOAT16, at(n), 0, 0);
    }
};

// The cosines and sines of one position.
template <int SIZE, int RUN> struct Turns : Pairs<SIZE, RUN> {
    float scale;  // of the scores of a query there, for powers of two

    QGEN_DEVICE Turns(const Attention &a, int position) : scale(a.scale * LOG2_E) {
        if (a.growth_period) scale *= 1 + a.growth * logarithm(1 + position / larger(a.growth_period, 1));
        constexpr float CIRCLE = 6.28318548f, CIRCLES_REST = -1.74845553e-7f;  // their sum is 2 pi
        QGEN_UNROLL for (int i = 0; i < this->COUNT; i++) {
            const float angle = position * as_float(load4(a.frequencies + smaller(this->index(i), a.rotated / 2 - 1)));
            const float circles = -nearest_whole(angle * (1 / CIRCLE));
            const float2 turn =
                cosine_and_sine(multiply_add(circles, CIRCLES_REST, multiply_add(circles, CIRCLE, angle)));
            this->halves[0][i] = this->is_rotated(a, i) ? turn.x * a.turn_factor : 1;
            this->halves[1][i] = this->is_rotated(a, i) ? turn.y * a.turn_factor : 0;
        }
    }
};

// One of a token's heads in qkv: the queries come first, then the keys, then the values.
template <int SIZE, int RUN> class Head : public Pairs<SIZE, RUN> {
  public:
    bool is_query, is_value;
    int number;  // among those of its kind

    // Reads only weights.
    QGEN_DEVICE void describe(const Attention &a, int head) {
        place = head, is_query = head < a.heads, is_value = head >= a.heads + a.key_heads;
        number = head - (is_query ? 0 : a.heads) - (is_value ? a.key_heads : 0);
        if (has_biases(a)) bias.load(a, a.vector_type, of_kind(a.q_bias, a.k_bias, a.v_bias), number);
        if (a.q_norm) gains.load(a, a.vector_type, of_kind(a.q_norm, a.k_norm, a.k_norm), 0);
    }

    QGEN_DEVICE void fetch(const Attention &a, int64_t token) {
        this->load(a, a.type, a.qkv, token * (a.heads + 2 * a.key_heads) + place);
    }

    // The whole warp calls this. A query also takes the scale of the scores.
    QGEN_DEVICE void finish(const Attention &a, const Turns<SIZE, RUN> &turns) {
        constexpr int COUNT = Pairs<SIZE, RUN>::COUNT;
        float (&v)[2][COUNT] = this->halves;
        float factor = is_query ? turns.scale : 1, squares = 0;
        if (has_biases(a)) {
            QGEN_UNROLL for (int n = 0; n < 2 * COUNT; n++) v[n % 2][n / 2] += bias.halves[n % 2][n / 2];
        }
        if (a.q_norm) {
            QGEN_UNROLL for (int n = 0; n < 2 * COUNT; n++)
                squares = multiply_add(v[n % 2][n / 2], v[n % 2][n / 2], squares);
            QGEN_UNROLL for (int mask = 1; mask < this->LANES; mask *= 2) squares += shuffle_xor(squares, mask);
            factor *= inverse_rms(squares, SIZE, a.eps);
            QGEN_UNROLL for (int n = 0; n < 2 * COUNT; n++)
                v[n % 2][n / 2] *= is_value ? 1 : gains.halves[n % 2][n / 2] + a.gain_offset;
        }
        if (is_value) return;
        QGEN_UNROLL for (int i = 0; i < COUNT; i++) {
            const float x = v[0][i] * factor, y = v[1][i] * factor, cosine = turns.halves[0][i],
                        sine = turns.halves[1][i];
            v[0][i] = multiply_add(x, cosine, -y * sine), v[1][i] = multiply_add(y, cosine, x * sine);
        }
    }

    // For a key or a value.
    QGEN_DEVICE uint8_t *tile_in_cache(const Attention &a, const Sequence &sequence, int position) const {
        return HeadTile<SIZE>::in_cache(a, sequence, number, position / TILE_PLACES) + is_value * HeadTile<SIZE>::BYTES;
    }

  private:
    QGEN_DEVICE const uint8_t *of_kind(const uint8_t *query, const uint8_t *key, const uint8_t *value) const {
        return is_query ? query : is_value ? value : key;
    }
    QGEN_STATIC bool has_biases(const Attention &a) { return a.q_bias || a.k_bias || a.v_bias; }

    Pairs<SIZE, RUN> bias, gains;
    int place;
};

}  // namespace qgen
