// What attention's kernels share. A block keeps some tokens of one side resident, queries or keys,
// and streams the other side past them. Scores live only in registers, with the resident tokens as
// rows, and each warp has rows of its own.
//
// Constants: QUERIES, KEYS, HEADS, KEY_HEADS, DIM, VALUE_DIM; WINDOW_LEFT, WINDOW_RIGHT and
// HAS_WINDOW; MAY_BE_EMPTY, if a query may see no key; ScoreSum, the forward accumulator's type;
// EARLY_SCALE, for one operand of the scores; DROPOUT_THRESHOLD and DROPOUT_GAIN.
#pragma once

#include "tiles.cuh"

using T = query_t;

// An array that is (batch, heads, ...) may have 1 for either. Those with a value for each token
// are padded to whole tiles.
struct AttentionArguments {
  Array<const T> query;          // (batch, QUERIES, HEADS * DIM), or all three operands packed.
  Array<const T> key;            // (batch, KEYS, KEY_HEADS * DIM)
  Array<const T> value;          // (batch, KEYS, KEY_HEADS * VALUE_DIM)
  Array<const int> query_mask;   // (batch, heads, keys / 32, queries): a bit for each key.
  Array<const query_bias_t> query_bias;  // (batch, heads, queries or 1, keys or 1), halved.
  Array<const float> row_bias;   // (batch, heads, queries), halved.
  Array<const int> query_ids;    // (batch, 1, queries)
  Array<const int> key_ids;      // (batch, 1, keys)
  Array<const int> query_seeds;  // (batch, heads, queries)
  Array<const int> key_seeds;    // (1, 1, keys)
  Array<const int> query_spans;  // (batch, heads, blocks of queries, 2): a first tile, and how many.
  // The backward pass has these too. The first three are for blocks that have keys as rows.
  Array<const int> key_spans;
  Array<const int> key_mask;
  Array<const query_bias_t> key_bias;
  Array<const float> log_total;  // (batch, heads, queries): log2 of the softmax's denominator.
  Array<const float> peak;       // Likewise, with a bias: the largest score.
  Array<const float> mean_grad;  // Likewise: the weights' gradient, averaged under the weights.
};

constexpr int GROUP = HEADS / KEY_HEADS;
constexpr bool BIASED = HAS_QUERY_BIAS || HAS_ROW_BIAS;

// Each side has two operands. The first is a query or a key, and the second a value or a cotangent.
DEVICE constexpr int dim_of(int operand) { return operand ? VALUE_DIM : DIM; }
DEVICE constexpr int depth_of(int operand) { return ceil_div(dim_of(operand), 16); }  // In fragments.
constexpr int DEPTH = depth_of(DIM < VALUE_DIM);  // All tiles have room for the wider.
constexpr bool FILLS_TILES = DIM == 16 * DEPTH && VALUE_DIM == DIM;

// One head's tokens in a (batch, length, heads * dim) array.
template <typename Element>
struct Head {
  Element* data;
  i64 stride;
  DEVICE Head(const Array<Element>& array, int operand, int batch, int head)
      : data(array.at(batch) + head * dim_of(operand)), stride(array.strides[1]) {}
};

// The keys (0) or the values (1), or their gradients. They may lie behind the queries'.
template <typename Element>
DEVICE Head<Element> key_side(const Array<Element>& packed, const Array<Element>& own, int which,
                              int batch, int key_head) {
  if (HAS_KEY) return {own, which, batch, key_head};
  return {packed, which, batch, HEADS + which * KEY_HEADS + key_head};
}

// What is known of a query or a key. The compiler drops the fields that a kernel does not use.
struct Token {
  int position;
  u32 id, seed;
  float log_total, mean_grad, row_bias, peak;
};

DEVICE bool is_kept(const Token& query, const Token& key) {
  return !HAS_QUERY_SEEDS || int(query.seed * key.seed) > DROPOUT_THRESHOLD;
}

