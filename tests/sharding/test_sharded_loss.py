"""The loss with its classes, its rows or both split over a mesh."""

import math

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from fp16gemm import LossScale, linear_cross_entropy
from fp16gemm.ops import cross_entropy
from tests.ops.test_cross_entropy import both_passes, hold_at_most, random_masks, reference
from tests.sharding.test_sharded_kernels import run_sharded
from tests.sharding.test_sharded_products import make_mesh
from tests.support.fake_kernels import fake_kernels  # noqa: F401
from tests.support.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("on_cpu")
ROWS, CLASSES = 8, 1204  # A shard of the classes needs padding.
ARGS = normal(0, ROWS, 16), normal(1, 16, CLASSES) / 4, *random_masks(0, ROWS, CLASSES)


def check(kind, classes_axis, **options):
    specs = P("data"), P(None, classes_axis), P("data"), P(classes_axis)
    ours = jax.jit(both_passes(linear_cross_entropy, precision="fp32", **options))
    found, moved = run_sharded(ours, make_mesh(kind), ARGS, specs)
    assert_close(found, jax.jit(both_passes(reference, **options))(*ARGS), 1e-5)
    return moved


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.sampled(2)
def test_split_classes_are_never_gathered(kind, in_pieces, fake_kernels, monkeypatch):
    if in_pieces:
        hold_at_most(monkeypatch, ROWS * CLASSES // 8)
        monkeypatch.setattr(cross_entropy, "_NARROWEST_PIECE", 64)
    assert not check(kind, "model", z_loss=0.1)
    widths = {shape[1] for _, _, shape in fake_kernels}
    assert {shape[0] for _, _, shape in fake_kernels} == {ROWS // 2}
    assert max(widths) <= (384 if in_pieces else 640)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_classes_may_be_split_along_the_rows_own_axis(kind, fake_kernels):
    """As in FSDP. A device then takes half of the rows, or half of the classes."""
    check(kind, "data")
    assert {math.prod(shape) for _, _, shape in fake_kernels} <= {ROWS * 640, ROWS * 1216 // 2}


def test_a_loss_scale_that_pmap_replicated_can_be_checked():
    def after_overflow(patience):
        scale = LossScale(1, patience=patience)
        return jax.pmap(scale.adjust, backend="cpu")(np.zeros(2, bool))

    after_overflow(patience=2).check()
    with pytest.raises(
        FloatingPointError, match=r"1 steps in a row at the lowest loss scale \(1\)"
    ):
        after_overflow(patience=1).check()
