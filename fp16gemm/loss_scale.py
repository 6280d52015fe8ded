"""Dynamic loss scaling, which keeps small gradients inside fp16's range."""

from __future__ import annotations

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from .precision import Mode, PrecisionLike, resolve, widen


class LossScale(struct.PyTreeNode):
    """A scale that halves when gradients overflow and doubles after a run of good steps.

    It is a pytree: pass it through your jitted step and save it with the optimizer's state::

        grads = jax.grad(lambda p: loss_scale.scale_loss(loss_fn(p)))(params)
        params, opt_state, loss_scale = loss_scale.apply_gradients(tx, grads, opt_state, params)

    Attributes:
        scale: the factor on the loss.
        skipped: how many steps have overflowed.
        good_steps: steps since the scale last changed.
        stuck_steps: steps in a row that overflowed at `min_scale`.
        patience: how many such steps `check` allows.
    """

    scale: Any = np.float32(2.0**15)
    skipped: Any = np.int32(0)
    good_steps: Any = np.int32(0)
    stuck_steps: Any = np.int32(0)
    growth_interval: int = struct.field(pytree_node=False, default=1000)
    growth_factor: float = struct.field(pytree_node=False, default=2.0)
    backoff_factor: float = struct.field(pytree_node=False, default=0.5)
    min_scale: float = struct.field(pytree_node=False, default=1.0)
    max_scale: float = struct.field(pytree_node=False, default=2.0**24)
    patience: int = struct.field(pytree_node=False, default=10)

    def __post_init__(self) -> None:
        rules = {
            "scale > 0": not isinstance(self.scale, numbers.Real) or 0 < float(self.scale) < np.inf,
            "growth_interval >= 1": self.growth_interval >= 1,
            "growth_factor >= 1": self.growth_factor >= 1,
            "0 < backoff_factor <= 1": 0 < self.backoff_factor <= 1,
            "0 < min_scale <= max_scale < 2**127": 0 < self.min_scale <= self.max_scale < 2.0**127,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"LossScale needs {rule}; got {self}")

    @classmethod
    def for_precision(cls, precision: PrecisionLike = None) -> LossScale:
        """Dynamic if any GEMM has fp16 operands. Otherwise 1, which still skips bad steps."""
        modes = resolve(precision, default=Mode.FP16_ACC32).policy.modes
        if any(mode.dtype == jnp.float16 for mode in modes):
            return cls()
        return cls(scale=np.float32(1), max_scale=1.0)

    def scale_loss(self, loss: jax.Array) -> jax.Array:
        return widen(loss) * jnp.asarray(self.scale, widen(loss).dtype)

    def unscale(self, grads: Any) -> Any:
        """The true gradients, in at least fp32."""
        inverse = 1 / jnp.asarray(self.scale, jnp.float32)
        return jax.tree.map(lambda g: widen(g) * inverse.astype(widen(g).dtype), grads)

    def adjust(self, finite: jax.Array) -> LossScale:
        """The loss scale after a step whose gradients were finite, or were not."""
        scale = jnp.asarray(self.scale, jnp.float32)
        grow = finite & (self.good_steps + 1 >= self.growth_interval)
        factor = jnp.where(finite, jnp.where(grow, self.growth_factor, 1.0), self.backoff_factor)
        return self.replace(
            scale=jnp.clip(scale * factor, self.min_scale, self.max_scale),
            skipped=jnp.where(finite, self.skipped, self.skipped + 1),
            good_steps=jnp.where(finite & ~grow, self.good_steps + 1, 0),
            stuck_steps=jnp.where(
                finite | ((scale > self.min_scale) & (self.backoff_factor < 1)),
                0,
                self.stuck_steps + 1,
            ),
        )

    def apply_gradients(
        self,
        optimizer: optax.GradientTransformation,
        scaled_grads: Any,
        opt_state: Any,
        params: Any,
        **extra_args: Any,
    ) -> tuple[Any, Any, LossScale]:
        """One optimizer step, as `(params, opt_state, loss_scale)`.

        If the gradients or their norm overflowed, the first two come back unchanged.
        `extra_args` go to the optimizer's `update`.
        """
        grads = self.unscale(scaled_grads)
        # A clipping optimizer takes the same norm, so XLA makes one pass for both.
        finite = jnp.isfinite(optax.tree.norm(grads))
        updates, new_opt_state = optimizer.update(grads, opt_state, params, **extra_args)
        params, opt_state = jax.tree.map(
            lambda new, old: jnp.where(finite, jnp.asarray(new, jnp.result_type(old)), old),
            (optax.apply_updates(params, updates), new_opt_state),
            (params, opt_state),
        )
        return params, opt_state, self.adjust(finite)

    def check(self) -> None:
        """Raises if no scale helps any more. Call it outside jit: it waits for the device."""
        if int(self.stuck_steps) >= self.patience:
            raise FloatingPointError(
                f"gradients were inf or NaN for {int(self.stuck_steps)} steps in a row at the "
                f"lowest loss scale ({float(self.scale):g}), so scaling is not the cause; "
                "lower the learning rate, check the data, or use a mode with more range, like bf16"
            )
