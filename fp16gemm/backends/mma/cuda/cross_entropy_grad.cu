// The gradient of the logits, from those of the two results of cross_entropy.cu.
//
// Constants: CLASSES; UNROLL, how many times eight logits a thread takes.
#include "rows.cuh"

struct Arguments {
  Array<const logits_t> logits;       // (rows, CLASSES)
  Array<const int> labels;            // (rows,), like the next three.
  Array<const float> log_total;
  Array<const float> log_total_grad;
  Array<const float> picked_grad;
  Array<logits_t> logits_grad;        // (rows, CLASSES)
};

DEVICE void run(const Arguments& args) {
  constexpr int STRIDE = 8 * THREADS, BLOCKS_ACROSS = ceil_div(CLASSES, UNROLL * STRIDE);
  using Own = Columns<CLASSES, CLASSES % (UNROLL * STRIDE) != 0>;
  const int row = blockIdx.x / BLOCKS_ACROSS;
  const int first = blockIdx.x % BLOCKS_ACROSS * UNROLL * STRIDE + 8 * threadIdx.x;
  Eight logits[UNROLL];
#pragma unroll
  for (int i = 0; i < UNROLL; i++) logits[i] = Own{first + i * STRIDE}.load(args.logits.at(row));
  const int label = load_global<int>(args.labels.at(row));
  const float log_total = load_global<float>(args.log_total.at(row));
  const float log_total_grad = load_global<float>(args.log_total_grad.at(row));
  const float picked_grad = load_global<float>(args.picked_grad.at(row));
#pragma unroll
  for (int i = 0; i < UNROLL; i++) {
    const Own columns{first + i * STRIDE};
    Eight grad;
    FOR_EIGHT(e) {
      const float softmax = fast_exp2((logits[i][e] - log_total) * LOG2_E);
      grad[e] = log_total_grad * softmax + (columns.first + e == label ? picked_grad : 0.f);
    }
    columns.store(args.logits_grad.at(row), grad);
  }
}
