// An fp8 GEMM on wgmma, for Hopper. A block keeps its multiprocessor, and makes one part of the
// result after another. One warp loads operands into a ring of stages, and two warpgroups multiply.
// After each run a warpgroup must wait for the sums, to add them to its totals.
//
// - With a HEIGHT of 1, a part is one tile, and each warpgroup has half. It spends its waits on
//   finishing the tile before, a step at a time.
// - With 2, each has a tile of its own, and they share the right operand. That asks less of L2, but
//   leaves no registers for an epilogue.
// - A bulky finisher gets two warpgroups, which take over each tile through shared memory. That
//   leaves no registers for a third, so the first warp that multiplies also loads.
//
// Constants: those of fp8_finishers.cuh; BLOCKS; STAGES; RIGHT_BYTES, what is loaded of a right tile.
#include "fp8_finishers.cuh"
#include "ptx_hopper.cuh"

constexpr int PARTS = BATCH * DOWN / HEIGHT * ACROSS;
constexpr u32 STAGE_BYTES = HEIGHT * TILE_BYTES + RIGHT_BYTES;  // One run of both operands.
// Shared memory holds the ring, the mbarriers, and staged tiles.
constexpr u32 MBARRIERS_START = STAGES * STAGE_BYTES, STAGED_START = MBARRIERS_START + 128;
constexpr u32 ROWS_STAGED = STAGED_START - 16, COLUMNS_READ = STAGED_START - 8;
constexpr u32 HANDED_OVER = STAGED_START - 32, READY_FOR_MORE = STAGED_START - 24;  // A bulky finisher's.
static_assert(THREADS == (IS_BULKY ? 512 : 384) && STAGES <= 6);
static_assert(STAGED_START + STAGED_TILES * STAGED_BYTES <= SHARED_BYTES);
static_assert(HEIGHT == 1 || !(READS_COLUMNS || HAS_SLOPE || PASSES > 1 || DOWN % 2));

// The steps that finish a part. The eager ones follow its last run at once, and the late ones are
// spread over the next part's busy runs.
constexpr int STEPS = IS_BULKY ? 0 : ROW_STEPS + (READS_COLUMNS ? 1 + COLUMN_STEPS : 0);
constexpr int EAGER_STEPS = HEIGHT == 2 ? ROW_STEPS : 0, LATE_STEPS = STEPS - EAGER_STEPS;
constexpr int BUSY_RUNS = RUNS < LATE_STEPS ? RUNS : LATE_STEPS;

// A place in the ring, which runs on from one tile to the next.
struct Stage {
  u32 slot = 0, phase = 0;

  DEVICE u32 left(u32 tile) const { return slot * STAGE_BYTES + tile * TILE_BYTES; }
  DEVICE u32 right() const { return left(HEIGHT); }
  DEVICE u32 full() const { return MBARRIERS_START + 16 * slot; }
  DEVICE u32 free() const { return full() + 8; }
  DEVICE Stage next() const { return slot + 1 < STAGES ? Stage{slot + 1, phase} : Stage{0, phase ^ 1}; }
};

// Fills the ring, a run at a time. A whole warp must call it.
struct Loader {
  const Arguments& args;
  int part = blockIdx.x, count = 0;  // `count` numbers the part's runs in all passes.
  Place first = locate(part, 0);
  Stage stage;

  DEVICE bool has_more() const { return part < PARTS; }

  DEVICE void load_run() {
    const int pass = PASSES > 1 && count >= RUNS, run = count - pass * RUNS;
    wait_past(stage.free(), stage.phase ^ 1);
    if (threadIdx.x % 32 == 0) {
      copy_bulk(stage.right(), right_tile(args, first, run, pass), RIGHT_BYTES, stage.full());
#pragma unroll
      for (int tile = 0; tile < HEIGHT; tile++) {
        const Place place = {first.batch, first.down + tile, first.across};
        copy_bulk(stage.left(tile), left_tile(args, place, run), TILE_BYTES, stage.full());
      }
    }
    __syncwarp();
    stage = stage.next();
    if (++count < PASSES * RUNS) return;
    count = 0;
    first = locate(part += BLOCKS, 0);
  }
};

DEVICE void arrive_as_warp(u32 barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) arrive(barrier);
}

// `phase` counts the tiles that this block has finished, modulo 2.
DEVICE void finish_step(Finisher& finisher, int step, u32 phase) {
  if (step < ROW_STEPS) {
    if (READS_COLUMNS && step == Finisher::FIRST_STAGING_STEP) wait_past(COLUMNS_READ, phase ^ 1);
    finisher.row_step(step);
    if (READS_COLUMNS && step == ROW_STEPS - 1) arrive(ROWS_STAGED);
  } else if (step >= STEPS - COLUMN_STEPS) {  // The step between lets the other warps catch up.
    if (step == STEPS - COLUMN_STEPS) wait_past(ROWS_STAGED, phase);
    finisher.column_step(step - (STEPS - COLUMN_STEPS));
    if (step == STEPS - 1) arrive(COLUMNS_READ);
  }
}

template <int FIRST, int END>
DEVICE void finish_steps(Finisher& finisher, u32 phase) {
#pragma unroll
  for (int step = FIRST; step < END; step++) finish_step(finisher, step, phase);
}