// A block's pass over the streamed tokens.
//
// Each warp has SLABS times 16 rows. A stage holds STEP streamed tokens of two operands, which are
// taken CHUNK at a time. Of the RESIDENTS resident operands, the first HELD stay in registers.
template <bool ROWS_ARE_QUERIES, int SLABS, int STEP, int CHUNK, int RESIDENTS, int HELD>
struct TileLoop {
  static constexpr bool OF_QUERIES = ROWS_ARE_QUERIES;
  static constexpr int COLUMNS = CHUNK, WARP_ROWS = 16 * SLABS, ROWS = WARP_ROWS * (THREADS / 32);
  static constexpr int ROW_COUNT = ROWS_ARE_QUERIES ? QUERIES : KEYS;
  static constexpr int COLUMN_COUNT = ROWS_ARE_QUERIES ? KEYS : QUERIES;
  static constexpr int BLOCKS = ceil_div(ROW_COUNT, ROWS), TILES = ceil_div(COLUMN_COUNT, STEP);
  // How far before and after its own position a row sees.
  static constexpr int BEFORE = ROWS_ARE_QUERIES ? WINDOW_LEFT : WINDOW_RIGHT;
  static constexpr int AFTER = ROWS_ARE_QUERIES ? WINDOW_RIGHT : WINDOW_LEFT;

  using Resident = Tile<ROWS, 16 * DEPTH>;
  using Streamed = Tile<STEP, 16 * DEPTH>;
  enum Field { ID, SEED, LOG_TOTAL, MEAN_GRAD, ROW_BIAS, PEAK };
  static constexpr int FIELDS = BIASED ? 6 : 4;
  static constexpr u32 FIELDS_START = 2 * Streamed::BYTES, STAGE_BYTES = FIELDS_START + 4 * FIELDS * STEP;
  static constexpr u32 STAGES_START = RESIDENTS * Resident::BYTES;
  static_assert(STAGES_START + 2 * STAGE_BYTES <= SHARED_BYTES);

  using Scores = float[SLABS][CHUNK / 8][4];
  using Factor = Words<4>[SLABS][CHUNK / 16];  // Scores as the left operand of another product.
  template <typename Sum>
  using Totals = Accumulator<Sum>[SLABS][2 * DEPTH];

  // CHUNK streamed tokens: their stage, where in it they start, and the first one's position.
  struct Chunk { u32 stage; int start, position; };

  const AttentionArguments& args;
  const int batch, block, warp_first;  // `warp_first` is the position of this warp's first row.
  int head, first_tile, tiles;
  Token rows[SLABS][2];
  Words<4> held[HELD ? HELD : 1][SLABS][DEPTH];

  DEVICE TileLoop(const AttentionArguments& args, int batch, int block)
      : args(args), batch(batch), block(block), warp_first(block * ROWS + warp_index() * WARP_ROWS) {}

  DEVICE void fetch_resident(int index, const Head<const T>& source) const {
    copy_tile<Resident, ROW_COUNT % ROWS || !FILLS_TILES>(
        index * Resident::BYTES, source.data + block * ROWS * source.stride, source.stride,
        ROW_COUNT - block * ROWS, dim_of(index));
  }

  // Starts on a query head, and returns once the resident operands and the first tile are there. A
  // block may take just one of several `parts` of the tiles.
  DEVICE void start(int query_head, const Head<const T> (&streamed)[2], int part = 0, int parts = 1) {
    head = query_head;
    find_span();
    if (parts > 1) {
      const int begin = tiles * part / parts, end = tiles * (part + 1) / parts;
      first_tile += begin, tiles = end - begin;
    }
#pragma unroll
    for (int turn = 0; turn < 2; turn++) fetch(turn, streamed);
#pragma unroll
    for (int i = 0; i < 2 * SLABS; i++) rows[i / 2][i % 2] = row_token(warp_first + 8 * i + lane_index() / 4);
    wait_for_copies<1>();
    __syncthreads();
  }

