// A GEMM's epilogue as a kernel of its own, for a product that a library made.
//
// Constants: ROWS and WIDTH, of the product; BLOCK_ROWS, which a block takes of 256 columns.
#include "epilogue.cuh"

struct Arguments : EpilogueArguments {
  Array<const out_t> product;  // (ROWS, WIDTH)
};

DEVICE void run(const Arguments& args) {
  constexpr int ACROSS = 32, BLOCKS_ACROSS = ceil_div(WIDTH, 8 * ACROSS);
  const int first_row = block_from_the_end() / BLOCKS_ACROSS * BLOCK_ROWS;
  const int chunk = blockIdx.x % BLOCKS_ACROSS * ACROSS + threadIdx.x % ACROSS;
  const Columns<WIDTH, WIDTH % (8 * ACROSS) != 0> columns{8 * chunk};
  finish_rows<BLOCK_ROWS, ROWS, ACROSS>(args, 0, first_row, columns, [&](int row) {
    return columns.load(args.product.at(first_row + row));
  });
}
