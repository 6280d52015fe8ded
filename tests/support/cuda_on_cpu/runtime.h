// What a kernel can ask of runtime.cpp.
#pragma once

struct Index { unsigned x; };
extern Index threadIdx, blockIdx, gridDim;

// An instruction for which a thread waits until the rest of its warp is there.
struct Meeting {
  enum Kind {
    BARRIER,   // Operands: its number, and how many threads it counts, or 0 for all.
    MBARRIER,  // Its offset, and the phase to wait out.
    WARP, SHUFFLE, LOAD, LOAD_TRANSPOSED, MMA_F16_IN_F16, MMA_F16, MMA_BF16, MMA_E4M3, WGMMA, EXIT
  } kind;
  unsigned operands[6];
  void* result;
};
void meet(const Meeting&);

// These check an access, and give its address.
void* shared_memory(unsigned offset, unsigned bytes, bool writes);
void* global_memory(const void* address, unsigned bytes, bool writes);

void* argument(unsigned index);

void start_copy(unsigned to, const void* from);
void commit_copies();
void finish_copies(unsigned pending_groups);

void init_mbarrier(unsigned barrier, unsigned count);
void arrive(unsigned barrier);
void copy_bulk(unsigned to, const void* from, unsigned bytes, unsigned barrier);

unsigned round_to_e4m3(float x);
unsigned round_to_16_bits(double x, bool bf16);
float from_16_bits(unsigned bits, bool bf16);
