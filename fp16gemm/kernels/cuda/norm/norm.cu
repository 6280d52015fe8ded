// norm(dropout(x + input_bias) + residual) in one pass over memory.
//
// Constants: those of norm.cuh, and EPSILON.
#include "norm.cuh"

struct Arguments : NormArguments {
  Array<const bias_t> bias;  // (WIDTH,)
  Array<out_t> out;          // (ROWS, WIDTH)
  Array<total_t> total;      // (ROWS, WIDTH): the norm's argument.
  Array<float> statistics;   // (ROWS, 2): the mean, and 1 / the deviation.
};

DEVICE void run(const Arguments& args) {
  // Threads beyond the last row redo it, because they must still reach the barriers.
  const int wanted = block_from_the_end() * GROUPS + threadIdx.x / ROW_THREADS, row = min(wanted, ROWS - 1);
  Eight totals[CHUNKS];
  float sum = 0.f, squares = 0.f;
  FOR_CHUNKS(c) {
    totals[c] = add_inputs(args, row, own_columns(c), kept_bits(args, row, own_columns(c)));
    if (HAS_TOTAL) totals[c] = rounded<total_t>(totals[c]);
    FOR_EIGHT(e) sum += totals[c][e];
  }
  // Two passes: E[x^2] - E[x]^2 cancels when the mean is large.
  const float mean = IS_CENTRED ? row_means({sum, 0.f}, 0).low : 0.f;
  FOR_CHUNKS(c) {
    FOR_EIGHT(e) {
      const float centred = own_columns(c).has(e) ? totals[c][e] - mean : 0.f;
      squares += centred * centred;
    }
  }
  const float inverse = rsqrtf(row_means({squares, 0.f}, 1).low + EPSILON);
  if (wanted >= ROWS) return;

  if (threadIdx.x % ROW_THREADS == 0) store_global(args.statistics.at(row), Pair{mean, inverse});
  FOR_CHUNKS(c) {
    const OwnColumns columns = own_columns(c);
    Eight out;
    FOR_EIGHT(e) out[e] = (totals[c][e] - mean) * inverse;
    if (HAS_SCALE) out *= columns.load(args.scale.data);
    if (HAS_BIAS) out += columns.load(args.bias.data);
    columns.store(args.out.at(row), out);
    if (HAS_TOTAL) columns.store(args.total.at(row), totals[c]);
  }
}