  // Gives the first resident operand its early scale, and reads those that stay in registers.
  DEVICE void prepare_residents() {
    if (EARLY_SCALE != 1.f) {
      constexpr u32 WARP_BYTES = WARP_ROWS * Resident::ROW_BYTES;
#pragma unroll
      for (u32 done = 0; done < WARP_BYTES; done += 32 * 8) {
        const u32 offset = warp_index() * WARP_BYTES + done + 8 * lane_index();
        const u32 factor = pack<f16>(EARLY_SCALE, EARLY_SCALE);
        const Words<2> four = load_shared<Words<2>>(offset);
        store_shared(offset, Words<2>{multiply_halves(four[0], factor), multiply_halves(four[1], factor)});
      }
      __syncwarp();
    }
#pragma unroll
    for (int i = 0; i < HELD * SLABS * DEPTH; i++) {
      const int index = i / (SLABS * DEPTH), slab = i / DEPTH % SLABS, k = i % DEPTH;
      held[index][slab][k] = read_resident(index, slab, k);
    }
  }

  // Calls `visit(chunk)` for all streamed tokens that this warp's rows may see.
  template <typename Visit>
  DEVICE void run(const Head<const T> (&streamed)[2], Visit visit) {
#pragma unroll 1
    for (int turn = 0; turn < tiles; turn++) {
      if (turn > 0) {  // The barrier says that this tile is there, and that the last is done with.
        wait_for_copies<0>();
        __syncthreads();
        fetch(turn + 1, streamed);
      }
#pragma unroll 1
      for (int start = 0; start < STEP; start += CHUNK) {
        const int position = (first_tile + turn) * STEP + start;
        const bool is_outside = position > warp_first + WARP_ROWS - 1 + AFTER ||
                                position + CHUNK - 1 < warp_first - BEFORE;
        if (HAS_WINDOW && !MAY_BE_EMPTY && is_outside) continue;
        if (STEP > CHUNK && COLUMN_COUNT % STEP && position >= COLUMN_COUNT) continue;
        visit(Chunk{STAGES_START + turn % 2 * STAGE_BYTES, start, position});
      }
    }
  }

  // out = resident[index] * streamed[index]^T, summed in `Sum`.
  template <typename Sum>
  DEVICE void multiply_rows(int index, const Chunk& chunk, Scores& out) const {
    const FragmentReader<Streamed, Operand::RIGHT, false> reader;
    Accumulator<Sum> sums[SLABS][CHUNK / 8];
#pragma unroll
    for (int k = 0; k < depth_of(index); k++) {
      Words<4> lefts[SLABS];
#pragma unroll
      for (int i = 0; i < SLABS; i++) lefts[i] = index < HELD ? held[index][i][k] : read_resident(index, i, k);
#pragma unroll
      for (int j = 0; j < CHUNK / 16; j++) {
        const Words<4> right = reader.read(streamed_tile(index, chunk), j, k);
#pragma unroll
        for (int i = 0; i < SLABS; i++) multiply_add<T>(sums[i], j, lefts[i], right);
      }
    }
    for_each_pair([&](int i, int j, int half) {
      const Pair pair = sums[i][j].get(half);
      out[i][j][2 * half] = pair.low;
      out[i][j][2 * half + 1] = pair.high;
    });
  }

  // A lane's share of two 16 x 8 results is just its share of a 16 x 16 left operand, so scores
  // feed the next product without leaving their registers.
  DEVICE static void round_to_factor(const Scores& scores, Factor& factor) {
    for_each_pair([&](int i, int j, int half) {
      factor[i][j / 2][2 * (j % 2) + half] = pack<T>(scores[i][j][2 * half], scores[i][j][2 * half + 1]);
    });
  }

