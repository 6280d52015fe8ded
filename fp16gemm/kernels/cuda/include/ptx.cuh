// Every instruction that the kernels write by hand, and every access to memory.
//
// Turing lacks cp.async and the 16-deep mma, and gets the same functions from what it has. The
// tests have a second version of this file, which runs the kernels on a CPU.
#ifndef FP16GEMM_PTX
#define FP16GEMM_PTX

#include "types.cuh"

#define DEVICE __device__ __forceinline__

// Shared memory is one pool, addressed by byte offsets.
extern __shared__ __align__(128) char pool[];

DEVICE u32 shared_address(u32 offset) { return u32(__cvta_generic_to_shared(pool)) + offset; }

template <typename T>
DEVICE T load_shared(u32 offset) { return *reinterpret_cast<const T*>(pool + offset); }

template <typename T>
DEVICE void store_shared(u32 offset, T value) { *reinterpret_cast<T*>(pool + offset) = value; }

template <typename T>
DEVICE T load_global(const void* from) { return *static_cast<const T*>(from); }

// As volatile assembly, so that the compiler does not keep a loop's invariant loads in registers.
template <>
DEVICE Words<4> load_global(const void* from) {
  Words<4> w;
  asm volatile("ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(from));
  return w;
}

template <typename T>
DEVICE void store_global(void* to, T value) { *static_cast<T*>(to) = value; }

// Starts bringing an address into the L2 cache, for a load that comes later.
DEVICE void prefetch_global(const void* from) { asm volatile("prefetch.global.L2 [%0];" :: "l"(from)); }

// Hides how a pointer was computed. The compiler then reaches its neighbours by immediate offsets,
// where it would otherwise work out each address from the start.
template <typename T>
DEVICE const T* opaque(const T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// Likewise for a number. The code that depends on it also stays where it is written.
DEVICE u32 opaque(u32 number) {
  asm volatile("" : "+r"(number));
  return number;
}

// Starts a copy of 16 bytes to shared memory. Unless `is_real`, it reads nothing and writes zeros.
template <bool ALWAYS_REAL>
DEVICE void copy_async(u32 to, const void* from, bool is_real) {
#if __CUDA_ARCH__ >= 800
  if (ALWAYS_REAL) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(shared_address(to)), "l"(from));
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(shared_address(to)), "l"(from), "r"(is_real ? 16 : 0));
  }
#else
  store_shared(to, ALWAYS_REAL || is_real ? load_global<Words<4>>(from) : Words<4>{});
#endif
}

// Closes a group of copies.
DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;");
#endif
}

// Waits until at most `PENDING` of this thread's groups are still under way.
template <int PENDING>
DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
#endif
}

// Four 8 x 8 matrices of 16-bit elements. Lane i gives the offset of row i % 8 of matrix i / 8.
template <bool TRANSPOSE>
DEVICE Words<4> load_matrices(u32 offset) {
  Words<4> w;
  if (TRANSPOSE) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(shared_address(offset)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(shared_address(offset)));
  }
  return w;
}

// sum += a * b, for a 16 x 16 `a` and a 16 x 8 `b` of type T, with an fp16 accumulator.
template <typename T>
DEVICE void mma(u32 (&sum)[2], const Words<4>& a, u32 b0, u32 b1) {
  static_assert(is_same<T, f16>, "only fp16 operands have a 16-bit accumulator");
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};"
      : "+r"(sum[0]), "+r"(sum[1]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int k = 0; k < 2; k++) {
    asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3}, {%4}, {%0,%1};"
        : "+r"(sum[0]), "+r"(sum[1]) : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
  }
#endif
}

// The same with an fp32 accumulator.
template <typename T>
DEVICE void mma(float (&sum)[4], const Words<4>& a, u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
  if (is_same<T, f16>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
#else
  static_assert(is_same<T, f16>, "Turing has no bf16 tensor cores");
#pragma unroll
  for (int k = 0; k < 2; k++) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
  }
#endif
}

// The value of the lane whose number differs from this one's in the bits of `mask`.
DEVICE float shuffle_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

// Two floats, rounded to nearest even, in one word.
template <typename T>
DEVICE u32 pack(float low, float high) {
  u32 word;
#if __CUDA_ARCH__ >= 800
  if (is_same<T, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
#else
  if (is_same<T, f16>) {
    asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(word) : "f"(low), "f"(high));
  } else {
    auto round = [](float x) {
      const u32 bits = __float_as_uint(x);
      return x != x ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    word = round(low) | round(high) << 16;
  }
#endif
  return word;
}

template <typename T>
DEVICE Pair unpack(u32 word) {
  if (is_same<T, bf16>) return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  Pair pair;
  asm("{.reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
      : "=f"(pair.low), "=f"(pair.high) : "r"(word));
  return pair;
}

// Two fp16 products at once.
DEVICE u32 multiply_halves(u32 a, u32 b) {
  u32 product;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

// A product that is zero where it would be subnormal, as in XLA.
DEVICE float multiply_flushing(float a, float b) {
  asm("mul.rn.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

#if __CUDA_ARCH__ >= 890
// Of two pairs of bf16 values, each place's larger magnitude or NaN, with any sign.
DEVICE u32 larger_magnitudes(u32 a, u32 b) {
  asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Two bf16 products at once. Ada has only the form that adds, and adding -0 changes nothing.
DEVICE u32 multiply_bf16(u32 a, u32 b) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
  return a;
}

// Four floats, rounded to nearest even E4M3, in one word. An infinity becomes the largest value.
DEVICE u32 pack_e4m3(float a, float b, float c, float d) {
  u32 word;
  asm("{.reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; cvt.rn.satfinite.e4m3x2.f32 h, %4, %3;"
      " mov.b32 %0, {l, h};}" : "=r"(word) : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}

// sum += a * b, for a 16 x 32 `a` and a 32 x 8 `b`.
DEVICE void mma_e4m3(float (&sum)[4], const Words<4>& a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#endif

// These two are good to 22 bits.
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

#endif
