"""Kernels for every fused operation that run on a CPU, for tests of what surrounds a kernel."""

import dataclasses

import jax
import pytest

from fp16gemm.core import fusion, lowering
from fp16gemm.dispatch import products
from fp16gemm.dispatch.select import Selection
from fp16gemm.kernels.implementation import Implementation, any_value_of


@pytest.fixture
def fake_kernels(monkeypatch):
    """Each operation's reference stands in for its kernels, on the arrays that they would get.

    Yields the calls that were lowered, as (operation, stage, the first operand's shape).
    """
    calls, entry = set(), Implementation("fake", lambda: None, {}, multiplies=False)

    def run_stage(entry, op, stage, saves, *args):
        if stage == "backward":  # The reference has no use for what was saved, but a kernel has.
            saved = jax.eval_shape(lambda: op.reference(*args[:2], True)[1])
            assert [x.shape for x in jax.tree.leaves(saved)] == [
                x.shape for x in jax.tree.leaves(args[2])
            ]
        return fusion._reference_stage(op, stage, saves, *args)

    def lower_alone(kernels, ctx, *values, lower=lowering._lower_alone):
        call = kernels.args[0]
        calls.add((call.op.table.operation, call.stage, ctx.avals_in[0].shape))
        return lower(kernels, ctx, *values)

    monkeypatch.setattr(lowering, "_lower_alone", lower_alone)
    for module in fusion, lowering:
        monkeypatch.setattr(module, "select", lambda *_: Selection(entry))
    monkeypatch.setattr(fusion, "_run_stage", run_stage)
    jax.clear_caches()
    yield calls
    jax.clear_caches()


def replace_products(monkeypatch, backend, dot):
    """Makes `dot` the only way to multiply, under that back end's name."""
    entry = Implementation(backend, lambda: dot, any_value_of("mode", "gemm"), backends=(backend,))
    monkeypatch.setattr(products, "PRODUCT", dataclasses.replace(products.PRODUCT, entries=[entry]))
