// The activations and their slopes, in few instructions.
#pragma once

#include "rows.cuh"

enum class Activation { none, gelu, gelu_tanh, relu, maximum, silu };

struct Activated { float value, slope; };

DEVICE float sigmoid(float x) { return fast_reciprocal(1.f + fast_exp2(-LOG2_E * x)); }

DEVICE Activated gelu(float x) {
  // A minimax fit of log2 P(Z > a) for a standard normal Z. The exact GELU and its slope follow
  // from it within 1e-6, in a third of the instructions of `erf`.
  const float a = fabsf(x);
  float exponent = -5.05114788e-4f * a + 7.31051276e-3f;
  exponent = exponent * a - 5.23976625e-2f;
  exponent = exponent * a - 0.459371627f;
  exponent = exponent * a - 1.15106601f;
  const float tail = fast_exp2(exponent * a - 1.f), cdf = x > 0.f ? 1.f - tail : tail;
  constexpr float LOG2_ROOT_TWO_PI = 1.3257480647361592f;
  const float density = fast_exp2(x * x * (-0.5f * LOG2_E) - LOG2_ROOT_TWO_PI);
  return {x * cdf, x * density + cdf};
}

DEVICE Activated gelu_tanh(float x) {
  // (1 + tanh(u)) / 2 is sigmoid(2u).
  constexpr float LINEAR = 1.5957691216057308f, CUBIC = 0.044715f * LINEAR;
  const float gate = sigmoid(x * (x * x * CUBIC + LINEAR)), value = x * gate;
  return {value, gate + value * (1.f - gate) * (x * x * (3.f * CUBIC) + LINEAR)};
}

DEVICE Activated silu(float x) {
  const float gate = sigmoid(x), value = x * gate;
  return {value, gate + value * (1.f - gate)};
}

// A NaN stays, so that loss scaling sees it.
DEVICE Activated relu(float x, float slope_at_zero) {
  return {x < 0.f ? 0.f : x, x > 0.f ? 1.f : x == 0.f ? slope_at_zero : 0.f};
}

// Replaces `x` with its activation, and returns the slopes.
template <Activation KIND>
DEVICE Eight activate(Eight& x) {
  Eight slopes;
  FOR_EIGHT(e) {
    const Activated result = KIND == Activation::gelu        ? gelu(x[e])
                             : KIND == Activation::gelu_tanh ? gelu_tanh(x[e])
                             : KIND == Activation::relu      ? relu(x[e], 0.f)
                             : KIND == Activation::maximum   ? relu(x[e], 0.5f)
                             : KIND == Activation::silu      ? silu(x[e])
                                                             : Activated{x[e], 1.f};
    x[e] = result.value;
    slopes[e] = result.slope;
  }
  return slopes;
}
