// The gradient of the projection's product, written over that product. A block takes BLOCK_ROWS
// rows of a stripe of one segment, and a thread eight columns of them.
//
// Constants: those of cross_entropy.cuh; ROWS; BLOCK_ROWS; UNROLL, how many loads a thread has
// under way.
#include "cross_entropy.cuh"

struct Arguments : LossArguments {
  // Each is (rows, SEGMENTS): a term from the forward pass, and the others' gradients.
  Array<const float> largest, weight_grad, picked_grad, total_grad;
  Array<product_t> product_grad;  // In the memory of `product`.
  Array<float> column_sums;       // (blocks of rows, SEGMENTS * WIDTH): for the bias's gradient.
};

DEVICE void run(const Arguments& args) {
  constexpr int STRIPES = ceil_div(WIDTH, 8 * THREADS);
  const u32 block = block_from_the_end();
  const int block_row = block / (SEGMENTS * STRIPES), segment = block / STRIPES % SEGMENTS;
  const Columns<WIDTH, WIDTH % (8 * THREADS) != 0> columns{int(8 * (block % STRIPES * THREADS + threadIdx.x))};
  if (!columns.has(0)) return;
  const int start = segment * WIDTH, end = min((block_row + 1) * BLOCK_ROWS, ROWS);
  const int left = load_global<int>(args.classes.at(segment)) - columns.first;
  const Eight bias = HAS_BIAS ? columns.load(args.bias.data + start) : Eight{};
  Eight sums = {};
#pragma unroll 1
  for (int first = block_row * BLOCK_ROWS; first < end; first += UNROLL) {
    // All loads come before the first store, so that they are in flight together.
    Eight values[UNROLL];
#pragma unroll
    for (int i = 0; i < UNROLL; i++) {
      values[i] = columns.load(args.product.at(ROWS % UNROLL ? min(first + i, end - 1) : first + i) + start);
    }
#pragma unroll
    for (int i = 0; i < UNROLL; i++) {
      const int row = first + i;
      if (ROWS % UNROLL && row >= end) continue;
      auto of_row = [&](const Array<const float>& term) { return load_global<float>(term.at(row, segment)); };
      const float largest = of_row(args.largest), weight_grad = of_row(args.weight_grad);
      const float picked_grad = of_row(args.picked_grad), total_grad = HAS_TOTAL_GRAD ? of_row(args.total_grad) : 0.f;
      const u32 label = u32(load_global<int>(args.labels.at(row, segment))) - columns.first;
      if (HAS_BIAS) values[i] += bias;
      FOR_EIGHT(e) {
        const float slope = cap(values[i][e]);
        const float grad = weigh(values[i][e], largest) * weight_grad + total_grad;
        values[i][e] = e < left ? (e == label ? grad + picked_grad : grad) * slope : 0.f;
      }
      columns.store(args.product_grad.at(row) + start, values[i]);
      if (HAS_COLUMN_SUMS) sums += values[i];
    }
  }
  if (HAS_COLUMN_SUMS) columns.store(args.column_sums.at(block_row) + start, sums);
}
