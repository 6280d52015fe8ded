// Runs a CUDA kernel on a CPU, with a coroutine for each thread of one block at a time.
//
// It is strict where a GPU might let a mistake pass. An access must be aligned and in bounds. Two
// warps that touch one word of shared memory with no barrier between them must both only read it. A
// copy arrives only when it is waited for, and memory that nothing wrote holds NaN.
#include "runtime.h"

#include <setjmp.h>
#include <ucontext.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <vector>

Index threadIdx, blockIdx, gridDim;

namespace {

struct Buffer { char* data; uint64_t bytes, is_output; };
struct Copy { unsigned to; char bytes[16]; };

struct Thread {
  static constexpr size_t STACK_BYTES = 65 * 1024 + 192;  // Uneven, or all would share cache sets.
  std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
  jmp_buf resume;
  bool started;
  Meeting meeting;
  std::deque<std::vector<Copy>> copies;  // In groups, of which the last is open.
};

// A vector clock: for each warp, the latest of its moments that is known to be past. A warp moves on
// to its next moment whenever it arrives at a barrier.
using Clock = std::array<uint32_t, 32>;

// Who last wrote a word, and who has read it since, with a bit for each warp.
struct Touches { uint32_t writer, written, readers; Clock read; };

// A numbered barrier, which counts threads, or an mbarrier, which counts arrivals.
struct Barrier {
  unsigned count = 0, arrived = 0, phase = 0;
  Clock gathered = {}, released = {};
};

struct Warp {
  Clock clock;
  bool has_left;
  const Barrier* waits_at;
  unsigned waits_out;  // A phase.
};

std::vector<Thread> threads;
std::vector<Warp> warps;
std::vector<Buffer> buffers;
std::vector<Touches> touches;
std::map<unsigned, Barrier> barriers, mbarriers;
alignas(128) char pool[227 << 10];
void (*body)();
jmp_buf scheduler, failure;
const char* problem;

[[noreturn]] void fail(const char* message) {
  problem = message;
  _longjmp(failure, 1);
}

void thread_main() {
  body();
  meet({Meeting::EXIT});
}

// ucontext makes the stack. After that setjmp switches, which needs no system call.
__attribute__((noinline)) void run_until_meeting(unsigned index) {
  Thread& thread = threads[index];
  threadIdx.x = index;
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.resume, 1);
  thread.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = thread.stack.get();
  context.uc_stack.ss_size = Thread::STACK_BYTES;
  makecontext(&context, thread_main, 0);
  setcontext(&context);
}

void load_matrices(Thread* warp, bool transposed) {
  const uint16_t* rows[32];
  for (int lane = 0; lane < 32; lane++) {
    rows[lane] = static_cast<uint16_t*>(shared_memory(warp[lane].meeting.operands[0], 16, false));
  }
  for (int n = 0; n < 32 * 8; n++) {
    const int lane = n / 8, matrix = n / 2 % 4, row = lane / 4, column = 2 * (lane % 4) + n % 2;
    const uint16_t element = transposed ? rows[8 * matrix + column][row] : rows[8 * matrix + row][column];
    memcpy(static_cast<char*>(warp[lane].meeting.result) + 2 * (n % 8), &element, 2);
  }
}

// The layouts are those of mma.m16n8k16. The 16 products join the sum in one rounding.
void multiply(Thread* warp, Meeting::Kind kind) {
  float a[16][16], b[8][16];
  for (int n = 0; n < 32 * 12; n++) {
    const int lane = n / 12, word = n / 2 % 6, row = lane / 4, k = 2 * (lane % 4) + n % 2;
    const unsigned bits = warp[lane].meeting.operands[word] >> 16 * (n % 2) & 0xffff;
    float& element = word < 4 ? a[row + word % 2 * 8][k + word / 2 * 8] : b[row][k + word % 2 * 8];
    element = from_16_bits(bits, kind == Meeting::MMA_BF16);
  }
  for (int n = 0; n < 32 * 4; n++) {
    const int lane = n / 4, e = n % 4, row = lane / 4 + e / 2 * 8, column = 2 * (lane % 4) + e % 2;
    double sum = 0;
    for (int k = 0; k < 16; k++) sum += double(a[row][k]) * b[column][k];
    void* result = warp[lane].meeting.result;
    if (kind == Meeting::MMA_F16_IN_F16) {
      uint16_t& own = static_cast<uint16_t*>(result)[e];
      own = round_to_16_bits(sum + from_16_bits(own, false), false);
    } else {
      static_cast<float*>(result)[e] += sum;
    }
  }
}

