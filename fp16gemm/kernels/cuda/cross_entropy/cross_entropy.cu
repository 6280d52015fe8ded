// Each row's log-sum-exp and its label's logit, in one pass over the logits. A block takes a row.
//
// Constants: CLASSES; UNROLL, how many loads a thread has under way.
#include "rows.cuh"

struct Arguments {
  Array<const logits_t> logits;  // (rows, CLASSES)
  Array<const int> labels;       // (rows,). One out of range picks 0.
  Array<float> log_total;        // (rows,)
  Array<float> picked;           // (rows,)
};

// Online softmax: the sum of exp(logit - row_max), rescaled whenever row_max grows.
struct Total {
  float row_max, row_sum;

  DEVICE float weigh(float logit) const { return fast_exp2((logit - row_max) * LOG2_E); }

  DEVICE void raise_max(float candidate) {
    const float old_max = row_max;
    row_max = fmaxf(row_max, candidate);
    row_sum *= weigh(old_max);
  }

  DEVICE void add(Total other) {
    raise_max(other.row_max);
    row_sum += other.row_sum * weigh(other.row_max);
  }
};

DEVICE void run(const Arguments& args) {
  constexpr int STRIDE = 8 * THREADS;
  using Own = Columns<CLASSES, CLASSES % (UNROLL * STRIDE) != 0>;
  const logits_t* row = args.logits.at(blockIdx.x);
  // Not -inf, which would leave inf - inf for a thread that has seen only -inf.
  Total total = {-3e38f, 0.f};
#pragma unroll 1
  for (int first = 8 * threadIdx.x; first < CLASSES; first += UNROLL * STRIDE) {
    Eight logits[UNROLL];
    float most = total.row_max;
#pragma unroll
    for (int i = 0; i < UNROLL; i++) {
      const Own columns{first + i * STRIDE};
      logits[i] = columns.load(row);
      FOR_EIGHT(e) {
        if (!columns.has(e)) logits[i][e] = __uint_as_float(0xff800000);  // -inf
        most = fmaxf(most, logits[i][e]);
      }
    }
    total.raise_max(most);
#pragma unroll
    for (int i = 0; i < UNROLL; i++) FOR_EIGHT(e) total.row_sum += total.weigh(logits[i][e]);
  }

#pragma unroll
  for (int mask = 16; mask > 0; mask /= 2) {
    total.add({shuffle_xor(total.row_max, mask), shuffle_xor(total.row_sum, mask)});
  }
  if (threadIdx.x % 32 == 0) store_shared(threadIdx.x / 32 * 8, Pair{total.row_max, total.row_sum});
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < THREADS / 32; warp++) {
    const Pair other = load_shared<Pair>(8 * warp);
    total.add({other.low, other.high});
  }
  store_global(args.log_total.at(blockIdx.x), total.row_max + __log2f(total.row_sum) / LOG2_E);

  const int label = load_global<int>(args.labels.at(blockIdx.x));
  float picked = 0.f;
  if (0 <= label && label < CLASSES) {
    if constexpr (sizeof(logits_t) == 4) picked = load_global<float>(row + label);
    else picked = unpack<logits_t>(load_global<unsigned short>(row + label)).low;
  }
  store_global(args.picked.at(blockIdx.x), picked);
}
