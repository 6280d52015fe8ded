// Rows in global memory, eight elements to a thread, and sums down their columns.
#pragma once

#include "ptx.cuh"

#define FOR_EIGHT(e) _Pragma("unroll") for (int e = 0; e < 8; e++)

// The blocks in reverse. A GEMM writes its last rows last, so those are the ones still in L2.
DEVICE u32 block_from_the_end() { return gridDim.x - 1 - blockIdx.x; }

struct Eight {
  float values[8];
  DEVICE float& operator[](int e) { return values[e]; }
  DEVICE float operator[](int e) const { return values[e]; }
  DEVICE void operator+=(const Eight& other) { FOR_EIGHT(e) values[e] += other[e]; }
  DEVICE void operator*=(const Eight& other) { FOR_EIGHT(e) values[e] *= other[e]; }
};

template <typename T>
DEVICE Eight unpack_eight(const Words<4>& words) {
  Eight eight;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const Pair pair = unpack<T>(words[i]);
    eight[2 * i] = pair.low;
    eight[2 * i + 1] = pair.high;
  }
  return eight;
}

template <typename T>
DEVICE Words<4> pack_eight(const Eight& eight) {
  Words<4> words;
#pragma unroll
  for (int i = 0; i < 4; i++) words[i] = pack<T>(eight[2 * i], eight[2 * i + 1]);
  return words;
}

// What would be read back from an array of T.
template <typename T>
DEVICE Eight rounded(const Eight& eight) {
  if constexpr (sizeof(T) == 4) return eight;
  else return unpack_eight<T>(pack_eight<T>(eight));
}

// A thread's eight columns of rows that are WIDTH wide. With RAGGED, some may lie beyond the end:
// they read as zeros, and are not written.
template <int WIDTH, bool RAGGED>
struct Columns {
  // Rows of other widths are not aligned, and go element by element.
  static constexpr bool ALIGNED = WIDTH % 8 == 0;
  int first;

  DEVICE bool has(int e) const { return !RAGGED || first + (ALIGNED ? 0 : e) < WIDTH; }

  // A 32-bit integer comes back as the float with its bits.
  template <typename T>
  DEVICE Eight load(const T* row) const {
    // Columns beyond the end read the row's start. A branch would keep loads from overlapping.
    Eight eight;
    if constexpr (!ALIGNED) {
      FOR_EIGHT(e) {
        const T* from = row + (has(e) ? first + e : 0);
        if constexpr (sizeof(T) == 4) eight[e] = load_global<float>(from);
        else eight[e] = unpack<T>(load_global<unsigned short>(from)).low;
      }
    } else if constexpr (sizeof(T) == 4) {
      const T* from = row + (has(0) ? first : 0);
      const Words<4> words[2] = {load_global<Words<4>>(from), load_global<Words<4>>(from + 4)};
      FOR_EIGHT(e) eight[e] = __uint_as_float(words[e / 4][e % 4]);
    } else {
      eight = unpack_eight<T>(load_global<Words<4>>(row + (has(0) ? first : 0)));
    }
    FOR_EIGHT(e) eight[e] = has(e) ? eight[e] : 0.f;
    return eight;
  }

  template <typename T>
  DEVICE void store(T* row, const Eight& eight) const {
    if constexpr (!ALIGNED) {
      FOR_EIGHT(e) {
        if (!has(e)) continue;
        if constexpr (sizeof(T) == 4) store_global<float>(row + first + e, eight[e]);
        else store_global<unsigned short>(row + first + e, pack<T>(eight[e], 0.f));
      }
    } else if (has(0)) {
      Words<4> words[2];
      if constexpr (sizeof(T) == 4) {
        FOR_EIGHT(e) words[e / 4][e % 4] = __float_as_uint(eight[e]);
        store_global(row + first + 4, words[1]);
      } else {
        words[0] = pack_eight<T>(eight);
      }
      store_global(row + first, words[0]);
    }
  }
};

// Adds up the sums of GROUPS groups of ACROSS threads, which hold the same columns, and writes the
// totals to `row`. Every thread of the block must call it. It overwrites 32 bytes of shared memory
// for each thread.
template <int ACROSS, int GROUPS, typename Own>
DEVICE void store_column_sums(float* row, const Own& columns, Eight sums) {
  if (GROUPS > 1) {
    __syncthreads();
    FOR_EIGHT(e) store_shared<float>(4 * (e * THREADS + threadIdx.x), sums[e]);
    __syncthreads();
  }
  if (threadIdx.x >= ACROSS) return;
  for (int group = 1; group < GROUPS; group++) {
    FOR_EIGHT(e) sums[e] += load_shared<float>(4 * (e * THREADS + group * ACROSS + threadIdx.x));
  }
  columns.store(row, sums);
}
