// Attention's backward pass. Some blocks take queries and the others keys, and both kinds compute
// the scores again. So each gradient is one pass through one accumulator, with no atomic sums.
//
// Constants: those of scores.cuh; GradSum, the gradients' accumulator; BATCH; SCALE; and the
// shapes of two TileLoops, as QUERY_SLABS, KEY_SLABS and so on. Dropout's gain comes folded into
// `log_total` and `mean_grad`.
#include "scores.cuh"

struct Arguments : AttentionArguments {
  Array<const T> cotangent;        // (batch, QUERIES, HEADS * VALUE_DIM)
  Array<query_grad_t> query_grad;  // Each like its operand, so the first may hold all three.
  Array<query_grad_t> key_grad;
  Array<query_grad_t> value_grad;
  Array<T> score_grad;             // (batch, HEADS, keys, queries), for a learned bias.
};

using QueryLoop = TileLoop<true, QUERY_SLABS, QUERY_STEP, QUERY_CHUNK, 2, QUERY_HELD>;
using KeyLoop = TileLoop<false, KEY_SLABS, KEY_STEP, KEY_CHUNK, 2, KEY_HELD>;

// A query that sees no key takes the mean of the values.
DEVICE bool is_empty(const Token& query) {
  return MAY_BE_EMPTY && (BIASED ? query.peak == MASKED : query.log_total < -1e20f);
}

// A chunk's weights after dropout, and the gradient of its products. It may also write that of its
// scores, from which a bias gets its own.
template <bool WRITES, typename Loop>
DEVICE void differentiate(const Arguments& args, const Loop& loop, const typename Loop::Chunk& chunk,
                          typename Loop::Factor& weights, typename Loop::Factor& product_grads) {
  typename Loop::Scores scores, capped, grads;
  loop.template multiply_rows<ScoreSum>(0, chunk, scores);
  apply_cap<Loop>(scores);
  loop.for_each_score(chunk, [&](int i, int j, int e, const Token&, const Token&) { capped[i][j][e] = scores[i][j][e]; });
  make_scores(loop, chunk, scores, minus_infinity());
  loop.template multiply_rows<GradSum>(1, chunk, grads);
  loop.for_each_score(chunk, [&](int i, int j, int e, const Token& query, const Token& key) {
    const bool kept = is_kept(query, key);
    const float weight = exponential(scores[i][j][e], query.peak, query.log_total);
    grads[i][j][e] = weight * ((kept ? grads[i][j][e] : 0.f) - query.mean_grad);
    scores[i][j][e] = !kept ? 0.f : is_empty(query) ? DROPOUT_GAIN / KEYS : weight;
  });
  Loop::for_each_pair([&](int i, int j, int half) {
    float* pair = &grads[i][j][2 * half];
    if (WRITES) {
      const int row = loop.rows[i][half].position, column = chunk.position + 8 * j + 2 * (lane_index() % 4);
      store_global(args.score_grad.at(loop.batch, loop.head, row, column), pack<T>(pair[0], pair[1]));
    }
#pragma unroll
    for (int side = 0; HAS_CAP && side < 2; side++) {
      const float tanh = capped[i][j][2 * half + side];
      pair[side] *= 1.f - tanh * tanh;
    }
  });
  Loop::round_to_factor(scores, weights);
  Loop::round_to_factor(grads, product_grads);
}

DEVICE void query_gradient(const Arguments& args, int batch, int head, int block) {
  const Head<const T> streamed[2] = {key_side(args.query, args.key, 0, batch, head / GROUP),
                                     key_side(args.query, args.value, 1, batch, head / GROUP)};
  QueryLoop loop(args, batch, block);
  loop.fetch_resident(0, {args.query, 0, batch, head});
  loop.fetch_resident(1, {args.cotangent, 1, batch, head});
  loop.start(head, streamed);
  loop.prepare_residents();

  QueryLoop::Totals<GradSum> query_grad;
  loop.run(streamed, [&](const QueryLoop::Chunk& chunk) {
    QueryLoop::Factor weights, score_grads;
    differentiate<false>(args, loop, chunk, weights, score_grads);
    loop.accumulate(score_grads, 0, chunk, query_grad);
  });
  loop.store<DIM>(query_grad, 0, Head<query_grad_t>(args.query_grad, 0, batch, head),
                  [](int, int) { return SCALE; });
}

