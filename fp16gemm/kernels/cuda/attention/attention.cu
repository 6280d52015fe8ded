// Attention's forward pass, with an online softmax: each row keeps its largest score and its sum so
// far, and rescales what it has added up whenever the largest changes.
//
// Constants: those of scores.cuh, and SLABS, STEP, CHUNK and HELD for its TileLoop; PARTS, the
// blocks that share one pass over the keys. Each has a row of its own in the results' batch.
#include "scores.cuh"

struct Arguments : AttentionArguments {
  Array<out_t> out;            // (batch, QUERIES, HEADS * VALUE_DIM)
  Array<float> out_log_total;  // (batch, HEADS, QUERIES)
  Array<float> out_peak;       // Likewise, with a bias or parts.
};

using Loop = TileLoop<true, SLABS, STEP, CHUNK, 1, HELD>;
// Unnormalised weights could overflow an fp16 accumulator where the result would not. So there the
// weights are divided by the power of two above their sum, and the maximum is rounded up to a whole
// number. Every rescaling is then by a power of two, which rounds nothing, unless there is a bias.
constexpr bool NARROW = is_same<ScoreSum, f16>;

// The four lanes of a quad share a row.
DEVICE float quad_max(float x) {
  x = fmaxf(x, shuffle_xor(x, 1));
  return fmaxf(x, shuffle_xor(x, 2));
}

DEVICE float quad_sum(float x) {
  x += shuffle_xor(x, 1);
  return x + shuffle_xor(x, 2);
}

struct Softmax {
  float row_max = minus_infinity();  // In units of log 2, unless BIASED.
  float row_sum = 0.f;  // Unless NARROW, only this lane's share.
  float divisor = 1.f;

  DEVICE float inverse_divisor() const { return __uint_as_float(0x7f000000 - __float_as_uint(divisor)); }

  // Turns one row's scores into weights, and returns the factor on what was added up before.
  DEVICE float advance(float (&scores)[CHUNK / 8][4], int half) {
    float largest = minus_infinity(), sum = 0.f;
#pragma unroll
    for (int n = 0; n < CHUNK / 4; n++) largest = fmaxf(largest, scores[n / 2][2 * half + n % 2]);
    largest = quad_max(largest) * (BIASED ? 1.f : LOG2_SCALE);
    const float new_max = fmaxf(row_max, NARROW && !BIASED ? ceilf(largest) : largest);
    const float rescale = BIASED ? exponential(row_max, new_max, 0.f) : fast_exp2(row_max - new_max);
    row_max = new_max;
#pragma unroll
    for (int n = 0; n < CHUNK / 4; n++) {
      float& score = scores[n / 2][2 * half + n % 2];
      sum += score = exponential(score, new_max, BIASED ? 0.f : new_max);
    }
    row_sum = row_sum * rescale + (NARROW ? quad_sum(sum) : sum);
    if (!NARROW) return rescale;
    const float old_divisor = divisor;
    divisor = __uint_as_float((__float_as_uint(row_sum) + 0x7fffff) & 0x7f800000);
    return rescale * old_divisor * inverse_divisor();
  }
};

DEVICE void run(const Arguments& args) {
  // A head's blocks are neighbours, so they find its keys in L2. Under a causal mask the last have
  // the most to do, so they start first.
  const int block = Loop::BLOCKS - 1 - blockIdx.x % Loop::BLOCKS;
  const int head = blockIdx.x / Loop::BLOCKS % HEADS, out_row = blockIdx.x / Loop::BLOCKS / HEADS;
  const int batch = out_row / PARTS;
  const Head<const T> streamed[2] = {key_side(args.query, args.key, 0, batch, head / GROUP),
                                     key_side(args.query, args.value, 1, batch, head / GROUP)};
  Loop loop(args, batch, block);
  loop.fetch_resident(0, {args.query, 0, batch, head});
  loop.start(head, streamed, out_row % PARTS, PARTS);
  loop.prepare_residents();

  Softmax softmax[SLABS][2];
  Loop::Totals<ScoreSum> mixed;
  loop.run(streamed, [&](const Loop::Chunk& chunk) {
    Loop::Scores scores;
    loop.multiply_rows<ScoreSum>(0, chunk, scores);
    apply_cap<Loop>(scores);
    make_scores(loop, chunk, scores, MASKED);
#pragma unroll
    for (int n = 0; n < 2 * SLABS; n++) {
      const float rescale = softmax[n / 2][n % 2].advance(scores[n / 2], n % 2);
#pragma unroll
      for (int j = 0; j < 2 * depth_of(1); j++) mixed[n / 2][j].scale(n % 2, rescale);
    }
    loop.for_each_score(chunk, [&](int i, int j, int e, const Token& query, const Token& key) {
      if (!is_kept(query, key)) scores[i][j][e] = 0.f;
    });
    Loop::Factor weights;
    Loop::round_to_factor(scores, weights);
    if (NARROW) {
      Loop::for_each_pair([&](int i, int j, int half) {
        const float factor = softmax[i][half].inverse_divisor();
        u32& pair = weights[i][j / 2][2 * (j % 2) + half];
        pair = multiply_halves(pair, pack<f16>(factor, factor));
      });
    }
    loop.accumulate(weights, 1, chunk, mixed);
  });

  float factors[SLABS][2];
#pragma unroll
  for (int n = 0; n < 2 * SLABS; n++) {
    const Softmax& row = softmax[n / 2][n % 2];
    const float sum = NARROW ? row.row_sum : quad_sum(row.row_sum);
    factors[n / 2][n % 2] = DROPOUT_GAIN * row.divisor * fast_reciprocal(sum);
    const int position = loop.rows[n / 2][n % 2].position;
    if (lane_index() % 4 == 0 && position < QUERIES) {
      store_global(args.out_log_total.at(out_row, head, position), (HAS_OUT_PEAK ? 0.f : row.row_max) + __log2f(sum));
      if (HAS_OUT_PEAK) store_global(args.out_peak.at(out_row, head, position), row.row_max);
    }
  }
  loop.store<VALUE_DIM>(mixed, 0, Head<out_t>(args.out, 1, out_row, head),
                        [&](int i, int half) { return factors[i][half]; });
}
