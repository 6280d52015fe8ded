// An activation's gradient, from its input.
//
// Constants: ACTIVATION; CHUNKS, how many times eight elements there are.
#include "activations.cuh"

struct Arguments {
  Array<const x_t> x;          // (CHUNKS, 8), like the next two.
  Array<const x_t> cotangent;
  Array<x_t> x_grad;
};

DEVICE void run(const Arguments& args) {
  const i64 chunk = i64(block_from_the_end()) * THREADS + threadIdx.x;
  if (chunk >= CHUNKS) return;
  const Columns<8, false> all{0};
  Eight x = all.load(args.x.at(chunk)), grad = all.load(args.cotangent.at(chunk));
  grad *= activate<ACTIVATION>(x);
  all.store(args.x_grad.at(chunk), grad);
}
