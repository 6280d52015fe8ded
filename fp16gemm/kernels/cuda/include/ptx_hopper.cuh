// The instructions that only compute capability 9.0 has. The tests have a second version of these,
// as of ptx.cuh.
#ifndef FP16GEMM_PTX_HOPPER
#define FP16GEMM_PTX_HOPPER

#include "ptx.cuh"

// An mbarrier is 8 bytes of shared memory. Its phase flips after `count` arrivals, once the bytes
// that those announced have landed too.
DEVICE void init_mbarrier(u32 barrier, u32 count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\n fence.proxy.async.shared::cta;"
               :: "r"(shared_address(barrier)), "r"(count) : "memory");
}

DEVICE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(barrier)) : "memory");
}

// Waits until the barrier has left this phase. A new one is in phase 0.
DEVICE void wait_past(u32 barrier, u32 phase) {
  asm volatile("{ .reg .pred passed;\n AGAIN: mbarrier.try_wait.parity.shared::cta.b64 passed, [%0], %1;\n"
               " @!passed bra AGAIN; }"
               :: "r"(shared_address(barrier)), "r"(phase) : "memory");
}

// Starts a copy to shared memory, which counts as one arrival.
DEVICE void copy_bulk(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
               " cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :: "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)) : "memory");
}

// A warpgroup takes registers from the block's pool, or gives them back.
template <int COUNT, bool TAKE>
DEVICE void set_registers() {
  if (TAKE) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT));
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT));
}

// Lane 0's value, which the compiler knows to be the same in all lanes, and no more than that.
DEVICE u32 first_lanes(u32 value) { return __shfl_sync(~0u, value, 0); }

#define EIGHT(kind, x, i) kind(x[i]), kind(x[i + 1]), kind(x[i + 2]), kind(x[i + 3]), \
                          kind(x[i + 4]), kind(x[i + 5]), kind(x[i + 6]), kind(x[i + 7])
#define ALL_64(kind, x) EIGHT(kind, x, 0), EIGHT(kind, x, 8), EIGHT(kind, x, 16), EIGHT(kind, x, 24), \
                        EIGHT(kind, x, 32), EIGHT(kind, x, 40), EIGHT(kind, x, 48), EIGHT(kind, x, 56)
#define WGMMA_E4M3(step, adds)                                                              \
  "add.s32 low, %64, " #step "; mov.b64 a, {low, %66};\n"                                   \
  "add.s32 low, %65, " #step "; mov.b64 b, {low, %66};\n"                                   \
  "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {"                                 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"  \
  "%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45," \
  "%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, a, b, " #adds ", 1, 1;\n"

// Starts a warpgroup's sums over a run, of 64 rows from `left` on and 128 from `right` on, which are
// offsets into fp8 tiles in shared memory.
//
// `zero` says that the old sums are not added. It must come from `first_lanes`: if ptxas knew its
// value, it would give the new sums registers of their own, and spill.
DEVICE void start_wgmma_run(float (&sums)[64], u32 left, u32 right, u32 zero) {
  // A descriptor counts in 16 bytes: the start, the step along K, and the step to the next 8 rows.
  auto start = [](u32 offset) { return shared_address(offset) >> 4 | (128 / 16) << 16; };
  asm volatile("{ .reg .b32 low; .reg .b64 a, b; .reg .pred never;\n"
               "setp.ne.u32 never, %67, 0; wgmma.fence.sync.aligned;\n"
               WGMMA_E4M3(0, never) WGMMA_E4M3(16, 1) WGMMA_E4M3(32, 1) WGMMA_E4M3(48, 1)
               "wgmma.commit_group.sync.aligned; }"
               : ALL_64("+f", sums) : "r"(start(left)), "r"(start(right)), "n"(1024 / 16), "r"(zero) : "memory");
}

DEVICE void wait_for_wgmma(float (&sums)[64]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : ALL_64("+f", sums) :: "memory");
}

#endif
