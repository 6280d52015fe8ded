// What the loss's two kernels share: the way from the projection's product to a logit.
//
// A row of the product is SEGMENTS segments of WIDTH columns. Each has its own softmax terms, and
// may end in padding.
//
// Constants: SEGMENTS; WIDTH; SOFT_CAP, or 0 for none.
#pragma once

#include "rows.cuh"

struct LossArguments {
  Array<const product_t> product;  // (rows, SEGMENTS * WIDTH)
  Array<const float> bias;         // (SEGMENTS * WIDTH,)
  Array<const int> labels;         // (rows, SEGMENTS): a column of the segment, or of none.
  Array<const int> classes;        // (SEGMENTS,): how many columns come before the padding.
};

// Applies the soft cap, and returns its slope.
DEVICE float cap(float& logit) {
  if constexpr (SOFT_CAP == 0.f) return 1.f;
  // The tanh instruction is good to only 11 bits.
  else {
    const float tanh = 1.f - 2.f * fast_reciprocal(fast_exp2(logit * (2.f * LOG2_E / SOFT_CAP)) + 1.f);
    logit = SOFT_CAP * tanh;
    return 1.f - tanh * tanh;
  }
}

DEVICE float weigh(float logit, float row_max) { return fast_exp2((logit - row_max) * LOG2_E); }
