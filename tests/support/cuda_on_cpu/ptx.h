// The functions of the kernels' ptx.cuh and ptx_hopper.cuh, for a CPU. Including this first keeps
// those files out.
#define FP16GEMM_PTX
#define FP16GEMM_PTX_HOPPER

#define __device__
#define __global__
#define __launch_bounds__(...)
#define DEVICE inline

#include "runtime.h"
#include "types.cuh"

template <typename To, typename From>
To same_bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

inline u32 __float_as_uint(float x) { return same_bits<u32>(x); }
inline float __uint_as_float(u32 x) { return same_bits<float>(x); }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
inline float fast_exp2(float x) { return __builtin_exp2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
#define __log2f __builtin_log2f
#define fabsf __builtin_fabsf
#define fmaxf __builtin_fmaxf
#define ceilf __builtin_ceilf

inline void __syncthreads() { meet({Meeting::BARRIER, {0, 0}}); }
inline void __syncwarp() { meet({Meeting::WARP}); }

template <typename T>
T load_shared(u32 offset) { return *static_cast<T*>(shared_memory(offset, sizeof(T), false)); }

template <typename T>
void store_shared(u32 offset, T value) { *static_cast<T*>(shared_memory(offset, sizeof(T), true)) = value; }

template <typename T>
T load_global(const void* from) {
  T value;
  __builtin_memcpy(&value, global_memory(from, sizeof(T), false), sizeof(T));
  return value;
}

template <typename T>
void store_global(void* to, T value) { __builtin_memcpy(global_memory(to, sizeof(T), true), &value, sizeof(T)); }

inline void prefetch_global(const void* from) { global_memory(from, 1, false); }

template <typename T>
const T* opaque(const T* pointer) { return pointer; }

template <bool ALWAYS_REAL>
void copy_async(u32 to, const void* from, bool is_real) { start_copy(to, ALWAYS_REAL || is_real ? from : nullptr); }

template <int PENDING>
void wait_for_copies() { finish_copies(PENDING); }

template <bool TRANSPOSE>
Words<4> load_matrices(u32 offset) {
  Words<4> result;
  meet({TRANSPOSE ? Meeting::LOAD_TRANSPOSED : Meeting::LOAD, {offset}, result.words});
  return result;
}

template <typename T, typename Sum, int COUNT>
void mma(Sum (&sum)[COUNT], const Words<4>& a, u32 b0, u32 b1) {
  const auto kind = COUNT == 2 ? Meeting::MMA_F16_IN_F16 : is_same<T, f16> ? Meeting::MMA_F16 : Meeting::MMA_BF16;
  meet({kind, {a[0], a[1], a[2], a[3], b0, b1}, sum});
}

inline float shuffle_xor(float value, int mask) {
  meet({Meeting::SHUFFLE, {__float_as_uint(value), u32(mask)}, &value});
  return value;
}

template <typename T>
u32 pack(float low, float high) {
  return round_to_16_bits(low, is_same<T, bf16>) | round_to_16_bits(high, is_same<T, bf16>) << 16;
}

template <typename T>
Pair unpack(u32 word) {
  return {from_16_bits(word & 0xffff, is_same<T, bf16>), from_16_bits(word >> 16, is_same<T, bf16>)};
}

inline u32 multiply_halves(u32 a, u32 b) {
  const Pair x = unpack<f16>(a), y = unpack<f16>(b);
  return pack<f16>(x.low * y.low, x.high * y.high);
}

inline u32 multiply_bf16(u32 a, u32 b) {
  const Pair x = unpack<bf16>(a), y = unpack<bf16>(b);
  return pack<bf16>(x.low * y.low, x.high * y.high);
}

inline float multiply_flushing(float a, float b) { return fabsf(a * b) < 0x1p-126f ? 0.f : a * b; }

inline u32 larger_magnitudes(u32 a, u32 b) {
  return max(a & 0x7fff, b & 0x7fff) | max(a & 0x7fff0000, b & 0x7fff0000) | (a ^ b) & 0x80008000;
}

inline u32 pack_e4m3(float a, float b, float c, float d) {
  return round_to_e4m3(a) | round_to_e4m3(b) << 8 | round_to_e4m3(c) << 16 | round_to_e4m3(d) << 24;
}

inline void mma_e4m3(float (&sum)[4], const Words<4>& a, u32 b0, u32 b1) {
  meet({Meeting::MMA_E4M3, {a[0], a[1], a[2], a[3], b0, b1}, sum});
}

inline void wait_past(u32 barrier, u32 phase) { meet({Meeting::MBARRIER, {barrier, phase}}); }

template <int COUNT, bool TAKE>
void set_registers() {}

inline u32 first_lanes(u32 value) { return __float_as_uint(shuffle_xor(__uint_as_float(value), threadIdx.x % 32)); }
inline void start_wgmma_run(float (&sums)[64], u32 left, u32 right, u32) { meet({Meeting::WGMMA, {left, right}, sums}); }
inline void wait_for_wgmma(float (&sums)[64]) {}
inline u32 opaque(u32 offset) { return offset; }