float from_e4m3(unsigned char bits) {
  const int exponent = bits >> 3 & 15;
  const float size = (bits & 127) == 127 ? NAN : ((bits & 7) + 8 * (exponent > 0) << std::max(exponent, 1)) / 1024.f;
  return bits & 128 ? -size : size;
}

// The layouts are those of mma.m16n8k32.
void multiply_e4m3(Thread* warp) {
  float a[16][32], b[8][32];
  for (int n = 0; n < 32 * 24; n++) {
    const int lane = n / 24, word = n / 4 % 6, row = lane / 4, k = 4 * (lane % 4) + n % 4;
    float& element = word < 4 ? a[row + word % 2 * 8][k + word / 2 * 16] : b[row][k + word % 2 * 16];
    element = from_e4m3(warp[lane].meeting.operands[word] >> 8 * (n % 4));
  }
  for (int n = 0; n < 32 * 4; n++) {
    const int lane = n / 4, e = n % 4, row = lane / 4 + e / 2 * 8, column = 2 * (lane % 4) + e % 2;
    for (int k = 0; k < 32; k++) static_cast<float*>(warp[lane].meeting.result)[e] += a[row][k] * b[column][k];
  }
}

// A warp's 16 rows of `start_wgmma_run`. Operands lie in unswizzled blocks of 8 rows by 16 bytes.
void multiply_run(Thread* warp, unsigned number) {
  static float a[16][128], b[128][128];
  auto read = [](float (*to)[128], int rows, unsigned start) {
    for (int n = 0; n < rows * 8; n++) {
      auto bytes = static_cast<unsigned char*>(shared_memory(start + 16 * n, 16, false));
      for (int k = 0; k < 16; k++) to[n / 64 * 8 + n % 8][n / 8 % 8 * 16 + k] = from_e4m3(bytes[k]);
    }
  };
  read(a, 16, warp->meeting.operands[0] + number % 4 * 16 * 128);
  read(b, 128, warp->meeting.operands[1]);
  for (int n = 0; n < 32 * 64; n++) {
    const int lane = n / 64, e = n % 64, row = lane / 4 + e / 2 % 2 * 8, column = e / 4 * 8 + 2 * (lane % 4) + e % 2;
    float sum = 0;
    for (int k = 0; k < 128; k++) sum += a[row][k] * b[column][k];
    static_cast<float*>(warp[lane].meeting.result)[e] = sum;
  }
}

void merge(Clock& into, const Clock& other) {
  for (size_t i = 0; i < into.size(); i++) into[i] = std::max(into[i], other[i]);
}

// What the running warp has done so far comes before all that follows a wait for this phase.
void arrive_at(Barrier& barrier, unsigned count) {
  Clock& clock = warps[threadIdx.x / 32].clock;
  merge(barrier.gathered, clock);
  clock[threadIdx.x / 32]++;
  if ((barrier.arrived += count) < barrier.count) return;
  barrier.arrived = 0;
  barrier.phase ^= 1;
  barrier.released = barrier.gathered;
}

Barrier& mbarrier(unsigned offset) {
  if (!mbarriers.count(offset)) fail("an mbarrier that was not initialised");
  return mbarriers[offset];
}

