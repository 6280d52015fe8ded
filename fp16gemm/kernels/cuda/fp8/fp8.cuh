// Rounds a 128 x 128 tile of bf16 values to E4M3 for the products that will read it: by rows for
// one that sums along them, and by columns for one that sums down those. `fp8.quantize` defines the
// rounding, and `fp8_tiles.py` the tiles that come of it.
//
// A warp takes eight rows or columns at a time, and four lanes hold each. Rows come from registers,
// and are staged in shared memory, from where columns are read.
//
// Constants: ROWS_GO_RIGHT and COLUMNS_GO_RIGHT, whether that result is to be a right operand.
#pragma once

#include "rows.cuh"

struct Fp8Arguments {
  Array<u8> by_rows;  // (batch, rows / RUN, columns / RUN, TILE_BYTES), like the next.
  Array<u8> by_columns;
  Array<float> column_sums;  // (rows / RUN, columns): for a bias's gradient.
};

constexpr int RUN = 128, WARPS = 8;  // Those that share a tile, 16 rows and then 16 columns each.
constexpr u32 SCALES_START = RUN * RUN, TILE_BYTES = SCALES_START + 4 * RUN;
// A staged tile's values are followed by each warp's largest.
constexpr u32 LARGEST_START = 2 * RUN * RUN, STAGED_BYTES = LARGEST_START + 128;
constexpr bool READS_COLUMNS = HAS_BY_COLUMNS || HAS_COLUMN_SUMS;
constexpr int INFINITY_BITS = 0x7f800000;

#define FOR_HALVES(half) _Pragma("unroll") for (int half = 0; half < 2; half++)
#define FOR_FOUR(i) _Pragma("unroll") for (int i = 0; i < 4; i++)

// Which tile of the whole array, and where in shared memory it is staged.
struct Place {
  int batch, down, across;
  u32 staged;

  // Of a row's eight values from 8 * chunk on. The swizzle keeps three kinds of access free of bank
  // conflicts: to eight rows on end, to four chunks of two rows, and `add_columns`'s.
  DEVICE u32 offset(u32 row, u32 chunk) const {
    const u32 swizzle = row % 2 * 4 + (row / 2 ^ row / 8) % 4;
    return staged + 256 * row + 128 * (chunk / 8) + 16 * (chunk % 8 ^ swizzle);
  }
};

// A lane's share of a run: its eight values from 32 * i + 8 * (lane % 4) on, for each i.
struct Quarter { Words<4> parts[4]; };

DEVICE u32 own_chunk(u32 i) { return 4 * i + threadIdx.x % 4; }

DEVICE Quarter load_quarter(const bf16* first) {
  Quarter held;
  FOR_FOUR(i) held.parts[i] = load_global<Words<4>>(first + 32 * i);
  return held;
}

// Where a right operand keeps a run, and also which run it keeps there. A tensor core gives a lane
// pairs of columns, and in this order those join up to a Quarter.
DEVICE u32 right_order(u32 run) { return run / 32 * 32 + run / 2 % 4 * 8 + run / 8 % 4 * 2 + run % 2; }

// Magnitudes are an fp32's bits, which keep their order, with NaN on top.
DEVICE int larger_half(u32 pair) { return max(int(pair << 16 & 0x7fff0000), int(pair & 0x7fff0000)); }

DEVICE int largest_of(const Quarter& held) {
  Words<4> pairs = held.parts[0];
#pragma unroll
  for (int i = 4; i < 16; i++) pairs[i % 4] = larger_magnitudes(pairs[i % 4], held.parts[i / 4][i % 4]);
  return larger_half(larger_magnitudes(larger_magnitudes(pairs[0], pairs[1]), larger_magnitudes(pairs[2], pairs[3])));
}

// Over groups of LANES neighbours.
template <int LANES>
DEVICE int largest_among(int own) {
#pragma unroll
  for (int mask = 1; mask < LANES; mask *= 2) {
    own = max(own, int(__float_as_uint(shuffle_xor(__uint_as_float(own), mask))));
  }
  return own;
}

// For a shared scale: makes infinities NaN, and gives the largest of the other values.
DEVICE int largest_finite(Quarter& held) {
  const int largest = largest_of(held);
  if (largest < INFINITY_BITS) return largest;
  u32 finite = 0;
#pragma unroll
  for (int i = 0; i < 16; i++) {
    u32& pair = held.parts[i / 4][i % 4];
    // A half's top bit tells whether it is inf or NaN.
    const u32 is_special = (opaque(pair) & 0x7f807f80) + 0x00800080 & 0x80008000;
    finite = larger_magnitudes(finite, pair & ~(is_special - (is_special >> 15)));
    pair |= is_special >> 9;
  }
  return larger_half(finite);
}

