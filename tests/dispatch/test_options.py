"""No kernel takes a call that has an option which it has never heard of."""

import dataclasses
import typing

import jax
import numpy as np
import pytest

from fp16gemm import Mode, Policy
from fp16gemm.dispatch import table as tables
from fp16gemm.dispatch.request import Request
from fp16gemm.dispatch.select import KernelTable, is_reference, select
from fp16gemm.kernels import specs
from fp16gemm.runtime.card import H100
from tests.support.cards import needs_hopper_jax, needs_nvrtc

pytestmark = [needs_hopper_jax, needs_nvrtc]
BF16 = np.dtype("bfloat16")
SQUARE = (128, 128)


def attention(queries, keys=128):
    spec = specs.AttentionSpec(Mode.BF16, Mode.BF16, heads=2, key_heads=2, scale=0.125)
    shape = specs.AttentionShape(1, queries, keys, 64, 64, BF16)
    return [specs.AttentionCall(spec, shape, specs.Masks())]


def linear(mode, *activation):
    return [specs.LinearCall(Policy(mode), BF16, 128, (SQUARE,), *activation)]


# For each table, calls among which every entry finds one that it takes.
CALLS = {
    "PRODUCT": [specs.ProductCall(mode) for mode in (Mode.BF16, Mode.TRUE_FP16, Mode.FP8)],
    "ATTENTION": attention(128),
    "CUDNN_FIRST": attention(128),
    "DECODING": attention(1, keys=256),
    "DENSE": linear("bf16"),
    "MLP": linear("bf16", "gelu"),
    "GATED_MLP": linear("bf16", "silu", True),
    "FP8_DENSE": linear("fp8"),
    "FP8_MLP": linear("fp8", "gelu"),
    "FP8_GATED_MLP": linear("fp8", "silu", True),
    "ROUNDED_MLP": linear("fp8", "gelu"),
    "ADAPTERS": [specs.LinearCall(Policy("bf16"), BF16, 2**14, ((128, 16), (16, 1024)))],
    "NORM": [
        specs.NormCall(
            specs.NormSpec("rms", 1e-6, 0.0, BF16),
            specs.NormInputs(jax.ShapeDtypeStruct(SQUARE, BF16)),
        )
    ],
    "ACTIVATION": [specs.ActivationCall("gelu", BF16, *SQUARE)],
    "ROPE": [specs.RopeCall(specs.RopeSpec(64), BF16, 64)],
    "CROSS_ENTROPY": [specs.LossCall(specs.LossSpec(), BF16)],
}
TABLES = [name for name, value in vars(tables).items() if isinstance(value, KernelTable)]


def with_new_option(value, setting):
    """`value` with one more field, and then with one in each of its own parts."""
    if dataclasses.is_dataclass(value) and not isinstance(value, Policy):
        field = "novelty", float, dataclasses.field(default=0.0)
        kind = dataclasses.make_dataclass("New", [field], bases=(type(value),), frozen=True)
        yield kind(**vars(value), novelty=setting)
        for name, part in vars(value).items():
            for new in with_new_option(part, setting):
                yield dataclasses.replace(value, **{name: new})
    elif isinstance(value, specs.Masks | specs.NormInputs):
        kind = typing.NamedTuple("New", [(name, object) for name in (*value._fields, "novelty")])
        kind._field_defaults = {**value._field_defaults, "novelty": None}
        yield kind(*value, jax.ShapeDtypeStruct((), BF16) if setting else None)


@pytest.mark.parametrize("name", TABLES)
def test_every_kernel_refuses_a_new_option_by_name_unless_it_is_at_its_default(name):
    table = getattr(tables, name)
    for entry in (entry for entry in table.entries if not is_reference(entry)):
        alone = dataclasses.replace(table, entries=[entry])
        call = next(own for own in CALLS[name] if select(alone, own, Request(), H100).is_fused)
        for unset, used in zip(with_new_option(call, 0.0), with_new_option(call, 5.0), strict=True):
            assert select(alone, unset, Request(), H100).implementation is entry
            refused = select(alone, used, Request(), H100)
            assert not refused.is_fused
            assert refused.reason == f"{entry.name}: it does not support novelty"


def test_a_value_that_a_kernel_does_not_list_goes_to_the_next():
    (call,) = linear("bf16", "mish")
    selection = select(tables.MLP, call, Request(), H100)
    assert not selection.is_fused
    assert set(selection.refusals.values()) == {"it does not support activation=mish"}