// Runs a warp to its next barrier, or to its end.
void run_warp(unsigned number) {
  Thread* lanes = &threads[32 * number];
  Warp& warp = warps[number];
  for (;;) {
    int left = 0;
    for (int lane = 0; lane < 32; lane++) {
      if (!lanes[lane].started || lanes[lane].meeting.kind != Meeting::EXIT) run_until_meeting(32 * number + lane);
      left += lanes[lane].meeting.kind == Meeting::EXIT;
    }
    if ((warp.has_left = left == 32)) return;
    const auto& [kind, operands, result] = lanes[0].meeting;
    for (int lane = 0; lane < 32; lane++) {
      if (lanes[lane].meeting.kind != kind) fail("the lanes of a warp wait at different instructions");
    }
    if (kind == Meeting::BARRIER) {
      Barrier& barrier = barriers[operands[0]];
      barrier.count = operands[1] ? operands[1] : 32 * warps.size();
      warp.waits_at = &barrier;
      warp.waits_out = barrier.phase;
      return arrive_at(barrier, 32);
    }
    if (kind == Meeting::MBARRIER) {
      warp.waits_at = &mbarrier(operands[0]);
      warp.waits_out = operands[1];
      return;
    }
    if (kind == Meeting::LOAD || kind == Meeting::LOAD_TRANSPOSED) load_matrices(lanes, kind != Meeting::LOAD);
    if (kind >= Meeting::MMA_F16_IN_F16 && kind <= Meeting::MMA_BF16) multiply(lanes, kind);
    if (kind == Meeting::MMA_E4M3) multiply_e4m3(lanes);
    if (kind == Meeting::WGMMA) multiply_run(lanes, number);
    for (int lane = 0; lane < 32 && kind == Meeting::SHUFFLE; lane++) {
      memcpy(lanes[lane].meeting.result, lanes[lane ^ lanes[lane].meeting.operands[1]].meeting.operands, 4);
    }
  }
}

void run_block(unsigned count) {
  memset(pool, 0xff, 4 * touches.size());
  for (Touches& seen : touches) seen.writer = seen.written = seen.readers = 0;
  barriers.clear();
  mbarriers.clear();
  warps.assign(count / 32, {});
  for (unsigned i = 0; i < count; i++) {
    threads[i].started = false;
    threads[i].copies.assign(1, {});
    warps[i / 32].clock[i / 32] = 1;
  }
  for (bool moved = true; moved;) {
    moved = false;
    for (unsigned number = 0; number < warps.size(); number++) {
      Warp& warp = warps[number];
      if (warp.has_left || (warp.waits_at && warp.waits_at->phase == warp.waits_out)) continue;
      if (warp.waits_at) merge(warp.clock, warp.waits_at->released);
      run_warp(number);
      moved = true;
    }
  }
  for (const Warp& warp : warps) {
    if (!warp.has_left) fail("a warp waits at a barrier for ever");
  }
}

}  // namespace

void meet(const Meeting& meeting) {
  Thread& thread = threads[threadIdx.x];
  thread.meeting = meeting;
  if (!_setjmp(thread.resume)) _longjmp(scheduler, 1);
}

void* shared_memory(unsigned offset, unsigned bytes, bool writes) {
  if (offset % bytes || uint64_t(offset) + bytes > 4 * touches.size()) fail("a bad address in shared memory");
  const unsigned own = threadIdx.x / 32;
  const Clock& past = warps[own].clock;
  for (unsigned word = offset / 4; word < (offset + bytes + 3) / 4; word++) {
    Touches& seen = touches[word];
    bool races = seen.written > past[seen.writer];
    if (writes) {
      for (; seen.readers; seen.readers &= seen.readers - 1) {
        const int reader = __builtin_ctz(seen.readers);
        races |= seen.read[reader] > past[reader];
      }
      seen.writer = own;
      seen.written = past[own];
    } else {
      seen.readers |= 1u << own;
      seen.read[own] = past[own];
    }
    if (races) fail("two warps race in shared memory");
  }
  return pool + offset;
}