// Writes a lane's share of a run to its place in an fp8 tile, scaled so that `largest` fits.
DEVICE void quantize(const Quarter& held, int largest, u8* tile, u32 run) {
  // E4M3 ends at 1.75 * 2^8. The addition carries if the significand is over 1.75.
  const int exponent = max(int((u32(largest) + 0x1fffff) >> 23) - 8, 1);
  const bool is_finite = largest < INFINITY_BITS;
  // Times the smallest scale, infinities stay, and finite values vanish beside them.
  const u32 inverses = (is_finite ? 254 - exponent : 1) * 0x00800080;  // A power of two in bf16, twice.
  const u32 quarter = threadIdx.x % 4;
  if (quarter == 0) store_global<u32>(tile + SCALES_START + 4 * run, is_finite ? exponent << 23 : INFINITY_BITS);
  u8* first = tile + (run / 8 * 1024 + quarter / 2 * 128 + run % 8 * 16 + quarter % 2 * 8);
  FOR_FOUR(i) {
    Words<4> scaled;
    FOR_FOUR(j) scaled[j] = multiply_bf16(held.parts[i][j], inverses);
    const Eight x = unpack_eight<bf16>(scaled);
    store_global(first + 256 * i, Words<2>{pack_e4m3(x[0], x[1], x[2], x[3]), pack_e4m3(x[4], x[5], x[6], x[7])});
  }
}

// One warp's part in rounding a tile. Between `end_rows` and `add_columns`, all must pass a barrier.
// AS_RIGHT says whether the columns are to be a right operand.
template <bool BY_ROWS, bool BY_COLUMNS, bool COLUMN_SUMS, bool AS_RIGHT>
struct RoundingAs {
  static constexpr bool IS_STAGED = BY_COLUMNS || COLUMN_SUMS, SHARES_SCALE = ROWS_GO_RIGHT || AS_RIGHT;

  Fp8Arguments args;
  Place place;
  u32 warp;
  int largest = 0;  // Of this lane's finite values.

  DEVICE void start(const Place& next) {
    place = next;
    largest = 0;
  }

  DEVICE u8* tile(const Array<u8>& tiles) const { return tiles.at(place.batch, place.down, place.across); }

  DEVICE u32 own_run(int half) const { return 16 * warp + 8 * half + threadIdx.x % 32 / 4; }

  // Where this lane's Quarter of a row starts, in a matrix that is `width` wide.
  DEVICE i64 own_values(const Place& in, int half, i64 width) const {
    return (RUN * in.down + own_run(half)) * width + (RUN * in.across + 8 * own_chunk(0));
  }

  DEVICE void add_rows(int half, Quarter& held) {
    const u32 row = own_run(half);
    if (BY_ROWS && !ROWS_GO_RIGHT) quantize(held, largest_among<4>(largest_of(held)), tile(args.by_rows), row);
    if (SHARES_SCALE) largest = max(largest, largest_finite(held));
    if (!IS_STAGED) return;
    FOR_FOUR(i) {
      if (AS_RIGHT) {  // Staged in the order in which they will be kept.
        FOR_FOUR(j) store_shared(place.offset(row, 4 * i + j) + 4 * (threadIdx.x % 4), held.parts[i][j]);
      } else {
        store_shared(place.offset(row, own_chunk(i)), held.parts[i]);
      }
    }
  }

  DEVICE void end_rows() const {
    if (!SHARES_SCALE) return;
    const int all = largest_among<32>(largest);
    if (threadIdx.x % 32 == 0) store_shared(place.staged + LARGEST_START + 4 * warp, all);
  }

  DEVICE int tiles_largest() const {
    return largest_among<WARPS>(load_shared<int>(place.staged + LARGEST_START + 4 * (threadIdx.x % WARPS)));
  }

  DEVICE void add_columns(int half) const {
    // A transposed load gives a lane two rows of each matrix. With these it gets eight on end.
    const u32 lane = threadIdx.x % 32, row = lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2, run = own_run(half);
    Quarter held;
    FOR_FOUR(i) held.parts[i] = load_matrices<true>(place.offset(row, 2 * warp + half) + 32 * 256 * i);
    if (BY_COLUMNS) {
      quantize(held, AS_RIGHT ? tiles_largest() : largest_among<4>(largest_of(held)), tile(args.by_columns), run);
    }
    if (COLUMN_SUMS) store_sum(held, AS_RIGHT ? right_order(run) : run);
  }

  DEVICE void store_sum(const Quarter& held, u32 column) const {
    float sum = 0.f;
    FOR_FOUR(i) {
      const Eight values = unpack_eight<bf16>(held.parts[i]);
      FOR_EIGHT(e) sum += values[e];
    }
    sum += shuffle_xor(sum, 1);
    sum += shuffle_xor(sum, 2);
    if (threadIdx.x % 4 == 0) store_global(args.column_sums.at(place.down) + RUN * place.across + column, sum);
  }
};

// To the forms that the kernel's own arguments ask for.
using Rounding = RoundingAs<HAS_BY_ROWS, HAS_BY_COLUMNS, HAS_COLUMN_SUMS, COLUMNS_GO_RIGHT>;
