// Tiles in shared memory, and the fragments in which the tensor cores take and give them.
//
// In a 16 x 8 result, a lane holds two neighbouring columns, 2 * (lane % 4) and the next, of two
// rows: lane / 4, and that + 8. The code calls those rows the upper and lower `half`.
#pragma once

#include "ptx.cuh"

DEVICE int lane_index() { return threadIdx.x % 32; }
DEVICE int warp_index() { return threadIdx.x / 32; }

// The layout of ROWS x COLUMNS 16-bit elements, in chunks of eight (16 bytes).
//
// ldmatrix reads one chunk of each of eight rows, which must lie in different banks. Where the width
// is a power of two, a row's number permutes its chunks. Other widths get a chunk of padding.
template <int ROWS_, int COLUMNS>
struct Tile {
  static constexpr int ROWS = ROWS_, CHUNKS = COLUMNS / 8;
  static constexpr bool SWIZZLED = COLUMNS >= 32 && (COLUMNS & (COLUMNS - 1)) == 0;
  static constexpr u32 ROW_BYTES = 16 * (SWIZZLED ? CHUNKS : CHUNKS + 1), BYTES = ROWS * ROW_BYTES;

  DEVICE static u32 offset(int row, int chunk) {
    if (SWIZZLED) chunk ^= CHUNKS == 4 ? row / 2 % 4 : row % 8;
    return row * ROW_BYTES + 16 * chunk;
  }

  // An offset, moved by constants: a multiple of 8 rows, and chunks that share no bit with its own.
  // In this form all of a thread's addresses are a few registers plus an immediate.
  DEVICE static u32 moved(u32 offset, int rows, int chunks) {
    if (!SWIZZLED) return offset + rows * ROW_BYTES + 16 * chunks;
    return (offset ^ 16 * (chunks % 8)) + rows * ROW_BYTES + 16 * (chunks / 8 * 8);
  }
};

// Starts copying a tile from a matrix that has `rows` x `columns` elements from `from` on. What lies
// beyond becomes zeros. A caller may spread the work by asking for one of several `parts` at a time.
template <typename Layout, bool RAGGED, typename T>
DEVICE void copy_tile(u32 to, const T* from, i64 stride, int rows, int columns, int part = 0,
                      int parts = 1) {
  constexpr int CHUNKS = Layout::CHUNKS, ACROSS = CHUNKS % 8 == 0 ? 8 : CHUNKS % 4 == 0 ? 4 : 2;
  constexpr int DOWN = THREADS / ACROSS, PER_ROW = CHUNKS / ACROSS;
  constexpr int COPIES = ceil_div(Layout::ROWS, DOWN) * PER_ROW;
  const int row = threadIdx.x / ACROSS, chunk = threadIdx.x % ACROSS;
  const u32 own = Layout::offset(row, chunk);
  from = opaque(from + (row * stride + 8 * chunk));
#pragma unroll
  for (int i = 0; i < COPIES; i++) {
    const int down = i / PER_ROW * DOWN, across = i % PER_ROW * ACROSS;
    const bool is_in_tile = down + DOWN <= Layout::ROWS || row + down < Layout::ROWS;
    if (i * parts / COPIES == part && is_in_tile) {
      const bool is_real = row + down < rows && 8 * (chunk + across) < columns;
      copy_async<!RAGGED>(to + Layout::moved(own, down, across), from + down * stride + 8 * across,
                          is_real);
    }
  }
}

enum class Operand { LEFT, RIGHT };

// Reads 16 x 16 fragments of a product's operand. A right one serves two results side by side.
//
// K is the summed axis, and the other is the `outer` one. The tile may have either as its rows.
template <typename Layout, Operand OPERAND, bool ROWS_ARE_K>
struct FragmentReader {
  u32 own;

  DEVICE explicit FragmentReader(int first_outer = 0) {
    // mma wants a left operand's four matrices in the order of `outer`, and a right one's of K.
    const int lane = lane_index(), fast = lane / 8 % 2, slow = lane / 16;
    const int outer = first_outer / 8 + (OPERAND == Operand::LEFT ? fast : slow);
    const int k = OPERAND == Operand::LEFT ? slow : fast;
    own = ROWS_ARE_K ? Layout::offset(8 * k + lane % 8, outer)
                     : Layout::offset(8 * outer + lane % 8, k);
  }

  // Both indices count fragments.
  DEVICE Words<4> read(u32 tile, int outer, int k) const {
    const u32 offset = ROWS_ARE_K ? Layout::moved(own, 16 * k, 2 * outer)
                                  : Layout::moved(own, 16 * outer, 2 * k);
    return load_matrices<ROWS_ARE_K>(tile + offset);
  }
};

// A lane's share of a 16 x 8 result, summed in `Sum`.
template <typename Sum>
struct Accumulator {
  float sums[4] = {};
  DEVICE Pair get(int half) const { return {sums[2 * half], sums[2 * half + 1]}; }
  template <typename T>
  DEVICE u32 packed(int half) const { return pack<T>(sums[2 * half], sums[2 * half + 1]); }
  DEVICE void scale(int half, float factor) {
    sums[2 * half] *= factor;
    sums[2 * half + 1] *= factor;
  }
};

template <>
struct Accumulator<f16> {
  u32 sums[2] = {};
  DEVICE Pair get(int half) const { return unpack<f16>(sums[half]); }
  template <typename T>
  DEVICE u32 packed(int half) const { return sums[half]; }
  // The factor is rounded to fp16, so it should be a power of two.
  DEVICE void scale(int half, float factor) {
    sums[half] = multiply_halves(sums[half], pack<f16>(factor, factor));
  }
};

// Adds the product of two fragments to the results at `2 * column` and the next.
template <typename T, typename Sum, int COUNT>
DEVICE void multiply_add(Accumulator<Sum> (&results)[COUNT], int column, const Words<4>& left,
                         const Words<4>& right) {
  mma<T>(results[2 * column].sums, left, right[0], right[1]);
  mma<T>(results[2 * column + 1].sums, left, right[2], right[3]);
}

// Writes a warp's results to a tile, from `first_row` and `first_column` on. `word(i, j, half)` gives
// this lane's two elements of one half of the 16 x 8 result (i, j).
template <typename Layout, int DOWN, int ACROSS, typename Word>
DEVICE void write_results(u32 tile, int first_row, int first_column, Word word) {
  const int lane = lane_index();
  const u32 own = Layout::offset(first_row + lane / 4, first_column / 8) + 4 * (lane % 4);
#pragma unroll
  for (int i = 0; i < 2 * DOWN; i++) {
#pragma unroll
    for (int j = 0; j < ACROSS; j++) {
      store_shared<u32>(tile + Layout::moved(own, 8 * i, j), word(i / 2, j, i % 2));
    }
  }
}
