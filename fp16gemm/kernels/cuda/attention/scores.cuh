// How a chunk's products become scores, for both passes: the cap, the bias, then the masks.
//
// Constants: those of attention.cuh; HAS_CAP, and CAP_SCALE, which takes a product to twice the
// argument of the cap's tanh, in units of log 2; SCORE_UNIT, the score that a product or a tanh of
// 1 stands for; and MASKED_BESIDE_BIAS.
#pragma once

#include "attention.cuh"

// With a bias, scores are halved, so that a mask can rank below the lowest bias. Without one, a
// masked score is a power of two, so that scaling it rounds nothing and it cancels against itself.
constexpr float MASKED = BIASED ? MASKED_BESIDE_BIAS : -0x1p100f;
// Takes what `make_scores` gives to units of log 2.
constexpr float LOG2_SCALE = BIASED ? 2 * LOG2_E : SCORE_UNIT * LOG2_E;

DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

// A score's weight, before it is divided by its row's sum. `peak` is the row's largest score. With
// a bias both may be huge, so they must cancel before they are scaled.
DEVICE float exponential(float score, float peak, float log_divisor) {
  return fast_exp2((BIASED ? score - peak : score) * LOG2_SCALE - log_divisor);
}

// The card's own tanh is good to 11 bits, which a cap of 50 would make visible in the weights.
template <typename Loop>
DEVICE void apply_cap(typename Loop::Scores& products) {
  if (!HAS_CAP) return;
  Loop::for_each_pair([&](int i, int j, int half) {
#pragma unroll
    for (int e = 2 * half; e < 2 * half + 2; e++) {
      products[i][j][e] = 1.f - 2.f * fast_reciprocal(1.f + fast_exp2(products[i][j][e] * CAP_SCALE));
    }
  });
}

// The bias of two neighbouring columns.
DEVICE Pair load_bias(const Array<const query_bias_t>& bias, int batch, int head, int row, int column) {
  const query_bias_t* first = bias.at(batch, head, row, column);
  constexpr bool IS_FLOAT = is_same<query_bias_t, float>;
  if (bias.strides[3]) return IS_FLOAT ? load_global<Pair>(first) : unpack<bf16>(load_global<u32>(first));
  const float both = IS_FLOAT ? load_global<float>(first) : unpack<bf16>(load_global<bf16>(first).bits).low;
  return {both, both};
}

template <typename Loop>
DEVICE void add_bias(const Loop& loop, const typename Loop::Chunk& chunk, typename Loop::Scores& scores) {
  const Array<const query_bias_t>& bias = Loop::OF_QUERIES ? loop.args.query_bias : loop.args.key_bias;
  Loop::for_each_pair([&](int i, int j, int half) {
    const int row = loop.rows[i][half].position, column = chunk.position + 8 * j + 2 * (lane_index() % 4);
    const Pair pair = HAS_QUERY_BIAS ? load_bias(bias, loop.batch, loop.head, row, column) : Pair{};
    float &low = scores[i][j][2 * half], &high = scores[i][j][2 * half + 1];
    low = low * (SCORE_UNIT / 2) + pair.low;
    high = high * (SCORE_UNIT / 2) + pair.high;
  });
  if (!HAS_ROW_BIAS) return;
  loop.for_each_score(chunk, [&](int i, int j, int e, const Token& query, const Token&) {
    scores[i][j][e] += query.row_bias;
  });
}

template <typename Loop>
DEVICE void apply_dense_mask(const Loop& loop, const typename Loop::Chunk& chunk,
                             typename Loop::Scores& scores, float hidden) {
  const Array<const int>& mask = Loop::OF_QUERIES ? loop.args.query_mask : loop.args.key_mask;
#pragma unroll
  for (int first = 0; first < Loop::COLUMNS; first += 32) {
    const u32 column = chunk.position + first;
#pragma unroll
    for (int n = 0; n < Loop::WARP_ROWS / 8; n++) {
      const u32 word = load_global<u32>(mask.at(loop.batch, loop.head, column / 32, loop.rows[n / 2][n % 2].position));
      if (word == ~0u) continue;
      const u32 own = word >> ((Loop::COLUMNS < 32 ? column % 32 : 0) + 2 * (lane_index() % 4));
#pragma unroll
      for (int k = 0; k < min(Loop::COLUMNS, 32) / 4; k++) {
        if (!(own & 1u << (8 * (k / 2) + k % 2))) scores[n / 2][first / 8 + k / 2][2 * (n % 2) + k % 2] = hidden;
      }
    }
  }
}

// Takes capped products to scores. Those that a query may not see get the value `hidden`.
template <typename Loop>
DEVICE void make_scores(const Loop& loop, const typename Loop::Chunk& chunk, typename Loop::Scores& scores,
                        float hidden) {
  if (BIASED) add_bias(loop, chunk, scores);
  if (HAS_QUERY_MASK) apply_dense_mask(loop, chunk, scores, hidden);
  if (HAS_QUERY_IDS) {
    loop.for_each_score(chunk, [&](int i, int j, int e, const Token& query, const Token& key) {
      if (query.id != key.id) scores[i][j][e] = hidden;
    });
  }
  // Most chunks lie wholly inside the window and the keys, and skip what follows.
  const bool meets_edge = chunk.position + Loop::COLUMNS - 1 > loop.warp_first + Loop::AFTER ||
                          chunk.position < loop.warp_first + Loop::WARP_ROWS - 1 - Loop::BEFORE;
  if (HAS_WINDOW && meets_edge) {
    loop.for_each_score(chunk, [&](int i, int j, int e, const Token& query, const Token& key) {
      const int distance = key.position - query.position;
      const bool is_too_early = WINDOW_LEFT < QUERIES && distance < -WINDOW_LEFT;
      if (is_too_early || (WINDOW_RIGHT < KEYS && distance > WINDOW_RIGHT)) scores[i][j][e] = hidden;
    });
  }
  // Padding ranks below a masked key, so that a row with no key averages the real ones.
  if (Loop::OF_QUERIES && KEYS % Loop::COLUMNS && chunk.position + Loop::COLUMNS > KEYS) {
    loop.for_each_score(chunk, [&](int i, int j, int e, const Token&, const Token& key) {
      if (key.position >= KEYS) scores[i][j][e] = minus_infinity();
    });
  }
}
