// Takes the scaling to f16's range, of the rows and of the tokens, off the sums as they are staged.
#pragma once
#include "prepare_f16.cuh"

namespace qgen {

// What a row's sums are multiplied by, from its factor and its gain.
template <class F> QGEN_DEVICE float undoing(float2 row_scale) {
    return row_scale.x * (inverse_of_power(row_scale.y) / (F::FLOATS ? 1 : SUBNORMAL_UNIT));
}

template <class Output> class ScaledOutput {
  public:
    // All of the output's threads bring their own token's scale, when they are done with the memory.
    QGEN_DEVICE ScaledOutput(float *staged, float own_scale)
        : token_scales(Output::token_scales(staged)) {
        Output::sync();
        if (Output::has_own_token()) token_scales[Output::thread_in_team()] = own_scale;
        Output::sync();
    }

    // `rows` is the undoing of rows g and g + 8.
    QGEN_DEVICE float4 operator()(int tile, float4 c, float2 rows) const {
        const float2 x = *reinterpret_cast<const float2 *>(token_scales + 8 * tile + 2 * place_in_quad());
        return {c.x * rows.x * x.x, c.y * rows.x * x.y, c.z * rows.y * x.x, c.w * rows.y * x.y};
    }

  private:
    float *token_scales;
};

}  // namespace qgen
