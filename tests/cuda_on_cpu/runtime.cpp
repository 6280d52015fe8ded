// Runs a CUDA kernel on a CPU, with a coroutine for each thread of one block at a time.
//
// It is strict where a GPU might let a mistake pass. An access must be aligned and in bounds. Two
// warps that touch one word of shared memory between two barriers must both only read it. A copy
// arrives only when it is waited for, and memory that nothing wrote holds NaN.
#include "runtime.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

Index threadIdx, blockIdx;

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

// Who touched a word since the last barrier, as a bit for each warp.
struct Touches { uint32_t readers, writers; };

std::vector<Thread> threads;
std::vector<Buffer> buffers;
std::vector<Touches> touches;
alignas(128) char pool[128 << 10];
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

// Runs a warp to its next barrier. False once all its threads have left.
bool run_warp(unsigned first) {
  Thread* warp = &threads[first];
  for (;;) {
    int left = 0;
    for (int lane = 0; lane < 32; lane++) {
      if (!warp[lane].started || warp[lane].meeting.kind != Meeting::EXIT) run_until_meeting(first + lane);
      left += warp[lane].meeting.kind == Meeting::EXIT;
    }
    if (left == 32) return false;
    const Meeting::Kind kind = warp[0].meeting.kind;
    for (int lane = 0; lane < 32; lane++) {
      if (warp[lane].meeting.kind != kind) fail("the lanes of a warp wait at different instructions");
    }
    if (kind == Meeting::BLOCK) return true;
    if (kind == Meeting::LOAD || kind == Meeting::LOAD_TRANSPOSED) load_matrices(warp, kind != Meeting::LOAD);
    if (kind >= Meeting::MMA_F16_IN_F16) multiply(warp, kind);
    for (int lane = 0; lane < 32 && kind == Meeting::SHUFFLE; lane++) {
      memcpy(warp[lane].meeting.result, warp[lane ^ warp[lane].meeting.operands[1]].meeting.operands, 4);
    }
  }
}

void run_block(unsigned count) {
  memset(pool, 0xff, 4 * touches.size());
  for (unsigned i = 0; i < count; i++) {
    threads[i].started = false;
    threads[i].copies.assign(1, {});
  }
  for (unsigned waiting = 1; waiting;) {
    touches.assign(touches.size(), {});
    waiting = 0;
    for (unsigned first = 0; first < count; first += 32) waiting += 32 * run_warp(first);
    if (waiting && waiting != count) fail("a warp left while others wait at a barrier");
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
  const uint32_t own = 1u << threadIdx.x / 32;
  for (unsigned word = offset / 4; word < (offset + bytes + 3) / 4; word++) {
    Touches& seen = touches[word];
    if ((seen.writers | (writes ? seen.readers : 0)) & ~own) fail("two warps race in shared memory");
    (writes ? seen.writers : seen.readers) |= own;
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
  buffers.assign(arguments, arguments + argument_count);
  touches.resize(shared_bytes / 4);
  if (threads.size() < count) threads.resize(count);
  if (_setjmp(failure)) return problem;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) run_block(count);
  return nullptr;
}

void* argument(unsigned index) { return buffers[index].data; }
