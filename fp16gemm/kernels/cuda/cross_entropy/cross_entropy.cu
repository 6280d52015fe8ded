// The terms of a softmax cross-entropy, in one pass over the logits. A block takes one segment of
// a row.
//
// Constants: those of cross_entropy.cuh; UNROLL, how many loads a thread has under way.
#include "cross_entropy.cuh"

struct Arguments : LossArguments {
  // Each is (rows, SEGMENTS). `LossTerms` says what they are.
  Array<float> largest, weight, picked, total;
};

// Online softmax: the sum of exp(logit - largest), rescaled whenever the largest grows.
struct alignas(16) Terms {
  // The lowest float, and not -inf, which would leave inf - inf where every logit is -inf.
  float largest = -3.4028234663852886e38f, weight = 0.f, total = 0.f;

  DEVICE void raise_largest(float candidate) {
    const float before = largest;
    largest = fmaxf(largest, candidate);
    weight *= weigh(before, largest);
  }

  DEVICE void add(Terms other) {
    raise_largest(other.largest);
    weight += other.weight * weigh(other.largest, largest);
    total += other.total;
  }
};

DEVICE void run(const Arguments& args) {
  constexpr int STRIDE = 8 * THREADS;
  using Own = Columns<WIDTH, WIDTH % (UNROLL * STRIDE) != 0>;
  const int row = blockIdx.x / SEGMENTS, segment = blockIdx.x % SEGMENTS;
  const product_t* product = args.product.at(row) + segment * WIDTH;
  const float* bias = HAS_BIAS ? args.bias.data + segment * WIDTH : nullptr;
  const int classes = load_global<int>(args.classes.at(segment));
  Terms terms;
#pragma unroll 1
  for (int first = 8 * threadIdx.x; first < WIDTH; first += UNROLL * STRIDE) {
    Eight logits[UNROLL];
#pragma unroll
    for (int i = 0; i < UNROLL; i++) logits[i] = Own{first + i * STRIDE}.load(product);
    float most = terms.largest;
#pragma unroll
    for (int i = 0; i < UNROLL; i++) {
      if (HAS_BIAS) logits[i] += Own{first + i * STRIDE}.load(bias);
      const int left = classes - (first + i * STRIDE);
      FOR_EIGHT(e) {
        cap(logits[i][e]);
        if (HAS_TOTAL && e < left) terms.total += logits[i][e];
        if (e >= left) logits[i][e] = __uint_as_float(0xff800000);  // -inf
        most = fmaxf(most, logits[i][e]);
      }
    }
    terms.raise_largest(most);
#pragma unroll
    for (int i = 0; i < UNROLL; i++) FOR_EIGHT(e) terms.weight += weigh(logits[i][e], terms.largest);
  }

#pragma unroll
  for (int mask = 16; mask > 0; mask /= 2) {
    terms.add({shuffle_xor(terms.largest, mask), shuffle_xor(terms.weight, mask), shuffle_xor(terms.total, mask)});
  }
  if (threadIdx.x % 32 == 0) store_shared(threadIdx.x / 32 * sizeof(Terms), terms);
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < THREADS / 32; warp++) terms.add(load_shared<Terms>(warp * sizeof(Terms)));
  store_global(args.largest.at(row, segment), terms.largest);
  store_global(args.weight.at(row, segment), terms.weight);
  if (HAS_TOTAL) store_global(args.total.at(row, segment), terms.total);

  const int label = load_global<int>(args.labels.at(row, segment));
  float picked = 0.f;
  if (0 <= label && label < classes) {
    if constexpr (sizeof(product_t) == 4) picked = load_global<float>(product + label);
    else picked = unpack<product_t>(load_global<unsigned short>(product + label)).low;
    if (HAS_BIAS) picked += load_global<float>(bias + label);
    cap(picked);
  }
  store_global(args.picked.at(row, segment), picked);
}
