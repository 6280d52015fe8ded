// What the two fp8 GEMMs share. In both, each of eight warps holds a slab of 16 rows of a tile of
// the result, as tensor cores leave it.
//
// Constants: those of fp8.cuh; ACTIVATION; BATCH; DOWN, ACROSS and RUNS, the product's M, N and K in
// tiles; A_BY_COLUMNS and B_BY_COLUMNS, whether an operand's runs are its matrix's columns;
// HEIGHT, the tiles that a block makes at once, one above the other.
#pragma once

#include "activations.cuh"
#include "fp8.cuh"

struct Arguments : Fp8Arguments {
  Array<const u8> a;        // (batch, DOWN, RUNS, TILE_BYTES), or by columns (batch, RUNS, DOWN, ...).
  Array<const u8> b;        // Likewise, with ACROSS.
  Array<const float> bias;  // (N,)
  Array<const bf16> slope;  // (M, N): a factor on the product, in a backward pass.
  Array<const bf16> both;   // (M, 2 * N): gates and then values, in a gate's backward pass.
  Array<out_t> out;         // (batch, M, N), or a gate's `both`.
  Array<bf16> out_slope;    // (M, N): the activation's slope.
  Array<u8> hidden_by_columns;
};

constexpr int N = RUN * ACROSS;
static_assert(!ROWS_GO_RIGHT, "only weights are right operands by rows");

DEVICE const u8* left_tile(const Arguments& args, const Place& place, int run) {
  return A_BY_COLUMNS ? args.a.at(place.batch, run, place.down) : args.a.at(place.batch, place.down, run);
}

// A gate's second pass is for the values, in the right operand's second half.
DEVICE const u8* right_tile(const Arguments& args, const Place& place, int run, int pass) {
  const int across = place.across + pass * ACROSS;
  return B_BY_COLUMNS ? args.b.at(place.batch, run, across) : args.b.at(place.batch, across, run);
}

// A tile of a part of the result. Parts are numbered down bands, so that those in flight share
// operands in L2.
DEVICE Place locate(u32 part, u32 tile, u32 staged = 0) {
  constexpr int ROWS = DOWN / HEIGHT, BAND = ceil_div(ACROSS, ceil_div(ACROSS, 16));
  const u32 batch = BATCH > 1 ? part / (ROWS * ACROSS) : 0, rest = part - batch * (ROWS * ACROSS);
  const u32 band_start = ACROSS > BAND ? rest / (BAND * ROWS) * BAND : 0, in_band = rest - band_start * ROWS;
  const u32 band = ACROSS % BAND ? min(BAND, int(ACROSS - band_start)) : BAND;
  return {int(batch), int(in_band / band * HEIGHT + tile), int(band_start + in_band % band), staged};
}

// Where a lane's totals hold element e of part i of a Quarter, for the slab's upper or lower half.
DEVICE constexpr int total_index(int half, int i, int e) { return 16 * i + e / 2 * 4 + 2 * half + e % 2; }

DEVICE void start_from_bias(float (&totals)[64], const Arguments& args, const Place& place) {
  FOR_FOUR(i) {
    const Columns<RUN, false> columns{int(8 * own_chunk(i))};
    const Eight bias = HAS_BIAS ? columns.load(args.bias.data + RUN * place.across) : Eight{};
    FOR_HALVES(half) FOR_EIGHT(e) totals[total_index(half, i, e)] = bias[e];
  }
}

// Both operands' scales for a lane's two rows of the slab from row `first` on. The tiles are in
// shared memory.
DEVICE Pair slab_scales(u32 left, u32 right, u32 first) {
  const u32 own = left + SCALES_START + 4 * (first + threadIdx.x % 32 / 4);
  const float shared = load_shared<float>(right + SCALES_START);
  return {multiply_flushing(load_shared<float>(own), shared), multiply_flushing(load_shared<float>(own + 32), shared)};
}

// Adds a run's sums, scaled back, to the fp32 totals. Of each four, two are of either row.
template <int COUNT>
DEVICE void promote(float* totals, const float (&sums)[COUNT], Pair scales) {
#pragma unroll
  for (int e = 0; e < COUNT; e++) totals[e] += sums[e] * (e / 2 % 2 ? scales.high : scales.low);
}
