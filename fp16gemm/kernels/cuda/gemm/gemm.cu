// out = a * b on mma.sync. K is never split: every element is one pass along it, which is what the
// exact emulator computes.
//
// Constants: M, N, K; A_TRANSPOSED, B_TRANSPOSED; Sum, the accumulator's type; RUN, after how many
// products that is added to a Total and starts anew, or 0; TILE_M, TILE_N and TILE_K, a block's step;
// WARPS_M and WARPS_N, which share it; STAGES, the steps in shared memory.
#include "epilogue.cuh"
#include "tiles.cuh"

struct Arguments : EpilogueArguments {
  Array<const a_t> a;  // (batch, M, K), or (batch, K, M)
  Array<const a_t> b;  // (batch, K, N), or (batch, N, K)
};

constexpr int WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N;
constexpr int DOWN = WARP_M / 16, ACROSS = WARP_N / 16, DEPTH = TILE_K / 16;  // In fragments.
constexpr int STEPS = ceil_div(K, TILE_K);
using Results = Accumulator<Total>[DOWN][2 * ACROSS];
using RunSums = Accumulator<Sum>[DOWN][2 * ACROSS];

// One operand's way from global memory to fragments. Its other axis has SIZE elements, of which the
// block takes TILE from `first` on.
template <Operand OPERAND, bool ROWS_ARE_K, int SIZE, int TILE>
struct Stream {
  using Layout = Tile<ROWS_ARE_K ? TILE_K : TILE, ROWS_ARE_K ? TILE : TILE_K>;
  const a_t* start;
  int first;
  FragmentReader<Layout, OPERAND, ROWS_ARE_K> reader;

  DEVICE Stream(const a_t* matrix, int first, int warp_first)
      : start(matrix + (ROWS_ARE_K ? first : i64(first) * K)), first(first), reader(warp_first) {}

  DEVICE void fetch(u32 to, int step, int part, int parts) const {
    constexpr bool RAGGED = SIZE % TILE || K % TILE_K;
    const int k = step * TILE_K, outer_left = SIZE % TILE ? SIZE - first : TILE;
    const int k_left = K % TILE_K ? K - k : TILE_K;
    if (ROWS_ARE_K) {
      copy_tile<Layout, RAGGED>(to, start + i64(k) * SIZE, SIZE, k_left, outer_left, part, parts);
    } else {
      copy_tile<Layout, RAGGED>(to, start + k, K, outer_left, k_left, part, parts);
    }
  }
};

using Left = Stream<Operand::LEFT, A_TRANSPOSED, M, TILE_M>;
using Right = Stream<Operand::RIGHT, !B_TRANSPOSED, N, TILE_N>;
constexpr u32 RIGHT_START = Left::Layout::BYTES, STAGE_BYTES = RIGHT_START + Right::Layout::BYTES;
static_assert(STAGES * STAGE_BYTES <= SHARED_BYTES && DEPTH % 2 == 0);

template <typename Totals>
DEVICE void end_run(RunSums& sums, Totals& results) {
#pragma unroll
  for (int i = 0; i < DOWN; i++) {
#pragma unroll
    for (int j = 0; j < 2 * ACROSS; j++) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const Pair own = sums[i][j].get(half);
        results[i][j].sums[2 * half] += own.low;
        results[i][j].sums[2 * half + 1] += own.high;
      }
      sums[i][j] = {};
    }
  }
}

