// Rounds a bf16 matrix to fp8 tiles, both ways in one pass. A block takes a tile.
//
// Constants: those of fp8.cuh; ACROSS, the matrix's width in tiles; CORES, the card's.
#include "fp8.cuh"

struct Arguments : Fp8Arguments {
  Array<const bf16> x;  // (rows, columns)
};

DEVICE void run(const Arguments& args) {
  static_assert(THREADS == 32 * WARPS);
  const int tile = blockIdx.x;  // From the start, which is where a norm ends.
  const Place place = {0, tile / ACROSS, tile % ACROSS, 0};
  Rounding rounding = {args, place, threadIdx.x / 32};
  Quarter held[2];
  FOR_HALVES(half) held[half] = load_quarter(args.x.data + rounding.own_values(place, half, RUN * ACROSS));
  // Memory would idle while this block rounds, so it asks for a later block's tile.
  if (const int later = tile + CORES; later < gridDim.x) {
    const i64 row = RUN * (later / ACROSS) + threadIdx.x / 2;
    prefetch_global(args.x.at(row) + RUN * (later % ACROSS) + threadIdx.x % 2 * (RUN / 2));
  }
  FOR_HALVES(half) rounding.add_rows(half, held[half]);
  if (!READS_COLUMNS && !ROWS_GO_RIGHT) return;
  rounding.end_rows();
  __syncthreads();
  FOR_HALVES(half) {
    const u32 kept_at = right_order(rounding.own_run(half));
    if (ROWS_GO_RIGHT) quantize(held[half], rounding.tiles_largest(), rounding.tile(args.by_rows), kept_at);
    if (READS_COLUMNS) rounding.add_columns(half);
  }
}
