"""The hooks that turn Flax's own layers, in linen and in NNX, into ours."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from flax import linen
from jax.typing import DTypeLike

from ..core.dot import Arithmetic, ShardingLike, auto_precision_scope
from ..ops.attention import dot_product_attention
from ..precision import AUTO, Mode, Policy, PrecisionLike, is_unset, use_precision
from ..sharding.rule import axes_in_type
from ..transform.retarget import with_precision
from ..transform.tracing import is_stateful

ArrayFn: TypeAlias = Callable[..., jax.Array]


_DOT_GENERAL_CODE = jax.lax.dot_general.__code__


def refuse_if_patched(cause: str, fix: str) -> None:
    """Raises while a tool such as Qwix has replaced JAX's matmul, which our kernels never call."""
    if getattr(jax.lax.dot_general, "__code__", None) is not _DOT_GENERAL_CODE:
        raise ValueError(
            f"a tool such as Qwix has patched jax.lax.dot_general, but {cause} does not call it, "
            f"so the tool would miss this layer. {fix}"
        )


def check_unpatched(policy: Policy) -> None:
    """For a stand-in, which calls JAX's matmul if it has no mode."""
    if policy != AUTO:
        refuse_if_patched(
            f"a layer in {policy}",
            "Set no mode on the layers, apply the tool, and wrap the loss in "
            "fp16gemm.with_precision. For LoRA there is also fp16gemm.nnx.LoRALinear",
        )


def run_hook(
    hook: ArrayFn,
    call: Callable[[PrecisionLike], jax.Array],
    precision: PrecisionLike,
    *operands: jax.Array,
) -> jax.Array:
    """Holds a user's own `dot_general` or `einsum_op` to its layer's mode.

    Args:
        hook: the user's function or module.
        call: calls it, given the `precision` to pass.
        precision: the layer's.
        *operands: the arrays that it multiplies.
    """
    policy = Arithmetic.of(precision, *operands).policy
    if policy == AUTO:
        with use_precision(policy):
            return call(precision if is_unset(precision) else None)
    if not (isinstance(hook, linen.Module) or is_stateful(hook)):
        return with_precision(lambda: call(None), policy)()
    if is_unset(precision):  # A module cannot be traced apart, so it would never hear of the mode.
        raise ValueError(
            f"a layer cannot run both in {policy} and on a {type(hook).__name__} module of your "
            "own; give the layer precision='auto'"
        )
    return call(precision)


def look_up(table: jax.Array, ids: jax.Array, out_sharding: ShardingLike = None) -> jax.Array:
    """Rows of `table` in at least fp32, so that the gradients of repeated ids add up in fp32."""
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(
            "Input type must be an integer or unsigned integer. "
            f"Embed takes integer ids; got {ids.dtype} of shape {ids.shape}"
        )
    table = jnp.asarray(table)
    if jnp.issubdtype(table.dtype, jnp.floating) and table.dtype.itemsize < 4:
        table = table.astype(jnp.float32)
    if len(table) == 1:
        return jnp.broadcast_to(table[0], ids.shape + table.shape[1:])
    if out_sharding is None:  # Under an explicit mesh JAX wants to be told: the rows go as the ids.
        split = jax.typeof(ids).sharding
        if any(split.spec.partitions) or axes_in_type(jax.typeof(table))[0]:
            mesh = jax.typeof(table).sharding.mesh if split.mesh.empty else split.mesh
            out_sharding = jax.NamedSharding(mesh, split.spec)
    return table.at[ids].get(mode="fill", out_sharding=out_sharding)


def check_einsum_str(subscripts: str) -> None:
    """Raises as Flax's Einsum does, in the words that programs may be matching."""
    if "->" not in subscripts:
        raise ValueError('`einsum_str` equation must be explicit and include "->".')
    if subscripts.count(",") != 1:
        raise ValueError(
            "`einsum_str` equation must have exactly two operands and therefore, "
            f"exactly one comma character, instead of {subscripts.count(',')}"
        )