  // totals += factor * streamed[index]
  template <typename Sum>
  DEVICE void accumulate(const Factor& factor, int index, const Chunk& chunk, Totals<Sum>& totals) const {
    const FragmentReader<Streamed, Operand::RIGHT, true> reader;
#pragma unroll
    for (int k = 0; k < CHUNK / 16; k++) {
#pragma unroll
      for (int j = 0; j < depth_of(index); j++) {
        const Words<4> right = reader.read(streamed_tile(index, chunk), j, k);
#pragma unroll
        for (int i = 0; i < SLABS; i++) multiply_add<T>(totals[i], j, factor[i][k], right);
      }
    }
  }

  // Calls `f(i, j, e, query, key)` for each of this lane's scores[i][j][e].
  template <typename F>
  DEVICE void for_each_score(const Chunk& chunk, F f) const {
#pragma unroll
    for (int j = 0; j < CHUNK / 8; j++) {
      const int column = 8 * j + 2 * (lane_index() % 4);
      Words<2> fields[6] = {};
#pragma unroll
      for (int field = 0; field < FIELDS; field++) {
        fields[field] = has_field(field, !ROWS_ARE_QUERIES) ? load_shared<Words<2>>(
            chunk.stage + FIELDS_START + 4 * (field * STEP + chunk.start + column)) : Words<2>{};
      }
#pragma unroll
      for (int n = 0; n < 4 * SLABS; n++) {
        const int i = n / 4, e = n % 4, side = e % 2;
        const Token &own = rows[i][e / 2], other = {
            chunk.position + column + side, fields[ID][side], fields[SEED][side],
            __uint_as_float(fields[LOG_TOTAL][side]), __uint_as_float(fields[MEAN_GRAD][side]),
            __uint_as_float(fields[ROW_BIAS][side]), __uint_as_float(fields[PEAK][side])};
        if (ROWS_ARE_QUERIES) f(i, j, e, own, other);
        else f(i, j, e, other, own);
      }
    }
  }

  // Writes totals * factor(slab, half), WIDTH to a row. A 16-bit result passes through this warp's
  // rows of resident[index], which are done with, so that global memory gets whole rows.
  template <int WIDTH, typename Sum, typename Out, typename Scale>
  DEVICE void store(const Totals<Sum>& totals, int index, const Head<Out>& to, Scale factor) const {
    auto result = [&](int i, int j, int half) {
      const Pair pair = totals[i][j].get(half);
      return Pair{pair.low * factor(i, half), pair.high * factor(i, half)};
    };
    const int lane = lane_index();
    if constexpr (sizeof(Out) == 4) {
#pragma unroll
      for (int n = 0; n < 2 * SLABS * (WIDTH / 8); n++) {
        const int i = n / (WIDTH / 8), j = n % (WIDTH / 8), row = warp_first + 8 * i + lane / 4;
        if (row < ROW_COUNT) store_global(to.data + row * to.stride + 8 * j + 2 * (lane % 4), result(i / 2, j, i % 2));
      }
    } else {
      const u32 tile = index * Resident::BYTES;
      const int first_row = warp_index() * WARP_ROWS;
      __syncwarp();
      write_results<Resident, SLABS, WIDTH / 8>(tile, first_row, 0, [&](int i, int j, int half) {
        const Pair pair = result(i, j, half);
        return pack<Out>(pair.low, pair.high);
      });
      __syncwarp();
#pragma unroll
      for (int n = 0; n < ceil_div(WARP_ROWS * (WIDTH / 8), 32); n++) {
        const int row = (32 * n + lane) / (WIDTH / 8), chunk = (32 * n + lane) % (WIDTH / 8);
        if (row >= WARP_ROWS || (ROW_COUNT % ROWS && warp_first + row >= ROW_COUNT)) continue;
        store_global(to.data + (warp_first + row) * to.stride + 8 * chunk,
                     load_shared<Words<4>>(tile + Resident::offset(first_row + row, chunk)));
      }
    }
  }

  // Calls `f(i, j, half)` for each of this lane's pairs of scores.
  template <typename F>
  DEVICE static void for_each_pair(F f) {
#pragma unroll
    for (int n = 0; n < SLABS * (CHUNK / 8) * 2; n++) f(n / (CHUNK / 4), n / 2 % (CHUNK / 8), n % 2);
  }

