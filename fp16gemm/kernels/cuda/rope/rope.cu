// Rotary position embeddings, after an RMSNorm of each head if there are scales.
//
// Constants: those of rope.cuh, and SIGN, which is -1 to turn back.
#include "rope.cuh"

struct Arguments : RopeArguments {
  Array<x_t> out;  // Like `x`.
};

DEVICE void run(const Arguments& args) {
  const i64 item = i64(block_from_the_end()) * THREADS + threadIdx.x;
  const bool is_real = item < ITEMS;
  if (!HAS_SCALES && !is_real) return;  // With a norm, they must still reach the shuffles.
  const Share own(is_real ? item : 0);
  Eight values[2];
  own.load(values, args.x.at(own.token, own.head));
  if (HAS_SCALES) {
    Eight scales[2];
    own.load(scales, args.scales.at(own.head >= QUERIES));
    const float inverse = rsqrtf(head_mean(values, values) + EPSILON);
    if (own.head < TURNED) FOR_HALVES(h) FOR_EIGHT(e) values[h][e] *= inverse * scales[h][e];
  }
  own.turn(args, values, SIGN);
  if (is_real) own.store(args.out, values);
}
