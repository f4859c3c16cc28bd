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

// A warp holds a head. Value n is rotated with value n + SIZE / 2, so a lane has such pairs.
template <int SIZE> struct Pairs {
    static constexpr int COUNT = (SIZE / 2 + 31) / 32;
    float2 v[COUNT];

    QGEN_STATIC int index(int i) { return 32 * i + lane_index(); }
    QGEN_STATIC bool exists(int i) { return SIZE % 64 == 0 || index(i) < SIZE / 2; }

    QGEN_DEVICE void load(Type type, const uint8_t *values, int64_t head) {
        uint32_t raw[COUNT][2] = {};  // converted afterwards, so that all loads are in flight at once
        QGEN_UNROLL for (int n = 0; n < 2 * COUNT; n++) {
            const int64_t at = head * SIZE + index(n / 2) + n % 2 * (SIZE / 2);
            if (values && exists(n / 2)) raw[n / 2][n % 2] = type == FLOAT32 ? load4(values + 4 * at) : load2(values + 2 * at);
        }
        const auto value = [&](uint32_t bits) { return type == FLOAT32 ? as_float(bits) : widen(type, bits).x; };
        QGEN_UNROLL for (int i = 0; i < COUNT; i++) v[i] = {value(raw[i][0]), value(raw[i][1])};
    }

    QGEN_DEVICE void store(uint8_t *tile, int place) const {
        const auto one = [&](int n, float value) {
            store_one(FLOAT16, tile + HeadTile<SIZE>::unit_at(n / 8, place), n % 8, value);
        };
        QGEN_UNROLL for (int i = 0; i < COUNT; i++)
            if (exists(i)) one(index(i), v[i].x), one(index(i) + SIZE / 2, v[i].y);
        if (SIZE + lane_index() < 8 * HeadTile<SIZE>::UNITS) one(SIZE + lane_index(), 0);
    }
};

// The cosines and sines of one position.
template <int SIZE> struct Turns : Pairs<SIZE> {
    QGEN_DEVICE Turns(const Attention &a, int position) {
        constexpr float CIRCLE = 6.28318548f, CIRCLES_REST = -1.74845553e-7f;  // their sum is 2 pi
        QGEN_UNROLL for (int i = 0; i < this->COUNT; i++) {
            const float angle = this->exists(i) ? position * as_float(load4(a.frequencies + this->index(i))) : 0;
            const float circles = -nearest_whole(angle * (1 / CIRCLE));
            const float2 turn = cosine_and_sine(multiply_add(circles, CIRCLES_REST, multiply_add(circles, CIRCLE, angle)));
            this->v[i] = {turn.x * a.turn_factor, turn.y * a.turn_factor};
        }
    }
};

// One of a token's heads in qkv: the queries come first, then the keys, then the values.
template <int SIZE> class Head : public Pairs<SIZE> {
  public:
    bool is_query, is_value;
    int number;  // among those of its kind

    // Reads only weights.
    QGEN_DEVICE void describe(const Attention &a, int head) {
        place = head, is_query = head < a.heads, is_value = head >= a.heads + a.key_heads;
        number = head - (is_query ? 0 : a.heads) - (is_value ? a.key_heads : 0);
        const uint8_t *norm = is_query ? a.q_norm : is_value ? nullptr : a.k_norm;
        bias.load(a.vector_type, is_query ? a.q_bias : is_value ? a.v_bias : a.k_bias, number);
        gains.load(a.vector_type, norm, 0);
        has_norm = norm;
    }

    QGEN_DEVICE void fetch(const Attention &a, int64_t token) {
        this->load(a.type, a.qkv, token * (a.heads + 2 * a.key_heads) + place);
    }

    // A query also takes the scale of the scores, for powers of two.
    QGEN_DEVICE void finish(const Attention &a, const Turns<SIZE> &turns) {
        float2 (&v)[Pairs<SIZE>::COUNT] = this->v;
        float squares = 0;
        QGEN_UNROLL for (int i = 0; i < this->COUNT; i++) {
            v[i] = {v[i].x + bias.v[i].x, v[i].y + bias.v[i].y};
            squares += v[i].x * v[i].x + v[i].y * v[i].y;
        }
        if (is_value) return;
        float factor = is_query ? a.scale * LOG2_E : 1;
        if (has_norm) factor *= inverse_rms(sum_of_warp(squares), SIZE, a.eps);
        QGEN_UNROLL for (int i = 0; i < this->COUNT; i++) {
            const float x = v[i].x * factor * (has_norm ? gains.v[i].x : 1);
            const float y = v[i].y * factor * (has_norm ? gains.v[i].y : 1);
            v[i] = {x * turns.v[i].x - y * turns.v[i].y, y * turns.v[i].x + x * turns.v[i].y};
        }
    }

    // For a key or a value.
    QGEN_DEVICE void append(const Attention &a, const Sequence &sequence, int position) const {
        uint8_t *keys = HeadTile<SIZE>::in_cache(a, sequence, number, position / TILE_PLACES);
        this->store(keys + is_value * HeadTile<SIZE>::BYTES, position % TILE_PLACES);
    }

  private:
    Pairs<SIZE> bias, gains;
    int place;
    bool has_norm;
};

}  // namespace qgen
