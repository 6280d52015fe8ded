// What the norm's two kernels share. ROW_THREADS threads hold a row, CHUNKS times eight columns
// each, and a block holds as many rows as it has threads for.
//
// Constants: ROWS, WIDTH, ROW_THREADS, CHUNKS; IS_CENTRED, for LayerNorm; DROPOUT_THRESHOLD and
// DROPOUT_GAIN.
#pragma once

#include "rows.cuh"

struct NormArguments {
  Array<const x_t> x;                    // (ROWS, WIDTH)
  Array<const residual_t> residual;      // (ROWS, WIDTH)
  Array<const input_bias_t> input_bias;  // (WIDTH,)
  Array<const scale_t> scale;            // (WIDTH,)
  Array<const int> row_seeds;            // (ROWS,)
  Array<const int> column_seeds;         // (WIDTH,)
};

constexpr int GROUPS = THREADS / ROW_THREADS;
using OwnColumns = Columns<WIDTH, WIDTH != 8 * CHUNKS * ROW_THREADS>;

#define FOR_CHUNKS(c) _Pragma("unroll") for (int c = 0; c < CHUNKS; c++)

DEVICE OwnColumns own_columns(int chunk) {
  return {8 * (chunk * ROW_THREADS + int(threadIdx.x % ROW_THREADS))};
}

// A bit for each of the eight elements that dropout keeps.
DEVICE u32 kept_bits(const NormArguments& args, int row, const OwnColumns& columns) {
  if (!HAS_ROW_SEEDS) return 0xff;
  const u32 row_seed = load_global<u32>(args.row_seeds.at(row));
  const Eight seeds = columns.load(args.column_seeds.data);
  u32 bits = 0;
  FOR_EIGHT(e) bits |= (int(row_seed * __float_as_uint(seeds[e])) > DROPOUT_THRESHOLD) << e;
  return bits;
}

DEVICE void drop(Eight& x, u32 kept) {
  if (HAS_ROW_SEEDS) FOR_EIGHT(e) x[e] = kept >> e & 1 ? x[e] * DROPOUT_GAIN : 0.f;
}

// dropout(x + input_bias) + residual
DEVICE Eight add_inputs(const NormArguments& args, int row, const OwnColumns& columns, u32 kept) {
  Eight total = columns.load(args.x.at(row));
  const Eight residual = HAS_RESIDUAL ? columns.load(args.residual.at(row)) : Eight{};
  if (HAS_INPUT_BIAS) total += columns.load(args.input_bias.data);
  drop(total, kept);
  if (HAS_RESIDUAL) total += residual;
  return total;
}

// The means over a row of two of each thread's sums. Successive calls must differ in `turn` % 2, so
// that one barrier a call is enough.
DEVICE Pair row_means(Pair sums, int turn) {
#pragma unroll
  for (int mask = 16; mask > 0; mask /= 2) {
    sums.low += shuffle_xor(sums.low, mask);
    sums.high += shuffle_xor(sums.high, mask);
  }
  if (ROW_THREADS > 32) {
    const u32 slots = 8 * (turn % 2 * (THREADS / 32) + threadIdx.x / ROW_THREADS * (ROW_THREADS / 32));
    if (threadIdx.x % 32 == 0) store_shared(slots + 8 * (threadIdx.x % ROW_THREADS / 32), sums);
    __syncthreads();
    sums = {};
#pragma unroll
    for (int warp = 0; warp < ROW_THREADS / 32; warp++) {
      const Pair own = load_shared<Pair>(slots + 8 * warp);
      sums = {sums.low + own.low, sums.high + own.high};
    }
  }
  return {sums.low * (1.f / WIDTH), sums.high * (1.f / WIDTH)};
}