DEVICE void multiply(const Arguments& args, u32 warp) {
  // This warp has HEIGHT slabs of its tile, which are four apart: a wgmma covers four warps' slabs.
  const u32 tile = warp * HEIGHT / WARPS, first_slab = warp % (WARPS / HEIGHT);
  const u32 zero = first_lanes(threadIdx.x % 32);
  Finisher finisher = {args, {args, {}, warp}};
  Stage stage;
  float sums[64] = {};  // Left undefined, they make ptxas 12.2 to 12.8 serialise every wgmma.
  u32 phase = 1;  // Of the part before.
  Loader loader = {args};
  auto load_if_loader = [&] {
    if (IS_BULKY && warp == 0 && loader.has_more()) loader.load_run();
  };
#pragma unroll 1
  for (int ahead = 1; ahead < STAGES; ahead++) load_if_loader();
  wait_past(stage.full(), stage.phase);
  for (int part = blockIdx.x; part < PARTS; part += BLOCKS, phase ^= 1) {
    const Place place = locate(part, tile, STAGED_START);
    float totals[HEIGHT][64];

    auto add_run = [&](int pass, int run, bool is_busy) {
      const Stage own = stage;
#pragma unroll
      for (int i = 0; i < HEIGHT; i++) {
        const u32 slab = first_slab + 4 * i;
        start_wgmma_run(sums, own.left(tile) + RUN * 64 * (slab / 4), own.right(), zero);
        const Pair scales = slab_scales(own.left(tile), own.right(), 16 * slab);
        load_if_loader();
#pragma unroll
        for (int step = EAGER_STEPS; step < STEPS; step++) {
          if (!is_busy || (step - EAGER_STEPS) * BUSY_RUNS / LATE_STEPS != run) continue;
          if (part != blockIdx.x) finish_step(finisher, step, phase);
          if (step == ROW_STEPS - 1) finisher.prefetch(place);  // Its registers are free again.
        }
        if (i == HEIGHT - 1) {
          stage = own.next();
          if (run + 1 < RUNS || pass + 1 < PASSES || part + BLOCKS < PARTS) wait_past(stage.full(), stage.phase);
        }
        wait_for_wgmma(sums);
        if (i == HEIGHT - 1) arrive_as_warp(own.free());
        promote(totals[i], sums, scales);
      }
    };
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const int busy_runs = pass ? 0 : BUSY_RUNS;
#pragma unroll
      for (int i = 0; i < HEIGHT; i++) start_from_bias(totals[i], args, place);
#pragma unroll
      for (int run = 0; run < busy_runs; run++) add_run(pass, run, true);
#pragma unroll 1
      for (int run = busy_runs; run < RUNS; run++) add_run(pass, run, false);
#pragma unroll
      for (int i = 0; i < HEIGHT; i++) {
        finisher.rounding.warp = first_slab + 4 * i;
        if (IS_BULKY) wait_past(READY_FOR_MORE, phase);
        finisher.take(place, totals[i], pass);
        if (IS_BULKY) arrive(HANDED_OVER);
        finish_steps<0, EAGER_STEPS>(finisher, phase ^ 1);
      }
    }
  }
  finish_steps<EAGER_STEPS, STEPS>(finisher, phase);
}

// A template, since only a bulky finisher has `start`.
template <typename Bulky>
DEVICE void finish_tiles(const Arguments& args, u32 warp) {
  Bulky finisher = {args, {args, {}, warp}};
  finisher.prefetch(locate(blockIdx.x, 0));
  u32 phase = 0;
  for (int part = blockIdx.x; part < PARTS; part += BLOCKS, phase ^= 1) {
    if constexpr (IS_BULKY) finisher.start(locate(part, 0, STAGED_START));
    wait_past(HANDED_OVER, phase);
    wait_past(COLUMNS_READ, phase ^ 1);
#pragma unroll 1
    for (int step = 0; step < ROW_STEPS; step++) finisher.row_step(step);
    arrive(ROWS_STAGED);
    if (part + BLOCKS < PARTS) finisher.prefetch(locate(part + BLOCKS, 0));
    wait_past(ROWS_STAGED, phase);
#pragma unroll
    for (int step = 0; step < COLUMN_STEPS; step++) {
      finisher.column_step(step);
      if (step == 0) arrive(READY_FOR_MORE);  // The first staged tile is where totals are left.
    }
    arrive(COLUMNS_READ);
  }
}

DEVICE void run(const Arguments& args) {
  if (threadIdx.x == 0) {
    for (Stage stage; stage.phase == 0; stage = stage.next()) {
      init_mbarrier(stage.full(), HEIGHT + 1);
      init_mbarrier(stage.free(), WARPS);
    }
    // Each thread arrives for itself: racecheck cannot tell that one lane may speak for its warp.
    for (u32 barrier = HANDED_OVER; barrier < STAGED_START; barrier += 8) init_mbarrier(barrier, 32 * WARPS);
  }
  __syncthreads();
  // The other warpgroups hand registers to the two that multiply. The block's total cannot grow.
  const u32 warp = first_lanes(threadIdx.x / 32);
  if (warp < WARPS) {
    set_registers<IS_BULKY ? 144 : 240, true>();
    multiply(args, warp);
  } else if (IS_BULKY) {
    set_registers<112, false>();
    finish_tiles<Finisher>(args, warp - WARPS);
  } else {
    set_registers<24, false>();
    if (warp > WARPS) return;
#pragma unroll 1
    for (Loader loader = {args}; loader.has_more();) loader.load_run();
  }
}
