// An fp8 GEMM on mma.sync, for Ada and later cards. A block makes one tile of the result, and each
// of its warps one slab.
//
// Constants: those of fp8_finishers.cuh; STAGES, the runs in shared memory.
#include "fp8_finishers.cuh"

constexpr u32 STAGE_BYTES = 2 * TILE_BYTES;  // One run of both operands, in shared memory.
static_assert(THREADS == 256 && HEIGHT == 1 && STAGES * STAGE_BYTES <= SHARED_BYTES);
static_assert(STAGED_TILES * STAGED_BYTES <= SHARED_BYTES);

// `count` numbers the runs of all passes.
DEVICE void fetch(const Arguments& args, const Place& place, int count) {
  if (count < PASSES * RUNS) {
    const int pass = PASSES > 1 && count >= RUNS, run = count - pass * RUNS;
    const u8* from[2] = {left_tile(args, place, run), right_tile(args, place, run, pass)};
#pragma unroll
    for (int i = 0; i < 2 * ceil_div(TILE_BYTES, 16 * THREADS); i++) {
      const u32 offset = 16 * (i / 2 * THREADS + threadIdx.x), to = count % STAGES * STAGE_BYTES;
      if (offset < TILE_BYTES) copy_async<true>(to + i % 2 * TILE_BYTES + offset, from[i % 2] + offset, true);
    }
  }
  commit_copies();
}

// Adds the run in the stage at `left` to the slab from `row` on.
DEVICE void add_run(float (&totals)[64], u32 left, u32 row) {
  const u32 right = left + TILE_BYTES, lane = threadIdx.x % 32;
  const u32 own_left = left + RUN * row + lane / 8 % 2 * 1024 + lane / 16 * 128 + lane % 8 * 16;
  Words<4> lefts[4];
  FOR_FOUR(k) lefts[k] = load_matrices<false>(own_left + 256 * k);
  const Pair scales = slab_scales(left, right, row);
  FOR_FOUR(group) {  // Of four times eight columns, whose products do not wait for each other.
    float sums[4][4] = {};
#pragma unroll
    for (int k = 0; k < 4; k += 2) {
      Words<4> rights[4];
      FOR_FOUR(j) rights[j] = load_matrices<false>(right + 1024 * (4 * group + j) + 256 * k + 16 * lane);
      FOR_FOUR(j) mma_e4m3(sums[j], lefts[k], rights[j][0], rights[j][1]);
      FOR_FOUR(j) mma_e4m3(sums[j], lefts[k + 1], rights[j][2], rights[j][3]);
    }
    FOR_FOUR(j) promote(&totals[16 * group + 4 * j], sums[j], scales);
  }
}

DEVICE void run(const Arguments& args) {
  const Place place = locate(blockIdx.x, 0);
  const u32 warp = threadIdx.x / 32;
  Finisher finisher = {args, {args, place, warp}};
#pragma unroll
  for (int count = 0; count < STAGES - 1; count++) fetch(args, place, count);
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    float totals[64];
    start_from_bias(totals, args, place);
#pragma unroll 1
    for (int count = pass * RUNS; count < (pass + 1) * RUNS; count++) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();
      fetch(args, place, count + STAGES - 1);
      add_run(totals, count % STAGES * STAGE_BYTES, 16 * warp);
    }
    finisher.prefetch(place);
    if (READS_COLUMNS) __syncthreads();  // The result is staged over the operands.
    finisher.take(place, totals, pass);
  }

#pragma unroll
  for (int step = 0; step < ROW_STEPS; step++) finisher.row_step(step);
  if (!READS_COLUMNS) return;
  __syncthreads();
#pragma unroll
  for (int step = 0; step < COLUMN_STEPS; step++) finisher.column_step(step);
}
