import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as stock_linen

import fp16gemm
from fp16gemm import explain, linen, matmul, nnx, use_backend, use_precision
from fp16gemm.runtime.card import H100, Card
from tests.support import stock_models
from tests.support.cards import RTX_4090, needs_hopper_jax, needs_nvrtc

X, W = np.ones((4, 8), np.float32), np.ones((8, 16), np.float32)
STAGES = "forward", "backward"


def test_rows_hold_the_gradients_and_print_as_a_table(pretend):
    pretend(Card("cpu"))

    def loss(x, w):
        with jax.named_scope("head"):
            return matmul(x, w, precision="true_fp16,weight_grad=fp32").sum()

    rows = explain(jax.grad(loss, (0, 1)), X, jax.ShapeDtypeStruct(W.shape, W.dtype))
    assert sorted(dataclasses.astuple(row)[:6] for row in rows) == [
        ("head", "forward", (1, 4, 16, 8), 1, "true_fp16", "emulate"),
        ("head", "input_grad", (1, 4, 8, 16), 1, "true_fp16", "emulate"),
        ("head", "weight_grad", (1, 8, 16, 4), 1, "fp32", "xla"),
    ]
    header, first, *_, summary = str(rows).splitlines()
    assert header == "path  GEMM         batch  M   N   K  times  mode       back end  why"
    assert first.startswith(
        "head  forward          1  4  16   8      1  true_fp16  emulate   set by"
    )
    assert summary == "GEMMs: 2 in true_fp16, 1 in fp32"


def test_why_names_the_setting(monkeypatch):
    def why(**options):
        return explain(matmul, X, W, **options)[0].why

    assert why().startswith("set by the default")
    monkeypatch.setenv("FP16GEMM_PRECISION", "bf16")
    assert why().startswith("set by FP16GEMM_PRECISION")
    with use_precision("tf32"), use_backend("emulate"):
        assert why() == "set by use_precision; asked for by name"
        assert why(precision="auto").startswith("set by the argument")


def test_an_old_cards_substitute_is_what_is_listed(pretend):
    pretend(Card("cuda", (6, 1)))
    with pytest.warns(RuntimeWarning, match="running fp32 instead"):
        (row,) = explain(matmul, X, W, precision="tf32x3")
    assert row.mode == "fp32" and "this GPU has 6.1" in row.why


def test_a_bypass_is_told_from_auto():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.MultiHeadDotProductAttention(2, name="ours")(x)
            return stock_linen.Dense(3, name="theirs")(x)

    params = jax.eval_shape(Model().init, jax.random.key(0), X)
    rows = explain(jax.grad(lambda p, x: Model().apply(p, x).sum(), (0, 1)), params, X)
    assert [row.path for row in rows if row.bypasses] == ["Model/theirs"] * 3
    assert [row.mode for row in rows if not row.bypasses] == ["auto"] * 18
    assert "BYPASS" in str(rows) and str(rows).endswith("18 in auto, 3 outside fp16gemm")


@pytest.mark.needs_mode("bf16", "tf32")
def test_attention_has_eighteen_gemms_in_their_modes():
    options = {"decode": False, "precision": "true_fp16,input_grad=bf16,weight_grad=tf32"}
    layer = nnx.eval_shape(lambda: nnx.MultiHeadAttention(2, 8, rngs=nnx.Rngs(0), **options))
    rows = explain(nnx.grad(lambda layer, x: layer(x).sum(), argnums=(0, 1)), layer, X)
    assert sorted((row.role, row.mode) for row in rows) == (
        [("forward", "true_fp16")] * 6
        + [("input_grad", "bf16")] * 8
        + [("weight_grad", "tf32")] * 4
    )


def test_explaining_changes_no_state():
    model = stock_models.nnx_transformer()
    before = jax.tree.leaves(model)
    rows = explain(model, stock_models.IDS)
    assert sum(row.count for row in rows if row.bypasses) == stock_models.MATMULS
    assert all(old is new for old, new in zip(before, jax.tree.leaves(model), strict=True))
    assert type(model) is stock_models.NnxTransformer


@needs_hopper_jax
def test_gemms_inside_fused_kernels_are_listed(pretend):
    pretend(H100)

    def loss(x, up, bias, down):
        x = fp16gemm.packed_attention(x, 1, precision="true_fp16")
        return fp16gemm.feed_forward(x, up, bias, down, precision="true_fp16").sum()

    args = [np.ones(shape, np.float16) for shape in [(1, 128, 192), (64, 256), (256,), (256, 64)]]
    rows = explain(jax.grad(loss, range(4)), *args)
    assert {(row.mode, row.backend) for row in rows} == {("true_fp16", "hopper")}
    assert sorted(row.role for row in rows) == (
        ["forward"] * 4 + ["input_grad"] * 6 + ["weight_grad"] * 2
    )


def test_only_float_products_count():
    rows = explain(lambda x: jnp.sin(x @ x.T), X.astype(np.int32))
    assert not rows and str(rows) == "no float matmul"


def test_an_operation_without_kernels_says_why(pretend):
    def why(x, precision="true_fp16"):
        (found,) = explain(lambda x: fp16gemm.dense(x, W, precision=precision), x).operations
        assert (found.name, found.stage, found.fused) == ("dense", "forward", False)
        return found.why

    rows = np.ones((128, 8), np.float16)
    pretend(Card("cpu"))
    assert "needs an NVIDIA GPU" in why(rows)
    pretend(RTX_4090)
    assert "cast it to float16" in why(np.float32(rows))
    assert "4 rows are too few" in why(rows[:4])
    assert "have kernels" in why(rows, "fp32")


@needs_hopper_jax
@needs_nvrtc
def test_a_stacks_operations_are_counted_with_their_families(pretend):
    pretend(H100)
    layer, x = linen.Transformer(3, 2, 128, precision="bf16", unroll=False), np.ones((2, 64, 128))
    params = jax.eval_shape(layer.init, jax.random.key(0), x)
    found = explain(jax.grad(lambda params: layer.apply(params, x).sum()), params)
    families = {"dense": "hopper", "attention": "hopper", "mlp": "hopper", "norm": "mma"}
    assert {(op.name, op.stage, op.count, op.backend) for op in found.operations} == {
        (name, stage, 3, family) for name, family in families.items() for stage in STAGES
    }
    assert found.backend == "hopper+mma"
    assert str(found).endswith("Operations: 18 of 18 fused\n\nFLOPs in fused kernels: 100%")


@needs_hopper_jax
def test_with_precision_names_its_rule_and_keeps_the_family(pretend):
    pretend(H100)
    layer = linen.Dense(64, precision="true_fp16", dtype=jnp.float16)
    params = jax.eval_shape(layer.init, jax.random.key(0), x := np.ones((128, 64)))
    (row,) = explain(fp16gemm.with_precision(layer.apply, {"Dense": "fp16_acc32"}), params, x)
    assert (row.mode, row.backend) == ("fp16_acc32", "hopper")
    assert row.why == "set by the rule 'Dense'; part of a fused operation"