// Two pipelines keep the tensor cores busy. Copies run STAGES - 1 steps ahead of the products, and
// fragments are read one ahead, even across the barrier between two steps.
DEVICE void multiply(const Left& left, const Right& right, Results& results) {
  Words<4> lefts[2][DOWN], rights[2][ACROSS];
  RunSums sums;
  auto fetch = [&](u32 stage, int step, int part, int parts) {
    if (step >= STEPS) return;
    left.fetch(stage, step, part, parts);
    right.fetch(stage + RIGHT_START, step, part, parts);
  };
  auto read = [&](u32 stage, int k) {
#pragma unroll
    for (int i = 0; i < DOWN; i++) lefts[k % 2][i] = left.reader.read(stage, i, k);
#pragma unroll
    for (int j = 0; j < ACROSS; j++) rights[k % 2][j] = right.reader.read(stage + RIGHT_START, j, k);
  };

#pragma unroll
  for (int step = 0; step < STAGES - 1; step++) {
    fetch(step * STAGE_BYTES, step, 0, 1);
    commit_copies();
  }
  wait_for_copies<STAGES - 2>();
  __syncthreads();
  u32 reading = 0, writing = (STAGES - 1) * STAGE_BYTES;
  read(reading, 0);

  // With stages to spare, a step's copies go out a few at a time among its products.
  constexpr int PARTS = STAGES > 2 ? DEPTH - 1 : 1;
#pragma unroll 1
  for (int step = 0; step < STEPS; step++) {
#pragma unroll
    for (int k = 0; k < DEPTH; k++) {
      if (k == DEPTH - 1) {
        commit_copies();
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        writing = reading;
        reading = reading == (STAGES - 1) * STAGE_BYTES ? 0 : reading + STAGE_BYTES;
      }
      read(reading, (k + 1) % DEPTH);  // After the last step, this reads a stale stage in vain.
      if (k < PARTS) fetch(writing, step + STAGES - 1, k, PARTS);
#pragma unroll
      for (int j = 0; j < ACROSS; j++) {
#pragma unroll
        for (int i = 0; i < DOWN; i++) {
          if (RUN) multiply_add<a_t>(sums[i], j, lefts[k % 2][i], rights[k % 2][j]);
          else multiply_add<a_t>(results[i], j, lefts[k % 2][i], rights[k % 2][j]);
        }
      }
    }
    if constexpr (RUN > 0) {
      if ((step + 1) * TILE_K % max(RUN, 1) == 0 || step + 1 == STEPS) end_run(sums, results);
    }
  }
}

// An fp32 result has no epilogue, and a quad's pairs fill whole sectors.
DEVICE void store_wide(const Arguments& args, const Results& results, int batch, int row, int column) {
  row += lane_index() / 4;
  column += 2 * (lane_index() % 4);
#pragma unroll
  for (int i = 0; i < 2 * DOWN; i++) {
#pragma unroll
    for (int j = 0; j < 2 * ACROSS; j++) {
      if (row + 8 * i >= M || column + 8 * j >= N) continue;
      store_global(args.out.at(batch, row + 8 * i) + column + 8 * j, results[i / 2][j].get(i % 2));
    }
  }
}

DEVICE void run(const Arguments& args) {
  // Blocks go down bands a few tiles wide, so that those in flight share operands in L2.
  constexpr int TILES_M = ceil_div(M, TILE_M), TILES_N = ceil_div(N, TILE_N);
  constexpr int BAND = ceil_div(TILES_N, ceil_div(TILES_N, 12));
  const int batch = blockIdx.x / (TILES_M * TILES_N), tile = blockIdx.x % (TILES_M * TILES_N);
  const int band_start = tile / (BAND * TILES_M) * BAND, in_band = tile % (BAND * TILES_M);
  const int band = TILES_N % BAND ? min(BAND, TILES_N - band_start) : BAND;
  const int row = in_band / band * TILE_M, column = (band_start + in_band % band) * TILE_N;
  const int warp_row = warp_index() / WARPS_N * WARP_M, warp_column = warp_index() % WARPS_N * WARP_N;

  Results results;
  multiply(Left(args.a.at(batch), row, warp_row), Right(args.b.at(batch), column, warp_column), results);

  if (sizeof(out_t) == 4) return store_wide(args, results, batch, row + warp_row, column + warp_column);
  // A 16-bit result passes through shared memory, so that each thread gets eight whole columns.
  using Staged = Tile<TILE_M, TILE_N>;
  static_assert(Staged::BYTES <= SHARED_BYTES && 32 * THREADS <= SHARED_BYTES);
  __syncthreads();
  write_results<Staged, DOWN, 2 * ACROSS>(0, warp_row, warp_column, [&](int i, int j, int half) {
    return results[i][j].packed<a_t>(half);
  });
  __syncthreads();
  const int chunk = threadIdx.x % Staged::CHUNKS;
  const Columns<N, N % TILE_N != 0> columns{column + 8 * chunk};
  if (HAS_BIAS || HAS_SLOPE || ACTIVATION != Activation::none) {
    finish_rows<TILE_M, M, Staged::CHUNKS>(args, batch, row, columns, [&](int own_row) {
      return unpack_eight<a_t>(load_shared<Words<4>>(Staged::offset(own_row, chunk)));
    });
    return;
  }
  constexpr int GROUPS = THREADS / Staged::CHUNKS;
  if (threadIdx.x >= GROUPS * Staged::CHUNKS || !columns.has(0)) return;
  const int rows = M % TILE_M ? min(TILE_M, M - row) : TILE_M;
#pragma unroll 8
  for (int own_row = threadIdx.x / Staged::CHUNKS; own_row < rows; own_row += GROUPS) {
    store_global(args.out.at(batch, row + own_row) + columns.first,
                 load_shared<Words<4>>(Staged::offset(own_row, chunk)));
  }
}
