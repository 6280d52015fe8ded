// What an fp8 GEMM does with a warp's slab of totals, before it leaves the chip.
//
// For a part of the result, a GEMM calls `prefetch`, `take` for each of its PASSES, each `row_step`,
// and after a barrier each `column_step`. Small steps let it fit them between its products. A
// finisher that IS_BULKY has too much to do for that. Its `take` leaves the totals in shared memory,
// so other warps can do the rest, after `start`.
//
// Constants: those of fp8_product.cuh; FINISHER, one of the structs here, with its PASSES,
// STAGED_TILES and IS_BULKY.
#pragma once

#include "fp8_product.cuh"

DEVICE Eight eight_of(const float (&totals)[64], int half, int i) {
  Eight eight;
  FOR_EIGHT(e) eight[e] = totals[total_index(half, i, e)];
  return eight;
}

DEVICE void round_to_bf16(Quarter (&held)[2], const float (&totals)[64]) {
  FOR_HALVES(half) FOR_FOUR(i) held[half].parts[i] = pack_eight<bf16>(eight_of(totals, half, i));
}

// activation(totals * slope), in all the forms that are asked for.
struct Activating {
  static constexpr int ROW_STEPS = 8, FIRST_STAGING_STEP = 3, COLUMN_STEPS = 2;
  const Arguments& args;
  Rounding rounding;
  Eight values[2][4];
  Quarter held, slopes[2];

  DEVICE void prefetch(const Place& place) {
    if (HAS_SLOPE) FOR_HALVES(half) slopes[half] = load_quarter(args.slope.data + rounding.own_values(place, half, N));
  }

  DEVICE void take(const Place& place, const float (&totals)[64], int pass) {
    rounding.start(place);
    FOR_HALVES(half) FOR_FOUR(i) {
      values[half][i] = eight_of(totals, half, i);
      if (HAS_SLOPE) values[half][i] *= unpack_eight<bf16>(slopes[half].parts[i]);
    }
  }

  DEVICE void row_step(int step) {
    const int half = step / 4, i = step % 4;
    const i64 offset = rounding.own_values(rounding.place, half, N);
    const Columns<RUN, false> part{32 * i};
    const Eight new_slopes = activate<ACTIVATION>(values[half][i]);
    if (HAS_OUT_SLOPE) part.store(args.out_slope.data + offset, new_slopes);
    if (HAS_OUT) part.store(args.out.at(rounding.place.batch) + offset, values[half][i]);
    held.parts[i] = pack_eight<bf16>(values[half][i]);
    if (i == 3) rounding.add_rows(half, held);
    if (step == ROW_STEPS - 1) rounding.end_rows();
  }

  DEVICE void column_step(int step) const { rounding.add_columns(step); }
};

// activation(gate) * value by rows, from one pass for the gates and one for the values. Those two
// go to `out`, if a backward pass wants them.
struct Gating {
  static constexpr int ROW_STEPS = 8, FIRST_STAGING_STEP = 0, COLUMN_STEPS = 0;
  const Arguments& args;
  Rounding rounding;
  Quarter gates[2], values[2];

  DEVICE void prefetch(const Place& place) const {}

  DEVICE void take(const Place& place, const float (&totals)[64], int pass) {
    rounding.start(place);
    round_to_bf16(pass ? values : gates, totals);
  }

  DEVICE void row_step(int step) {
    const int half = step / 4, i = step % 4;
    Words<4>& gate = gates[half].parts[i];
    if (HAS_OUT) {
      out_t* own = args.out.data + rounding.own_values(rounding.place, half, 2 * N) + 32 * i;
      store_global(own, gate);
      store_global(own + N, values[half].parts[i]);
    }
    Eight hidden = unpack_eight<bf16>(gate);
    activate<ACTIVATION>(hidden);
    hidden *= unpack_eight<bf16>(values[half].parts[i]);
    gate = pack_eight<bf16>(hidden);
    if (i == 3) rounding.add_rows(half, gates[half]);
  }

  DEVICE void column_step(int step) const {}
};

// From the hidden layer's gradient to that of `both`, in both forms. It also makes the hidden layer
// again, by columns, for the second weight's gradient.
struct GatingBackward {
  // A row step is half of the slab, and a column step one of the staged tiles.
  static constexpr int ROW_STEPS = 2, FIRST_STAGING_STEP = 0, COLUMN_STEPS = 3;
  const Arguments& args;
  Rounding rounding;  // Of the gates' gradient.
  Rounding of_values = {args, {}, rounding.warp};
  RoundingAs<false, true, false, false> of_hidden = {{{}, args.hidden_by_columns, {}}, {}, rounding.warp};
  Quarter gates, values;  // Of one half. Their gradients then take their registers.

  DEVICE const bf16* own_gates(const Place& place, int half) const {
    return args.both.data + rounding.own_values(place, half, 2 * N);
  }

  DEVICE void prefetch(const Place& place) {
    gates = load_quarter(own_gates(place, 0));
    values = load_quarter(own_gates(place, 0) + N);
    // A row's four lanes ask for its two cache lines of gates, and its two of values.
    prefetch_global(own_gates(place, 1) + threadIdx.x % 2 * 64 + threadIdx.x / 2 % 2 * N);
  }

  DEVICE void start(const Place& place) {
    of_hidden.start(place);
    rounding.start({0, place.down, place.across, place.staged + STAGED_BYTES});
    of_values.start({0, place.down, ACROSS + place.across, place.staged + 2 * STAGED_BYTES});
  }

  // Where a part of the cotangent waits, until the hidden layer is staged in its place.
  DEVICE u32 parked(int half, int i) const { return of_hidden.place.offset(rounding.own_run(half), own_chunk(i)); }

  DEVICE void take(const Place& place, const float (&totals)[64], int pass) {
    start(place);
    FOR_HALVES(half) FOR_FOUR(i) store_shared(parked(half, i), pack_eight<bf16>(eight_of(totals, half, i)));
  }

  DEVICE void row_step(int half) {
    FOR_FOUR(i) {
      Eight gate = unpack_eight<bf16>(gates.parts[i]), value = unpack_eight<bf16>(values.parts[i]);
      Eight cotangent = unpack_eight<bf16>(load_shared<Words<4>>(parked(half, i))), slopes = activate<ACTIVATION>(gate);
      FOR_EIGHT(e) slopes[e] *= cotangent[e] * value[e];
      cotangent *= gate;
      value *= gate;
      gates.parts[i] = pack_eight<bf16>(slopes);
      values.parts[i] = pack_eight<bf16>(cotangent);
      store_shared(parked(half, i), pack_eight<bf16>(value));
    }
    rounding.add_rows(half, gates);
    if (half == 0) gates = load_quarter(own_gates(rounding.place, 1));
    of_values.add_rows(half, values);
    if (half == 0) values = load_quarter(own_gates(rounding.place, 1) + N);
    if (half == 0) return;
    rounding.end_rows();
    of_values.end_rows();
  }

  DEVICE void column_step(int step) const {
    if (step == 0) FOR_HALVES(half) of_hidden.add_columns(half);
    if (step == 1) FOR_HALVES(half) rounding.add_columns(half);
    if (step == 2) FOR_HALVES(half) of_values.add_columns(half);
  }
};

using Finisher = FINISHER;
constexpr int ROW_STEPS = Finisher::ROW_STEPS, COLUMN_STEPS = Finisher::COLUMN_STEPS;
