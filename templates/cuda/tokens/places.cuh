// Where a thread block puts the input that it has prepared. The constructor may come before wait_for_inputs(), and all
// threads call find() after it. each() then visits the input's places.
#pragma once
#include "route.cuh"

namespace qgen {

struct alignas(16) Place {
    int index;   // or -1 if the token has no expert
    int line;    // in its tile of tokens
    int64_t at;  // the places of the tiles before that one, times the panels

    QGEN_DEVICE Place(const Product &p, int index)
        : index(index), line(uint32_t(index) % p.tile_tokens), at(int64_t(index - line) * p.panels()) {}
};

struct OwnPlace {
    int first_token;
    Place place;

    QGEN_DEVICE OwnPlace(const Product &p, int input, uint8_t *) : first_token(input), place(p, input) {}
    QGEN_DEVICE void find(const Product &) const {}
    template <class Visit> QGEN_DEVICE void each(const Product &, Visit visit) const { visit(place); }
};

// With experts, p.fan_out tokens have the same input. Shared memory: a Place for each of those, then a Router's.
class RoutedPlaces {
  public:
    int first_token;

    QGEN_DEVICE RoutedPlaces(const Product &p, int input, uint8_t *shared)
        : first_token(input * p.fan_out),
          places(reinterpret_cast<Place *>(shared)),
          router(p, reinterpret_cast<int *>(places + p.fan_out)) {}

    QGEN_DEVICE void find(const Product &p) const {
        const auto note = [&](int token, int index) { places[token - first_token] = Place(p, index); };
        if (p.is_routed_ahead) {
            QGEN_ROLLED for (int token = first_token + threadIdx.x; token < first_token + p.fan_out;
                             token += blockDim.x)
                note(token, load4(Routes(p).places + token));
        } else {
            router.route(p, {first_token, first_token + p.fan_out}, note);
        }
        sync_threads();
    }

    template <class Visit> QGEN_DEVICE void each(const Product &p, Visit visit) const {
        constexpr int AT_ONCE = 4;
        QGEN_ROLLED for (int first = 0; first < p.fan_out; first += AT_ONCE)
            QGEN_UNROLL for (int n = first; n < first + AT_ONCE; n++) {
                const Place place = places[smaller(n, p.fan_out - 1)];
                if (n < p.fan_out && place.index >= 0) visit(place);
            }
    }

  private:
    Place *places;
    Router router;
};

}  // namespace qgen