void* global_memory(const void* address, unsigned bytes, bool writes) {
  for (const Buffer& buffer : buffers) {
    const uint64_t offset = uintptr_t(address) - uintptr_t(buffer.data);
    const bool is_inside = offset < buffer.bytes && offset + bytes <= buffer.bytes;
    if (is_inside && offset % bytes == 0 && writes == buffer.is_output) return buffer.data + offset;
  }
  fail("a bad address in global memory");
}

// A copy may land at any time until it is waited for, so it counts as a write at both ends.
void start_copy(unsigned to, const void* from) {
  Copy copy = {to, {}};
  if (from) memcpy(copy.bytes, global_memory(from, 16, false), 16);
  memset(shared_memory(to, 16, true), 0xff, 16);
  threads[threadIdx.x].copies.back().push_back(copy);
}

void commit_copies() { threads[threadIdx.x].copies.emplace_back(); }

void finish_copies(unsigned pending_groups) {
  for (auto& groups = threads[threadIdx.x].copies; groups.size() > pending_groups + 1; groups.pop_front()) {
    for (const Copy& copy : groups.front()) memcpy(shared_memory(copy.to, 16, true), copy.bytes, 16);
  }
}

void init_mbarrier(unsigned barrier, unsigned count) {
  shared_memory(barrier, 8, true);
  mbarriers[barrier] = {count};
}

void arrive(unsigned barrier) { arrive_at(mbarrier(barrier), 1); }

// It lands at once, and a warp that reads it without waiting at the barrier races with it.
void copy_bulk(unsigned to, const void* from, unsigned bytes, unsigned barrier) {
  for (unsigned i = 0; i < bytes; i += 16) {
    memcpy(shared_memory(to + i, 16, true), global_memory(static_cast<const char*>(from) + i, 16, false), 16);
  }
  arrive(barrier);
}

unsigned round_to_e4m3(float x) {
  if (std::isnan(x)) return 127;
  const float size = std::fmin(std::fabs(x), 448);
  const int exponent = size < 0x1p-6f ? -6 : std::ilogb(size);
  return std::signbit(x) << 7 | (exponent + 6 << 3) + unsigned(std::nearbyint(std::ldexp(size, 3 - exponent)));
}

unsigned round_to_16_bits(double x, bool bf16) {
  const int fraction = bf16 ? 7 : 10, bias = bf16 ? 127 : 15;
  const unsigned sign = std::signbit(x) << 15, infinity = (2 * bias + 1) << fraction;
  if (std::isnan(x)) return 0x7fff;
  const int exponent = std::max(x == 0 ? -bias : std::ilogb(x), 1 - bias);
  if (exponent > bias) return sign | infinity;
  // A fraction that rounds up to 2 carries into the exponent, and from the largest into infinity.
  const unsigned steps = std::nearbyint(std::ldexp(std::fabs(x), fraction - exponent));
  return sign | (((exponent + bias - 1) << fraction) + steps);
}

float from_16_bits(unsigned bits, bool bf16) {
  const bool is_special = (bits & 0x7c00) == 0x7c00;
  const uint32_t wide = bf16 ? bits << 16 : (bits & 0x8000) << 16 | (bits & 0x7fff) << 13 | is_special * 0x7f800000;
  float x;
  memcpy(&x, &wide, 4);
  if (bf16 || is_special) return x;
  // The host may flush subnormal floats, so fp16's do not pass through them.
  if (!(bits & 0x7c00)) return (bits & 0x8000 ? -0x1p-24f : 0x1p-24f) * (bits & 0x3ff);
  return x * 0x1p112f;
}

// Calls `kernel` as each thread of each block. Returns what went wrong, or null.
extern "C" const char* launch(void (*kernel)(), unsigned blocks, unsigned count, unsigned shared_bytes,
                              const Buffer* arguments, unsigned argument_count) {
  body = kernel;
  gridDim.x = blocks;
  buffers.assign(arguments, arguments + argument_count);
  touches.resize(shared_bytes / 4);
  if (threads.size() < count) threads.resize(count);
  if (_setjmp(failure)) return problem;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) run_block(count);
  return nullptr;
}

void* argument(unsigned index) { return buffers[index].data; }
