"""What the kernels share: layouts, shared-memory tiles and the launch."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from ...runtime.card import target_card

# Pallas has no public types for these.
Ref: TypeAlias = Any  # A view of global or shared memory, of a barrier, or of an accumulator.
Allocation: TypeAlias = Any  # What `plgpu.SMEM` or `plgpu.Barrier` returns. A kernel gets a Ref.
Layout: TypeAlias = Any  # How a warpgroup's threads hold an array in their registers.
Index: TypeAlias = jax.Array | int

# How a warpgroup holds a wgmma result, and vectors with one value for each of its rows or columns.
TILE = plgpu.Layout.WGMMA
PER_ROW = TILE.reduce(1)
PER_COLUMN = TILE.reduce(0)
# Like TILE, but with the warps side by side, so that a column's sum needs only shuffles.
_WARPS_ACROSS = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 64), (8, 16), (8, 8), (2,))),
    warp_dims=(-6,),
    lane_dims=(-3, -2),
    vector_dim=-1,
)
SHARED_BYTES = 227 * 1024


def cores() -> int:
    """The card's multiprocessors. A persistent kernel starts just enough blocks to fill them."""
    return target_card().cores


def shared_tiles(shape: tuple[int, ...], dtype: DTypeLike, swizzle: int = 128) -> Allocation:
    """Shared memory in the swizzled layout that wgmma reads and that has no bank conflicts."""
    transforms = (
        plgpu.TilingTransform((8, swizzle // jnp.dtype(dtype).itemsize)),  # type: ignore[abstract]
        plgpu.SwizzleTransform(swizzle),  # type: ignore[abstract]
    )
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def from_zero(body: Callable[..., Any], *accumulators: Allocation) -> Any:
    """`pl.run_scoped` for accumulators in an inner loop, without instructions to clear them.

    ptxas drops those, except in the last one, whose register the others copy their zero from. So
    the last is a spare.
    """
    spare = plgpu.ACC((64, 8), accumulators[-1].dtype)
    return pl.run_scoped(lambda *refs: body(*refs[:-1]), *accumulators, spare)


def transposed(ref: Ref) -> Ref:
    return ref.transpose((1, 0))


def load(ref: Ref, layout: Layout) -> jax.Array:
    """Reads global or unswizzled shared memory straight into a register layout."""
    return plgpu.load(ref, layout=layout, optimized=False)


def spread(
    vector: jax.Array, axis: int, shape: tuple[int, ...], layout: Layout = TILE
) -> jax.Array:
    """Broadcasts a vector that runs along `axis`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), layout)


def column_sums(shared_tile: Ref) -> jax.Array:
    """Pallas gives all warpgroups one scratch buffer for a sum across warps, so this needs none."""
    return plgpu.load(shared_tile, layout=_WARPS_ACROSS).astype(jnp.float32).sum(axis=0)


def divide(index: Index, size: Index) -> tuple[jax.Array, jax.Array]:
    """`divmod` of an index, without the fix-ups for negative numbers."""
    return lax.div(index, jnp.int32(size)), lax.rem(index, jnp.int32(size))


def launch(
    body: Callable[..., None], name: str, inputs: Any, out_type: Any, scratch: Any, **mesh: Any
) -> Any:
    """Runs the kernel `body(inputs, outputs, scratch)`, which gets a Ref for each leaf.

    Args:
        name: shows in profiles, after `fp16gemm_`.
        inputs: a pytree of arrays. Like the next two, it may hold None.
        out_type: a pytree of `jax.ShapeDtypeStruct`, which the result follows. In place of one it
            may hold an array, for an output that the kernel writes only a part of.
        scratch: a pytree of shared memory and barriers.
        mesh: the grid, cluster and threads, as `plgpu.kernel` takes them.
    """
    arrays, in_tree = jax.tree.flatten(inputs)
    results, out_tree = jax.tree.flatten(out_type)
    # Without the barriers XLA passes slices in place, and they may not be aligned as Mosaic
    # requires.
    arrays = list(map(lax.optimization_barrier, arrays))
    out_types = [x for x in results if isinstance(x, jax.ShapeDtypeStruct)]
    updated = {
        i: jax.new_ref(lax.optimization_barrier(x))
        for i, x in enumerate(results)
        if isinstance(x, jax.Array)
    }

    def in_order(old: dict[int, Any], new: Sequence[Any]) -> Any:
        rest = iter(new)
        return jax.tree.unflatten(
            out_tree, [old[i] if i in old else next(rest) for i in range(len(results))]
        )

    def flat_body(*refs: Ref, shared: Any) -> None:
        ins, outs = refs[: len(arrays)], refs[len(arrays) :]
        body(jax.tree.unflatten(in_tree, ins), in_order(updated, outs), shared)

    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        kernel = plgpu.kernel(
            flat_body,
            out_type=out_types,
            scratch_types={"shared": scratch},
            kernel_name=f"fp16gemm_{name}",
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane,
                approx_math=True,
                unsafe_no_auto_barriers=True,  # The kernels place their own.
            ),
            **mesh,
        )
        outputs = kernel(*arrays)
    outputs = in_order({i: jax.freeze(ref) for i, ref in updated.items()}, outputs)
    return jax.tree.map(lax.optimization_barrier, outputs)
