// A gated activation, activation(gate) * value, and with `hidden_grad` its gradients too.
//
// Constants: ACTIVATION; ROWS and WIDTH, of the result; BLOCK_ROWS, which a block takes of 256
// columns.
#include "activations.cuh"

struct Arguments {
  Array<const product_t> product;      // (ROWS, 2, WIDTH): the gate, and then the value.
  Array<const bias_t> bias;            // (2, WIDTH)
  Array<const product_t> hidden_grad;  // (ROWS, WIDTH)
  Array<product_t> hidden;             // (ROWS, WIDTH)
  Array<product_t> product_grad;       // Like `product`.
  Array<float> column_sums;            // (blocks of rows, 2, WIDTH): of `product_grad`.
};

DEVICE void run(const Arguments& args) {
  constexpr int ACROSS = 32, GROUPS = THREADS / ACROSS, BLOCKS_ACROSS = ceil_div(WIDTH, 8 * ACROSS);
  const int block_row = block_from_the_end() / BLOCKS_ACROSS, end = min((block_row + 1) * BLOCK_ROWS, ROWS);
  const int chunk = blockIdx.x % BLOCKS_ACROSS * ACROSS + threadIdx.x % ACROSS;
  const Columns<WIDTH, WIDTH % (8 * ACROSS) != 0> columns{8 * chunk};
  Eight gate_sums = {}, value_sums = {};
#pragma unroll 1
  for (int row = block_row * BLOCK_ROWS + threadIdx.x / ACROSS; row < end; row += GROUPS) {
    Eight gate = columns.load(args.product.at(row, 0)), value = columns.load(args.product.at(row, 1));
    const Eight cotangent = HAS_HIDDEN_GRAD ? columns.load(args.hidden_grad.at(row)) : Eight{};
    if (HAS_BIAS) {
      gate += columns.load(args.bias.at(0));
      value += columns.load(args.bias.at(1));
    }
    const Eight slopes = activate<ACTIVATION>(gate);
    Eight hidden, gate_grad, value_grad;
    FOR_EIGHT(e) {
      hidden[e] = gate[e] * value[e];
      gate_grad[e] = cotangent[e] * value[e] * slopes[e];
      value_grad[e] = cotangent[e] * gate[e];
    }
    columns.store(args.hidden.at(row), hidden);
    if (HAS_HIDDEN_GRAD) {
      columns.store(args.product_grad.at(row, 0), gate_grad);
      columns.store(args.product_grad.at(row, 1), value_grad);
      gate_sums += gate_grad;
      value_sums += value_grad;
    }
  }
  if (HAS_COLUMN_SUMS) {
    store_column_sums<ACROSS, GROUPS>(args.column_sums.at(block_row, 0), columns, gate_sums);
    store_column_sums<ACROSS, GROUPS>(args.column_sums.at(block_row, 1), columns, value_sums);
  }
}
