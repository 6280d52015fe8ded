"""Dynamic loss scaling, which keeps small gradients inside fp16's range."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax.typing import ArrayLike

from .precision import Mode, PrecisionLike, resolve, widen


class LossScale(struct.PyTreeNode):
    """A scale that halves when gradients overflow and doubles after a run of good steps.

    `with_loss_scale` keeps one in an optimizer's state. On its own it is a pytree: pass it through
    your jitted step and save it with the optimizer's state::

        grads = jax.grad(lambda p: loss_scale.scale_loss(loss_fn(p)))(params)
        params, opt_state, loss_scale = loss_scale.apply_gradients(tx, grads, opt_state, params)

    Attributes:
        scale: the factor on the loss.
        skipped: how many steps have overflowed.
        good_steps: steps since the scale last changed.
        stuck_steps: steps in a row that overflowed at `min_scale`.
        growth_interval: how many good steps in a row make the scale grow.
        growth_factor: what it is then multiplied by.
        backoff_factor: what it is multiplied by after an overflow.
        min_scale: the lowest that it goes.
        max_scale: the highest.
        patience: how many `stuck_steps` `check` allows.
    """

    scale: jax.Array | np.floating | float = np.float32(2.0**15)
    skipped: jax.Array | np.integer | int = np.int32(0)
    good_steps: jax.Array | np.integer | int = np.int32(0)
    stuck_steps: jax.Array | np.integer | int = np.int32(0)
    growth_interval: int = struct.field(pytree_node=False, default=1000)
    growth_factor: float = struct.field(pytree_node=False, default=2.0)
    backoff_factor: float = struct.field(pytree_node=False, default=0.5)
    min_scale: float = struct.field(pytree_node=False, default=1.0)
    max_scale: float = struct.field(pytree_node=False, default=2.0**24)
    patience: int = struct.field(pytree_node=False, default=10)

    def __post_init__(self) -> None:
        # Rebuilding the pytree comes here too, with tracers or with a filter's booleans.
        is_number = isinstance(self.scale, int | float | np.number) and type(self.scale) is not bool
        rules = {
            "2**127 > scale > 0": not is_number or 0 < float(self.scale) < 2.0**127,
            "growth_interval >= 1": self.growth_interval >= 1,
            "growth_factor >= 1": self.growth_factor >= 1,
            "0 < backoff_factor <= 1": 0 < self.backoff_factor <= 1,
            "0 < min_scale <= max_scale < 2**127": 0 < self.min_scale <= self.max_scale < 2.0**127,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"LossScale needs {rule}; got {self}")
        if is_number:  # JAX would take a Python int for an int32.
            object.__setattr__(self, "scale", np.float32(self.scale))

    @classmethod
    def for_precision(cls, precision: PrecisionLike = None) -> LossScale:
        """Dynamic if any GEMM has fp16 operands. Otherwise 1, which still skips bad steps."""
        modes = resolve(precision, default=Mode.FP16_ACC32).policy.modes
        if any(mode.dtype == jnp.float16 for mode in modes):
            return cls()
        return cls(scale=np.float32(1), max_scale=1.0)

    def scale_loss(self, loss: jax.Array) -> jax.Array:
        """`loss` times the scale, in at least fp32."""
        return widen(loss) * jnp.asarray(self.scale, widen(loss).dtype)

    def unscale(self, grads: optax.Updates) -> optax.Updates:
        """The true gradients, in at least fp32."""
        inverse = 1 / jnp.asarray(self.scale, jnp.float32)
        return jax.tree.map(lambda g: widen(g) * inverse.astype(widen(g).dtype), grads)

    def adjust(self, finite: ArrayLike) -> LossScale:
        """The loss scale after a step whose gradients were finite, or were not."""
        scale = jnp.asarray(self.scale, jnp.float32)
        finite = jnp.asarray(finite)
        lowest, highest = float(self.min_scale), float(self.max_scale)
        grow = finite & (self.good_steps + 1 >= self.growth_interval)
        factor = jnp.where(finite, jnp.where(grow, self.growth_factor, 1.0), self.backoff_factor)
        return self.replace(
            scale=jnp.clip(scale * factor, lowest, highest),
            skipped=jnp.where(finite, self.skipped, self.skipped + 1),
            good_steps=jnp.where(finite & ~grow, self.good_steps + 1, 0),
            stuck_steps=jnp.where(
                finite | ((scale > lowest) & (self.backoff_factor < 1)), 0, self.stuck_steps + 1
            ),
        )

    def apply_gradients(
        self,
        optimizer: optax.GradientTransformation,
        scaled_grads: optax.Updates,
        opt_state: optax.OptState,
        params: optax.Params,
        **extra_args: Any,
    ) -> tuple[optax.Params, optax.OptState, LossScale]:
        """One optimizer step, which is skipped if the gradients or their norm overflowed.

        Args:
            optimizer: any optax optimizer. It sees the true gradients.
            scaled_grads: the gradients of `scale_loss(loss)`.
            opt_state: the optimizer's state.
            params: the parameters.
            **extra_args: for the optimizer's `update`.

        Returns:
            `(params, opt_state, loss_scale)`. After an overflow, the first two are unchanged.
        """
        step = guarded_update(self, optimizer, scaled_grads, opt_state, params, extra_args)
        return optax.apply_updates(params, step.updates), step.opt_state, step.loss_scale

    def check(self) -> None:
        """Raises if no scale helps any more. Call it outside jit: it waits for the device."""
        plain = _without_variables(self)
        # After `pmap` or `vmap`, each field has a value for each replica.
        if (steps := np.asarray(plain.stuck_steps).max()) >= self.patience:
            raise FloatingPointError(
                f"gradients were inf or NaN for {steps} steps in a row at the lowest loss scale "
                f"({np.asarray(plain.scale).min():g}), so scaling is not the cause; "
                "lower the learning rate, check the data, or use a mode with more range, like bf16"
            )


def _without_variables(loss_scale: LossScale) -> LossScale:
    """`nnx.Optimizer` wraps each array of its state in a Variable."""
    fields = jax.tree.structure(loss_scale, is_leaf=lambda part: part is not loss_scale)
    return jax.tree.unflatten(fields, jax.tree.leaves(loss_scale))


class GuardedUpdate(NamedTuple):
    """What an optimizer makes of one step's scaled gradients."""

    updates: optax.Updates  # Zeros, if the step is skipped.
    opt_state: optax.OptState  # Unchanged, if it is.
    loss_scale: LossScale  # For the next step.
    grad_norm: jax.Array  # Of the true gradients.
    skipped: jax.Array


