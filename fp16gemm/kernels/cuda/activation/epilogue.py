"""What follows a layer's product, as the kernels in `cuda/epilogue.cuh` are told it."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ....runtime.launch import Code
from ...specs import Activation


class Finished(NamedTuple):
    out: jax.Array  # (batch, rows, columns)
    slope: jax.Array | None  # (rows, columns)
    column_sums: jax.Array | None  # (columns,), in fp32.


class Epilogue(NamedTuple):
    """`activation(product * slope + bias)`, of which any part may be missing.

    With `keeps_slope` the activation's slope is a result too. With a `slope`, which makes this a
    backward pass, so are the sums of the result's columns.
    """

    bias: jax.Array | None = None  # (columns,)
    activation: Activation | None = None
    keeps_slope: bool = False
    slope: jax.Array | None = None  # (rows, columns)

    @property
    def label(self) -> str:
        if self.slope is not None:
            return "activation_grad"
        return "_".join(filter(None, ["bias" * (self.bias is not None), self.activation]))

    @property
    def constants(self) -> dict[str, Code]:
        return {"ACTIVATION": Code(f"Activation::{self.activation or 'none'}")}

    @property
    def inputs(self) -> dict[str, jax.Array | None]:
        return {"bias": self.bias, "slope": self.slope}

    def outputs(
        self, shape: tuple[int, int, int], dtype: DTypeLike, block_rows: int
    ) -> dict[str, jax.ShapeDtypeStruct | None]:
        _, rows, columns = shape
        sums = jax.ShapeDtypeStruct((-(-rows // block_rows), columns), jnp.float32)
        return {
            "out": jax.ShapeDtypeStruct(shape, dtype),
            "out_slope": jax.ShapeDtypeStruct(shape[1:], dtype) if self.keeps_slope else None,
            "column_sums": None if self.slope is None else sums,
        }


def finished(results: Sequence[jax.Array | None]) -> Finished:
    """A kernel's `outputs`, with its blocks' sums added up."""
    out, slope, sums = results
    assert out is not None
    return Finished(out, slope, None if sums is None else sums.sum(axis=0))
