"""Dense layers: a product with a weight in any layout, and its bias."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.dot import Arithmetic
from ...ops.dense import add_bias, dense
from ...precision import ROLES, Policy, widen
from ..graph.algebra import summands
from ..graph.indices import Axis, Subscripts, arrange, flat, only, size, without
from ..graph.program import Node, is_float
from ..graph.run import Match, Results, Run
from ..graph.view import Miss, View


def arithmetic_of(product: Node) -> Arithmetic:
    """What `retarget` gave a product."""
    params = product.params
    modes = {slot.role: slot.mode for slot in params["slots"]}
    modes.setdefault("weight_grad", modes["input_grad"])
    return Arithmetic(Policy(*(modes[role] for role in ROLES)), params["source"], params["request"])


def operand_dtype(run: Run, products: Sequence[Node], *others: np.dtype) -> np.dtype:
    """The one type in which to give products of one mode their operands.

    That is the plan's if the mode would round to it anyway. Else it holds each of the code's types,
    and the `others` too.
    """
    planned = run.dtype_of(products[0])
    if planned == products[0].params["slots"][0].mode.activation_dtype:
        return np.dtype(planned)
    operands = [wire.aval.dtype for product in products for wire in product.inputs]
    return np.dtype(jnp.result_type(*operands, *others))


def is_widened(product: Node) -> bool:
    """Whether the code asks for a result that is wider than the operands."""
    operands = max(wire.aval.dtype.itemsize for wire in product.inputs)
    return bool(product.outputs[0].aval.dtype.itemsize > operands)


def _is_reduction(product: Node) -> bool:
    """Whether it gives one number for two vectors, as a weighted sum of losses does."""
    batch = product.params["dims"][1][0]
    return all(n == 1 for n in product.outputs[0].aval.shape[len(batch) :])


@dataclasses.dataclass(frozen=True)
class Layer:
    """`x @ weight + bias`, which sums over `depth` and has the indices `rows` and `features`.

    `read_weights` multiplies the weight and the bias by `gain`.
    """

    product: Node
    x: View
    weight: View
    bias: View | None
    rows: Axis
    depth: Axis
    features: Axis
    gain: float = 1.0

    @property
    def operands(self) -> list[View]:
        return [self.x, self.weight, *filter(None, [self.bias])]

    @property
    def arithmetic(self) -> Arithmetic:
        return arithmetic_of(self.product)

    @property
    def has_doubtful_bias(self) -> bool:
        """With one row, a running sum or a residual looks like a bias. It must keep its type."""
        return self.bias is not None and not self.rows

    def shares_input(self, other: "Layer", rows: Subscripts, others: Subscripts) -> bool:
        """Whether both read one array, each with its own indices as the rows, in one mode."""

        def reading(layer: Layer, axes: Subscripts) -> Any:
            x, policy = layer.x, layer.arithmetic.policy
            return x.wire, x.note and x.note.wire, x.footprint((*axes, layer.depth)), policy

        return reading(self, rows) == reading(other, others)

    def has_indices(self, rows: Axis, features: Axis) -> bool:
        pairs = (self.rows, rows), (self.features, features)
        return all(set(flat(own)) == set(flat(other)) for own, other in pairs)

    def read_weights(
        self, run: Run, dtype: np.dtype, features: Axis | None = None
    ) -> tuple[jax.Array, jax.Array | None]:
        """The weight as (depth, features) in `dtype`, and the bias as it is stored."""
        features = self.features if features is None else features
        wanted, bias = (self.depth, features), run.read_vector(self.bias, features)
        bias = None if bias is None else self._scaled(bias)
        stored = only(self.weight.indices, flat(*wanted))
        if stored == flat(*wanted) or not can_join(self):
            return self._scaled(run.read(self.weight, wanted)).astype(dtype), bias
        # A flat array has only one layout. Without it, XLA would run the optimizer in the layout of
        # the gradient, and transpose the fp32 weight and both its moments there and back.
        in_a_row = self._scaled(run.read(self.weight, (stored,))).astype(dtype)
        return arrange(lax.optimization_barrier(in_a_row), (stored,), wanted), bias

    def _scaled(self, x: jax.Array) -> jax.Array:
        return x if self.gain == 1 else widen(x) * self.gain


def read_side_by_side(
    run: Run, layers: Sequence[tuple[Layer, Axis]], dtype: np.dtype, is_stacked: bool = False
) -> tuple[jax.Array, jax.Array | None]:
    """The weight and bias of one layer that gives these layers' features one after another.

    With `is_stacked` the layers have an axis of their own, before the features.
    """
    join = functools.partial(jnp.stack, axis=-2) if is_stacked else jnp.hstack
    weights, biases = zip(
        *(own.read_weights(run, dtype, axis) for own, axis in layers), strict=True
    )
    if len(layers) == 1:
        return weights[0], biases[0]
    if all(bias is None for bias in biases):
        return join(weights), None
    filled = [
        jnp.zeros(size(axis), jnp.float32) if bias is None else bias
        for bias, (_, axis) in zip(biases, layers, strict=True)
    ]
    return join(weights), join(filled)


def can_join(layer: Layer) -> bool:
    """Whether weights may be joined or flattened. A mesh might have to gather them for that."""
    mesh = layer.weight.wire.aval.sharding.mesh
    return all(mesh.shape[name] == 1 or name in mesh.manual_axes for name in mesh.axis_names)


def as_layer(view: View) -> Layer | None:
    """Reads a value as a dense layer's output."""
    if view.op == "product":
        return _without_bias(view)
    terms = summands(view) if view.op == "add" else []
    if len(terms) != 2 or any(sign != 1 for sign, _ in terms):
        return None
    for (_, product), (_, bias) in terms, terms[::-1]:
        layer = product.op == "product" and not product.is_shared and _without_bias(product)
        is_bias = layer and bias.indices and not without(bias.indices, layer.features)
        if layer and is_bias and is_float(bias.dtype):
            return dataclasses.replace(layer, bias=bias)
    return None