 private:
  // The tiles to visit: those that the spans name, or else those that the window reaches.
  DEVICE void find_span() {
    if (ROWS_ARE_QUERIES ? HAS_QUERY_SPANS : HAS_KEY_SPANS) {
      const Array<const int>& spans = ROWS_ARE_QUERIES ? args.query_spans : args.key_spans;
      const Words<2> span = load_global<Words<2>>(spans.at(batch, head, block));
      first_tile = span[0], tiles = span[1];
    } else if (HAS_WINDOW && !MAY_BE_EMPTY) {
      first_tile = max(block * ROWS - BEFORE, 0) / STEP;
      tiles = min((block * ROWS + ROWS - 1 + AFTER) / STEP + 1, TILES) - first_tile;
    } else {
      first_tile = 0, tiles = TILES;
    }
  }

  DEVICE static constexpr bool has_field(int field, bool of_queries) {
    if (field == ID || field == SEED) return field == ID ? HAS_QUERY_IDS : HAS_QUERY_SEEDS;
    return of_queries && (field == ROW_BIAS ? HAS_ROW_BIAS : field == PEAK ? HAS_PEAK : HAS_LOG_TOTAL);
  }

  // Where a field's values for all tokens of one side lie.
  DEVICE const u32* field_values(int field, bool of_queries) const {
    const void* values = args.mean_grad.at(batch, head);
    if (field == ID) values = (of_queries ? args.query_ids : args.key_ids).at(batch, head);
    if (field == SEED) values = (of_queries ? args.query_seeds : args.key_seeds).at(batch, head);
    if (field == LOG_TOTAL) values = args.log_total.at(batch, head);
    if (field == ROW_BIAS) values = args.row_bias.at(batch, head);
    if (field == PEAK) values = args.peak.at(batch, head);
    return static_cast<const u32*>(values);
  }

  DEVICE Token row_token(int position) const {
    u32 fields[6] = {};
#pragma unroll
    for (int field = 0; field < FIELDS; field++) {
      if (has_field(field, ROWS_ARE_QUERIES)) {
        fields[field] = load_global<u32>(field_values(field, ROWS_ARE_QUERIES) + position);
      }
    }
    return {position, fields[ID], fields[SEED], __uint_as_float(fields[LOG_TOTAL]),
            __uint_as_float(fields[MEAN_GRAD]), __uint_as_float(fields[ROW_BIAS]), __uint_as_float(fields[PEAK])};
  }

  DEVICE void fetch(int turn, const Head<const T> (&streamed)[2]) const {
    if (turn < tiles) {
      const u32 stage = STAGES_START + turn % 2 * STAGE_BYTES;
      const int first = (first_tile + turn) * STEP;
#pragma unroll
      for (int i = 0; i < 2; i++) {
        copy_tile<Streamed, COLUMN_COUNT % STEP || !FILLS_TILES>(
            stage + i * Streamed::BYTES, streamed[i].data + first * streamed[i].stride,
            streamed[i].stride, COLUMN_COUNT - first, dim_of(i));
      }
#pragma unroll
      for (int field = 0; field < FIELDS; field++) {
        if (!has_field(field, !ROWS_ARE_QUERIES) || threadIdx.x >= STEP / 4) continue;
        copy_async<true>(stage + FIELDS_START + 4 * (field * STEP + 4 * threadIdx.x),
                         field_values(field, !ROWS_ARE_QUERIES) + first + 4 * threadIdx.x, true);
      }
    }
    commit_copies();
  }

  DEVICE static u32 streamed_tile(int index, const Chunk& chunk) {
    return chunk.stage + index * Streamed::BYTES + chunk.start * Streamed::ROW_BYTES;
  }

  DEVICE static Words<4> read_resident(int index, int slab, int k) {
    const FragmentReader<Resident, Operand::LEFT, false> reader(warp_index() * WARP_ROWS);
    return reader.read(index * Resident::BYTES, slab, k);
  }
};