def guarded_update(
    loss_scale: LossScale,
    optimizer: optax.GradientTransformation,
    scaled_grads: optax.Updates,
    opt_state: optax.OptState,
    params: optax.Params | None,
    extra_args: dict[str, Any] | None = None,
    *,
    norm_fn: Callable[[optax.Updates], jax.Array] = optax.tree.norm,
) -> GuardedUpdate:
    """Unscales the gradients and runs the optimizer, to no effect if they overflowed.

    The gradients' norm tells whether they did. If the optimizer clips by `norm_fn` too, XLA makes
    one pass over the gradients for both.
    """
    grads = loss_scale.unscale(scaled_grads)
    grad_norm = norm_fn(grads)
    finite = jnp.isfinite(grad_norm)
    updates, new_state = optimizer.update(grads, opt_state, params, **(extra_args or {}))
    # These selects fuse into the optimizer's kernels. A cond would make a GPU wait for the host.
    updates = jax.tree.map(lambda update: jnp.where(finite, update, 0), updates)
    new_state = jax.tree.map(
        lambda new, old: jnp.where(finite, jnp.asarray(new, jnp.result_type(old)), old),
        new_state,
        opt_state,
    )
    return GuardedUpdate(updates, new_state, loss_scale.adjust(finite), grad_norm, ~finite)


class LossScaleState(NamedTuple):
    """The state of `with_loss_scale`."""

    loss_scale: LossScale
    inner_state: optax.OptState


def with_loss_scale(
    optimizer: optax.GradientTransformation | optax.MultiSteps, loss_scale: LossScale | None = None
) -> optax.GradientTransformationExtraArgs:
    """Makes an optimizer take the gradients of `scale_loss`, and skip a step that overflows.

    It must be the outermost transformation, so that clipping and accumulation see true gradients::

        optimizer = with_loss_scale(optax.adamw(1e-3))
        grads = jax.grad(lambda p: scale_loss(loss_fn(p), opt_state))(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)

    Args:
        optimizer: any optax optimizer. `optax.MultiSteps` leaves out a batch that overflows.
        loss_scale: where the scale starts and how it moves. `LossScale()` by default.

    Returns:
        An optax transformation, whose state has the fields `loss_scale` and `inner_state`.
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"with_loss_scale takes an optimizer, like optax.adamw(1e-3); got {optimizer!r}"
        )
    start = LossScale() if loss_scale is None else loss_scale
    if not isinstance(start, LossScale):
        raise TypeError(f"loss_scale must be a LossScale, like LossScale(2**15); got {start!r}")
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    inner = optax.with_extra_args_support(optimizer)

    def init(params: optax.Params) -> LossScaleState:
        return LossScaleState(jax.tree.map(jnp.array, start), inner.init(params))

    def update(
        updates: optax.Updates,
        state: LossScaleState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, LossScaleState]:
        step = guarded_update(
            state.loss_scale, inner, updates, state.inner_state, params, extra_args
        )
        return step.updates, LossScaleState(step.loss_scale, step.opt_state)

    return optax.GradientTransformationExtraArgs(init, update)


class _HasOptState(Protocol):
    @property
    def opt_state(self) -> optax.OptState: ...


def scale_loss(loss: jax.Array, opt_state: optax.OptState | _HasOptState) -> jax.Array:
    """The loss to differentiate for an optimizer made by `with_loss_scale`.

    Args:
        loss: the true loss.
        opt_state: that optimizer's state, or the `TrainState` or `nnx.Optimizer` that holds it.

    Returns:
        `loss` times the current scale, in at least fp32.
    """
    state = getattr(opt_state, "opt_state", opt_state)
    if isinstance(state, LossScaleState):
        return _without_variables(state.loss_scale).scale_loss(loss)
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, LossScaleState))
    if any(isinstance(part, LossScaleState) for part in parts):
        raise ValueError(
            f"with_loss_scale is inside another transformation (a {type(state).__name__}), which "
            "would clip scaled gradients or accumulate an overflow for good; make it the "
            "outermost, as in with_loss_scale(optax.MultiSteps(optax.chain(...), k))"
        )
    raise ValueError(
        f"scale_loss found no loss scale in this {type(state).__name__}; "
        "pass the state of an optimizer made by fp16gemm.with_loss_scale"
    )
