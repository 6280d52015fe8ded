// The gradients of norm.cu in one pass over memory. A block goes through many rows, and keeps its
// share of the sums that are the vectors' gradients in registers.
//
// Constants: those of norm.cuh; BLOCKS; SUMS_INPUT_BIAS, SUMS_SCALE and SUMS_BIAS, which vectors
// there are.
#include "norm.cuh"

struct Arguments : NormArguments {
  Array<const total_t> total;            // Where the forward pass kept it, in place of its inputs.
  Array<const float> statistics;         // (ROWS, 2)
  Array<const cotangent_t> cotangent;    // (ROWS, WIDTH), like the next four.
  Array<const cotangent_t> cotangent_2;  // Of the result's second use.
  Array<const total_t> total_cotangent;
  Array<x_grad_t> x_grad;
  Array<residual_grad_t> residual_grad;  // Absent if it would equal `x_grad`.
  Array<float> vector_sums;              // (BLOCKS, vectors, WIDTH): input bias, scale and bias.
};

// A turn is too short to hide the wait for memory, so it asks for the next one's row early.
DEVICE void prefetch_row(const Arguments& args, int row) {
  FOR_CHUNKS(c) {
    const OwnColumns columns = own_columns(c);
    if (row < 0 || threadIdx.x % 4 || !columns.has(0)) continue;
    prefetch_global(args.cotangent.at(row) + columns.first);
    if (HAS_COTANGENT_2) prefetch_global(args.cotangent_2.at(row) + columns.first);
    if (HAS_TOTAL) prefetch_global(args.total.at(row) + columns.first);
    if (HAS_TOTAL) prefetch_global(args.total_cotangent.at(row) + columns.first);
    if (HAS_X) prefetch_global(args.x.at(row) + columns.first);
    if (HAS_RESIDUAL) prefetch_global(args.residual.at(row) + columns.first);
  }
}

DEVICE void run(const Arguments& args) {
  Eight input_bias_sums[CHUNKS] = {}, scale_sums[CHUNKS] = {}, bias_sums[CHUNKS] = {};
#pragma unroll 1
  for (int turn = 0; (blockIdx.x + turn * BLOCKS) * GROUPS < ROWS; turn++) {
    const int wanted = (blockIdx.x + turn * BLOCKS) * GROUPS + threadIdx.x / ROW_THREADS;
    const bool is_real = ROWS % GROUPS == 0 || wanted < ROWS;
    const int row = is_real ? ROWS - 1 - wanted : 0;  // The last rows are still in L2.
    prefetch_row(args, row - BLOCKS * GROUPS);
    const auto [mean, inverse] = load_global<Pair>(args.statistics.at(row));
    Eight normal[CHUNKS], grads[CHUNKS];
    u32 kept[CHUNKS];
    Pair sums = {};
    FOR_CHUNKS(c) {
      const OwnColumns columns = own_columns(c);
      grads[c] = columns.load(args.cotangent.at(row));
      if (HAS_COTANGENT_2) grads[c] += columns.load(args.cotangent_2.at(row));
      kept[c] = kept_bits(args, row, columns);
      normal[c] = HAS_TOTAL ? columns.load(args.total.at(row)) : add_inputs(args, row, columns, kept[c]);
      FOR_EIGHT(e) {
        normal[c][e] = (normal[c][e] - mean) * inverse;
        if (is_real) scale_sums[c][e] += grads[c][e] * normal[c][e];
      }
      if (is_real) bias_sums[c] += grads[c];
      if (HAS_SCALE) grads[c] *= columns.load(args.scale.data);
      FOR_EIGHT(e) sums = {sums.low + grads[c][e], sums.high + grads[c][e] * normal[c][e]};
    }
    // The norm's gradient is what is left of the cotangent without its mean, and without its part
    // along the normalised row.
    const auto [level, along] = row_means(sums, turn);
    if (!is_real) continue;
    FOR_CHUNKS(c) {
      const OwnColumns columns = own_columns(c);
      FOR_EIGHT(e) {
        grads[c][e] = (grads[c][e] - (IS_CENTRED ? level : 0.f) - normal[c][e] * along) * inverse;
      }
      if (HAS_TOTAL) grads[c] += columns.load(args.total_cotangent.at(row));
      if (HAS_RESIDUAL_GRAD) columns.store(args.residual_grad.at(row), grads[c]);
      drop(grads[c], kept[c]);
      columns.store(args.x_grad.at(row), grads[c]);
      input_bias_sums[c] += grads[c];
    }
  }
  FOR_CHUNKS(c) {
    int vector = 0;
    auto store = [&](const Eight& sums) {
      store_column_sums<ROW_THREADS, GROUPS>(args.vector_sums.at(blockIdx.x, vector++), own_columns(c), sums);
    };
    if (SUMS_INPUT_BIAS) store(input_bias_sums[c]);
    if (SUMS_SCALE) store(scale_sums[c]);
    if (SUMS_BIAS) store(bias_sums[c]);
  }
}
