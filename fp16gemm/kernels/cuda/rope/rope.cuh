// What RoPE's two kernels share. LANES neighbouring threads hold a head, twice eight features each.
//
// Constants: BATCH, LENGTH; HEADS, of which the first QUERIES take the first scale, and the first
// TURNED are normalised and turned; DIM, a head's size, and ROTATED, how many of its features turn,
// both multiples of 16; LANES, which is DIM / 16 or, with a norm, the next power of two; EPSILON;
// SIDES, 2 if a pair's features have their own angles; INTERLEAVED, if they are neighbours.
#pragma once

#include "rows.cuh"

struct RopeArguments {
  Array<const x_t> x;            // (BATCH * LENGTH, HEADS, DIM)
  Array<const scales_t> scales;  // (1 or 2, DIM)
  Array<const float> cosines;    // (BATCH or 1, LENGTH, SIDES, ROTATED / 2)
  Array<const float> sines;      // Likewise.
};

constexpr i64 ITEMS = i64(BATCH) * LENGTH * HEADS * LANES;
using OwnColumns = Columns<DIM, DIM != 16 * LANES>;

#define FOR_HALVES(h) _Pragma("unroll") for (int h = 0; h < 2; h++)

DEVICE bool lane_turns(int lane) { return ROTATED == 16 * LANES || 16 * lane < ROTATED; }

// Where features turn, a thread holds both features of eight pairs.
DEVICE OwnColumns own_columns(int lane, int half) {
  return {lane_turns(lane) && !INTERLEAVED ? 8 * lane + half * (ROTATED / 2) : 16 * lane + 8 * half};
}

// One thread's share of one head.
struct Share {
  int token, head, lane;
  DEVICE Share(i64 item) : token(item / (LANES * HEADS)), head(item / LANES % HEADS), lane(item % LANES) {}

  template <typename T>
  DEVICE void load(Eight (&values)[2], const T* row) const {
    FOR_HALVES(h) values[h] = own_columns(lane, h).load(row);
  }

  template <typename T>
  DEVICE void store(const Array<T>& array, const Eight (&values)[2]) const {
    FOR_HALVES(h) own_columns(lane, h).store(array.at(token, head), values[h]);
  }

  // A `sign` of -1 applies the transpose, which turns back.
  DEVICE void turn(const RopeArguments& args, Eight (&values)[2], int sign) const {
    if (head >= TURNED || !lane_turns(lane)) return;
    const Columns<ROTATED / 2, false> columns{8 * lane};
    Eight cosines[SIDES], sines[SIDES];
#pragma unroll
    for (int side = 0; side < SIDES; side++) {
      cosines[side] = columns.load(args.cosines.at(token / LENGTH, token % LENGTH, side));
      sines[side] = columns.load(args.sines.at(token / LENGTH, token % LENGTH, side));
    }
    constexpr int LAST = SIDES - 1;
    FOR_EIGHT(e) {
      float& first = INTERLEAVED ? values[e / 4][2 * e % 8] : values[0][e];
      float& second = INTERLEAVED ? values[e / 4][2 * e % 8 + 1] : values[1][e];
      const float x = first, y = second;
      first = x * cosines[0][e] - y * (sign > 0 ? sines[0][e] : -sines[LAST][e]);
      second = y * cosines[LAST][e] + x * (sign > 0 ? sines[LAST][e] : -sines[0][e]);
    }
  }
};

// The mean of a * b over a head. Every thread of the warp must call it.
DEVICE float head_mean(const Eight (&a)[2], const Eight (&b)[2]) {
  float sum = 0.f;
  FOR_HALVES(h) FOR_EIGHT(e) sum += a[h][e] * b[h][e];
#pragma unroll
  for (int mask = LANES / 2; mask > 0; mask /= 2) sum += shuffle_xor(sum, mask);
  return sum * (1.f / DIM);
}