def _without_bias(view: View) -> Layer | None:
    product = view.node
    roles = [slot.role for slot in product.params["slots"]]
    has_floats = all(is_float(wire.aval.dtype) for wire in product.inputs)
    if roles[0] != "forward" or "weight_grad" not in roles or not has_floats:
        return None
    if size(flat(*view.subscripts[: len(product.params["dims"][1][0])])) > 1:
        return None
    *operands, depth = view.multiplied()
    side = int(roles[1] == "weight_grad")
    x, weight = operands[side], operands[1 - side]
    features = only(weight.indices, view.indices)
    rows = without(view.indices, features)
    if without(depth, x.indices) or without(rows, x.indices):  # An operand was repeated.
        return None
    # In the order that the code hands over. Its source may be a fused operation's inner product.
    handed = x.subscripts if x.wire is product.inputs[side] else view.seen[product.inputs[side]]
    rows, depth = only(x.indices, rows), only(flat(*handed), depth)
    return Layer(product, x, weight, None, rows, depth, features)


def with_bias(run: Run, view: View, product: jax.Array, bias: jax.Array | None) -> jax.Array:
    """A layer's result. Nothing tells a bias from a mask of -1e9, which fp16 cannot hold.

    So their sum is as wide as its readers take it. XLA adds it in the pass that widens the product.
    """
    if bias is None:
        return product.astype(run.result_dtype(view))
    dtype = run.needed_dtype(view)
    return add_bias(product.astype(jnp.promote_types(product.dtype, dtype)), bias).astype(dtype)


def find(view: View) -> Match | None:
    if (layer := as_layer(view)) is None:
        if view.op == "product":
            has_weight = any(slot.role == "weight_grad" for slot in view.node.params["slots"])
            raise Miss("it is no dense layer" if has_weight else "neither operand is a weight")
        return None
    if is_widened(layer.product):
        raise Miss("the code asks for a result wider than its operands", layer.product)
    if _is_reduction(layer.product):
        raise Miss("it is a dot product of two vectors", layer.product)
    if layer.has_doubtful_bias:
        return None

    def compute(run: Run) -> Results:
        dtype = operand_dtype(run, [layer.product])
        x = run.read(layer.x, (layer.rows, layer.depth)).astype(dtype)
        weight, bias = layer.read_weights(run, dtype)
        if jnp.promote_types(dtype, run.needed_dtype(view)) == dtype:
            out = dense(x, weight, bias, precision=layer.arithmetic)
            out = out.astype(run.result_dtype(view) if bias is None else run.needed_dtype(view))
        else:
            out = with_bias(run, view, dense(x, weight, precision=layer.arithmetic), bias)
        return [(out, (layer.rows, layer.features))]

    return Match("product", [view], layer.operands, [layer.product], compute, [[layer.product]])


def as_product_alone(view: View) -> Match | None:
    """A product that stays one, but takes and gives the plan's type."""
    if view.op != "product" or view.node.params["slots"][0].role != "forward":
        return None
    node = view.node
    has_floats = all(is_float(wire.aval.dtype) for wire in node.inputs)
    if is_widened(node) or _is_reduction(node) or not has_floats:
        return None

    def compute(run: Run) -> Results:
        operands = [
            jnp.asarray(run.uncast(x)).astype(operand_dtype(run, [node])) for x in node.inputs
        ]
        out = node.eqn.primitive.bind(*operands, **node.params | {"dtype": run.dtype})
        return [(out, view.subscripts)]

    return Match("product", [view], list(map(View.of, node.inputs)), [node], compute)
