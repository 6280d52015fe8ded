// What follows a layer's product: a bias and an activation, or their gradients. The GEMM does it
// to a tile before that leaves the chip, and `activate.cu` to a library's product.
//
// Constants: ACTIVATION.
#pragma once

#include "activations.cuh"

struct EpilogueArguments {
  Array<const bias_t> bias;    // (columns,)
  Array<const slope_t> slope;  // (rows, columns): a factor on the product, in a backward pass.
  Array<out_t> out;            // (batch, rows, columns)
  Array<out_t> out_slope;      // (rows, columns): the activation's slope.
  Array<float> column_sums;    // (blocks of rows, columns): of `out`, for a bias's gradient.
};

// Finishes ROWS rows from `first_row` on, of the TOTAL_ROWS that there are. ACROSS threads share a
// row. `product(row)` gives this thread's columns of a row of the block.
template <int ROWS, int TOTAL_ROWS, int ACROSS, typename Own, typename Product>
DEVICE void finish_rows(const EpilogueArguments& args, int batch, int first_row, const Own& columns,
                        Product product) {
  constexpr int GROUPS = THREADS / ACROSS, AT_ONCE = 4;
  constexpr bool RAGGED = TOTAL_ROWS % ROWS || ROWS % (GROUPS * AT_ONCE);
  const int rows = RAGGED ? min(ROWS, TOTAL_ROWS - first_row) : ROWS;
  const int group = THREADS % ACROSS && threadIdx.x >= GROUPS * ACROSS ? ROWS : threadIdx.x / ACROSS;
  const Eight bias = HAS_BIAS ? columns.load(args.bias.data) : Eight{};
  Eight sums = {};
#pragma unroll 1
  for (int start = group; start < rows; start += GROUPS * AT_ONCE) {
    // All loads come before the first store, so that they are in flight together.
    Eight values[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const int row = RAGGED ? min(start + i * GROUPS, rows - 1) : start + i * GROUPS;
      values[i] = product(row);
      if (HAS_SLOPE) values[i] *= columns.load(args.slope.at(first_row + row));
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const int row = start + i * GROUPS;
      if (RAGGED && row >= rows) continue;
      if (HAS_BIAS) values[i] += bias;
      const Eight slopes = activate<ACTIVATION>(values[i]);
      columns.store(args.out.at(batch, first_row + row), values[i]);
      if (HAS_OUT_SLOPE) columns.store(args.out_slope.at(first_row + row), slopes);
      if (HAS_COLUMN_SUMS) sums += values[i];
    }
  }
  if (HAS_COLUMN_SUMS) {
    store_column_sums<ACROSS, GROUPS>(args.column_sums.at(first_row / ROWS), columns, sums);
  }
}
