// A gated activation, activation(gate) * value, straight into fp8 tiles. With `hidden_grad` it
// makes the product's gradient too. A block takes a tile of the hidden layer.
//
// Constants: those of fp8.cuh; ACTIVATION; ACROSS, the hidden layer's width in tiles.
#include "activations.cuh"
#include "fp8.cuh"

// The base's tiles hold the hidden layer or, with `hidden_grad`, the product's gradient.
struct Arguments : Fp8Arguments {
  Array<const bf16> product;      // (rows, 2 * WIDTH): the gates, and then the values.
  Array<const bf16> hidden_grad;  // (rows, WIDTH)
  Array<u8> hidden_by_columns;    // For the second weight's gradient.
};

constexpr int WIDTH = RUN * ACROSS;

DEVICE void forward(const Arguments& args, const Place& place) {
  Rounding hidden = {args, place, threadIdx.x / 32};
  Quarter gates[2], values[2];
  FOR_HALVES(half) {
    const bf16* first = args.product.data + hidden.own_values(place, half, 2 * WIDTH);
    gates[half] = load_quarter(first);
    values[half] = load_quarter(first + WIDTH);
  }
  FOR_HALVES(half) {
    FOR_FOUR(i) {
      Eight activated = unpack_eight<bf16>(gates[half].parts[i]);
      activate<ACTIVATION>(activated);
      activated *= unpack_eight<bf16>(values[half].parts[i]);
      gates[half].parts[i] = pack_eight<bf16>(activated);
    }
    hidden.add_rows(half, gates[half]);
  }
}

DEVICE void backward(const Arguments& args, const Place& place) {
  const u32 warp = threadIdx.x / 32;
  const Fp8Arguments hidden_args = {{}, args.hidden_by_columns, {}};
  Rounding gate_grad = {args, place, warp};
  Rounding value_grad = {args, {0, place.down, ACROSS + place.across, STAGED_BYTES}, warp};
  RoundingAs<false, true, false, false> hidden = {hidden_args, {0, place.down, place.across, 2 * STAGED_BYTES}, warp};
#pragma unroll 1
  for (int half = 0; half < 2; half++) {
    const bf16* first = args.product.data + hidden.own_values(place, half, 2 * WIDTH);
    Quarter gates = load_quarter(first), values = load_quarter(first + WIDTH);
    Quarter others = load_quarter(args.hidden_grad.data + hidden.own_values(place, half, WIDTH));
    // The two gradients and the hidden layer take these three's registers.
    FOR_FOUR(i) {
      Eight gate = unpack_eight<bf16>(gates.parts[i]), value = unpack_eight<bf16>(values.parts[i]);
      Eight cotangent = unpack_eight<bf16>(others.parts[i]), slopes = activate<ACTIVATION>(gate);
      FOR_EIGHT(e) slopes[e] *= cotangent[e] * value[e];
      cotangent *= gate;
      value *= gate;
      gates.parts[i] = pack_eight<bf16>(slopes);
      values.parts[i] = pack_eight<bf16>(cotangent);
      others.parts[i] = pack_eight<bf16>(value);
    }
    hidden.add_rows(half, others);
    gate_grad.add_rows(half, gates);
    value_grad.add_rows(half, values);
  }
  gate_grad.end_rows();
  value_grad.end_rows();
  __syncthreads();
  FOR_HALVES(half) {
    gate_grad.add_columns(half);
    value_grad.add_columns(half);
    hidden.add_columns(half);
  }
}

DEVICE void run(const Arguments& args) {
  static_assert(THREADS == 32 * WARPS && SHARED_BYTES >= HAS_HIDDEN_GRAD * 3 * STAGED_BYTES);
  const int tile = block_from_the_end();
  const Place place = {0, tile / ACROSS, tile % ACROSS, 0};
  if (HAS_HIDDEN_GRAD) backward(args, place);
  else forward(args, place);
}
