// Rotary position embeddings on packed queries, keys and values. A thread takes eight pairs.
//
// Constants: BATCH, LENGTH; HEADS, of all three kinds, of which the first TURNED are queries and
// keys; HALF, half a head's size, a multiple of 8; SIGN, which is -1 to turn back.
#include "rows.cuh"

struct Arguments {
  Array<const qkv_t> qkv;      // (BATCH * LENGTH, HEADS, 2, HALF)
  Array<const float> cosines;  // (BATCH or 1, LENGTH, HALF)
  Array<const float> sines;    // Likewise.
  Array<qkv_t> out;            // Like `qkv`.
};

DEVICE void run(const Arguments& args) {
  constexpr int CHUNKS = HALF / 8;
  const i64 item = i64(block_from_the_end()) * THREADS + threadIdx.x;
  if (item >= i64(BATCH) * LENGTH * HEADS * CHUNKS) return;
  const int head = item / CHUNKS % HEADS, token = item / (CHUNKS * HEADS);
  const Columns<HALF, false> columns{8 * int(item % CHUNKS)};
  Eight first = columns.load(args.qkv.at(token, head, 0));
  Eight second = columns.load(args.qkv.at(token, head, 1));
  if (head < TURNED) {
    const Eight cosines = columns.load(args.cosines.at(token / LENGTH, token % LENGTH));
    const Eight sines = columns.load(args.sines.at(token / LENGTH, token % LENGTH));
    FOR_EIGHT(e) {
      const float x = first[e], y = second[e], sine = SIGN * sines[e];
      first[e] = x * cosines[e] - y * sine;
      second[e] = y * cosines[e] + x * sine;
    }
  }
  columns.store(args.out.at(token, head, 0), first);
  columns.store(args.out.at(token, head, 1), second);
}