// The gradients of the keys, of the values, or both. The sums run over all query heads that share
// these keys.
template <bool OF_KEYS, bool OF_VALUES>
DEVICE void key_pass(const Arguments& args, KeyLoop& loop, int key_head) {
  KeyLoop::Totals<GradSum> key_grad, value_grad;
#pragma unroll 1
  for (int member = 0; member < GROUP; member++) {
    const int head = key_head * GROUP + member;
    const Head<const T> streamed[2] = {{args.query, 0, loop.batch, head}, {args.cotangent, 1, loop.batch, head}};
    if (member > 0 || !OF_KEYS) __syncthreads();  // The last head's stages are done with.
    loop.start(head, streamed);
    if (member == 0 && OF_KEYS) loop.prepare_residents();
    loop.run(streamed, [&](const KeyLoop::Chunk& chunk) {
      KeyLoop::Factor weights, score_grads;
      differentiate<OF_KEYS && HAS_SCORE_GRAD>(args, loop, chunk, weights, score_grads);
      if (OF_VALUES) loop.accumulate(weights, 1, chunk, value_grad);
      if (OF_KEYS) loop.accumulate(score_grads, 0, chunk, key_grad);
    });
  }
  if (OF_KEYS) {  // A later pass for the values needs the keys, but not the values.
    loop.store<DIM>(key_grad, !OF_VALUES, key_side(args.query_grad, args.key_grad, 0, loop.batch, key_head),
                    [](int, int) { return SCALE; });
  }
  if (OF_VALUES) {
    loop.store<VALUE_DIM>(value_grad, 1, key_side(args.query_grad, args.value_grad, 1, loop.batch, key_head),
                          [](int, int) { return 1.f; });
  }
}

DEVICE void key_and_value_gradients(const Arguments& args, int batch, int key_head, int block) {
  KeyLoop loop(args, batch, block);
  loop.fetch_resident(0, key_side(args.query, args.key, 0, batch, key_head));
  loop.fetch_resident(1, key_side(args.query, args.value, 1, batch, key_head));
  // Both gradients of a wide head would not fit in a thread's registers.
  constexpr bool TOGETHER = (DIM + VALUE_DIM) * sizeof(GradSum) <= 1024;
  key_pass<true, TOGETHER>(args, loop, key_head);
  if constexpr (!TOGETHER) key_pass<false, true>(args, loop, key_head);
}

DEVICE void run(const Arguments& args) {
  // The blocks of one key head are neighbours, so they share its tokens in L2. Those with the most
  // to do come first.
  constexpr u32 KEY_BLOCKS = KeyLoop::BLOCKS, QUERY_BLOCKS = GROUP * QueryLoop::BLOCKS;
  // But a block of keys that serves several heads runs so long that, started late, it would end
  // alone. Then all such blocks come before any of queries.
  constexpr bool APART = GROUP > 1;
  constexpr u32 KEY_STRIDE = APART ? KEY_BLOCKS : KEY_BLOCKS + QUERY_BLOCKS;
  constexpr u32 QUERY_STRIDE = APART ? QUERY_BLOCKS : KEY_STRIDE;
  constexpr u32 QUERIES_START = APART ? BATCH * KEY_HEADS * KEY_BLOCKS : 0;
  if (APART ? blockIdx.x < QUERIES_START : blockIdx.x % KEY_STRIDE < KEY_BLOCKS) {
    const u32 owner = blockIdx.x / KEY_STRIDE;
    return key_and_value_gradients(args, owner / KEY_HEADS, owner % KEY_HEADS, blockIdx.x % KEY_STRIDE);
  }
  const u32 index = blockIdx.x - QUERIES_START, owner = index / QUERY_STRIDE;
  const u32 from_end = QUERY_STRIDE - 1 - index % QUERY_STRIDE;
  query_gradient(args, owner / KEY_HEADS, owner % KEY_HEADS * GROUP + from_end % GROUP, from_end / GROUP);
}
