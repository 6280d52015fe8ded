// The gradients of rope.cu with its norm. A block goes through many heads, and keeps its share of
// the sums that are the scales' gradients in registers.
//
// Constants: those of rope.cuh; BLOCKS; SCALES, how many there are.
#include "rope.cuh"

struct Arguments : RopeArguments {
  Array<const x_t> cotangent;  // Like `x`, as is the next.
  Array<x_t> x_grad;
  Array<float> scale_sums;  // (BLOCKS, SCALES, DIM)
};

DEVICE void run(const Arguments& args) {
  Eight query_sums[2] = {}, key_sums[2] = {};
#pragma unroll 1
  for (i64 first = i64(blockIdx.x) * THREADS; first < ITEMS; first += i64(BLOCKS) * THREADS) {
    const bool is_real = first + threadIdx.x < ITEMS;
    const Share own(is_real ? first + threadIdx.x : 0);
    const bool has_norm = is_real && own.head < TURNED, is_query = own.head < QUERIES;
    Eight normal[2], grads[2], scaled[2];
    own.load(normal, args.x.at(own.token, own.head));
    own.load(grads, args.cotangent.at(own.token, own.head));
    own.load(scaled, args.scales.at(!is_query));
    own.turn(args, grads, -1);
    const float inverse = rsqrtf(head_mean(normal, normal) + EPSILON);
    FOR_HALVES(h) FOR_EIGHT(e) {
      normal[h][e] *= inverse;
      scaled[h][e] *= grads[h][e];
      if (has_norm && is_query) query_sums[h][e] += grads[h][e] * normal[h][e];
      if (has_norm && !is_query) key_sums[h][e] += grads[h][e] * normal[h][e];
    }
    // The norm's gradient is what is left of the cotangent without its part along the head.
    const float along = head_mean(scaled, normal);
    if (has_norm) FOR_HALVES(h) FOR_EIGHT(e) grads[h][e] = (scaled[h][e] - normal[h][e] * along) * inverse;
    if (is_real) own.store(args.x_grad, grads);
  }
  FOR_HALVES(h) {
    const OwnColumns columns = own_columns(threadIdx.x % LANES, h);
    store_column_sums<LANES, THREADS / LANES>(args.scale_sums.at(blockIdx.x, 0), columns, query_sums[h]);
    if (SCALES > 1) store_column_sums<LANES, THREADS / LANES>(args.scale_sums.at(blockIdx.x, 1), columns, key_sums[h]);
  }
}
