// The types that the kernels share. NVRTC comes with no headers, so these stand in for CUDA's.
#pragma once

using u8 = unsigned char;
using u32 = unsigned;
using i64 = long long;

// The 16-bit floats only name a format. Kernels handle them two to a word.
struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };

template <typename A, typename B> constexpr bool is_same = false;
template <typename A> constexpr bool is_same<A, A> = true;

// 32-bit words that move together, in one load or store.
template <int COUNT>
struct alignas(4 * COUNT) Words {
  u32 words[COUNT];
  __device__ u32& operator[](int i) { return words[i]; }
  __device__ u32 operator[](int i) const { return words[i]; }
};

struct alignas(8) Pair { float low, high; };

// A kernel's argument. The launcher fills in the strides as constants, with 0 for an axis of size
// one, so that such an axis broadcasts.
template <typename T>
struct Array {
  T* data;
  i64 strides[4];
  __device__ T* at(int i, int j = 0, int k = 0, int l = 0) const {
    return data + i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3];
  }
};

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

constexpr float LOG2_E = 1.4426950408889634f;