def _shapes_agree(query: jax.Array, key: jax.Array, value: jax.Array) -> bool:
    return (
        query.ndim == key.ndim == value.ndim >= 3
        and query.shape[:-3] == key.shape[:-3]
        and key.shape[:-1] == value.shape[:-1]
        and query.shape[-1] == key.shape[-1]
        and query.shape[-2] % max(key.shape[-2], 1) == 0
    )


def attend(
    flax_attention: Callable[[], jax.Array],
    operands: tuple[jax.Array, jax.Array, jax.Array],
    precision: PrecisionLike,
    *,
    deterministic: bool,
    dropout_rate: float,
    sow: Callable[[jax.Array], object] | None,
    weights_dtype: DTypeLike,
    **options: Any,
) -> jax.Array:
    """Our attention in a mode. With none, Flax's own, whose dropout masks then stay the same."""
    arithmetic = Arithmetic.of(precision, *operands)
    check_unpatched(arithmetic.policy)
    if arithmetic.policy == AUTO:
        with auto_precision_scope(arithmetic):
            return flax_attention()
    if any(map(jnp.iscomplexobj, operands)):  # Complex products have no mode but full precision.
        is_full = arithmetic.policy.forward in (Mode.FP32, Mode.FP64)
        full = jax.default_matmul_precision("highest") if is_full else contextlib.nullcontext()
        with full, auto_precision_scope(arithmetic):
            return flax_attention()
    if not _shapes_agree(*operands):
        jax.eval_shape(flax_attention)  # So that the exception is Flax's, where it has one.
    return dot_product_attention(
        *operands,
        precision=arithmetic,
        dropout_rate=0.0 if deterministic else dropout_rate,
        on_weights=None if sow is None else lambda weights: sow(weights.astype(weights_dtype)),
        **options,
    )


class _Sower:
    """Stands in for a linen module, which may not be changed from inside a trace."""

    def __init__(self) -> None:
        self.calls: list[tuple[Any, ...]] = []

    def sow(self, *args: Any) -> None:
        self.calls.append(args)


@dataclasses.dataclass(frozen=True)
class _InMode:
    """A user's `attention_fn`, run under `with_precision` in the mode that its layer passes."""

    function: ArrayFn
    is_linen: bool

    @property
    def __signature__(self) -> inspect.Signature:
        """Linen passes only the keywords that it finds here."""
        return inspect.signature(linen.dot_product_attention)

    def __call__(self, *operands: jax.Array, **options: Any) -> jax.Array:
        policy = Arithmetic.of(options["precision"], *operands).policy
        options["precision"] = None  # JAX would reject our names.
        if self.is_linen:
            accepted = {"module", *inspect.signature(self.function).parameters}
            options = {name: value for name, value in options.items() if name in accepted}
        with use_precision(policy):
            if policy == AUTO:
                return self.function(*operands, **options)
            if not (self.is_linen and "module" in options):
                return with_precision(self.function, policy)(*operands, **options)
            module, sower = options.pop("module"), _Sower()
            out, sown = with_precision(
                lambda: (self.function(*operands, module=sower, **options), sower.calls), policy
            )()
        for args in sown:
            module.sow(*args)
        return out


def wrap_product(function: ArrayFn | None, policy: Policy) -> ArrayFn | None:
    """Holds a user's own einsum or dot_general to a mode."""
    if function is None or policy == AUTO:
        return function
    if isinstance(function, linen.Module):
        raise ValueError(
            f"attention cannot run both in {policy} and on a {type(function).__name__} module of "
            "your own; give the layer precision='auto'"
        )
    return with_precision(function, policy)


def wrap_attention_fn(function: ArrayFn, ours: ArrayFn, *, is_linen: bool) -> ArrayFn:
    """Holds a user's `attention_fn` to its layer's mode, which it may know nothing of.

    A module is left alone: it has variables, and so must stay where Flax can find it.
    """
    inner = function.func if isinstance(function, functools.partial) else function
    if inner is ours or isinstance(function, _InMode | linen.Module) or is_stateful(function):
        return function
    return _InMode(function, is_linen)
