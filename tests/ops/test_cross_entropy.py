import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fp16gemm import explain, linear_cross_entropy
from fp16gemm.ops import cross_entropy
from tests.support.oracle import assert_close, normal
from tests.support.swamping import EXACT, SWAMP, SWAMPED


def reference(x, kernel, labels, bias):
    logits = jnp.matmul(x, kernel, precision="highest") + (0 if bias is None else bias)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return jnp.where(labels >= 0, losses, 0)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("true_fp16", 4e-3)])
@pytest.mark.parametrize(
    ("classes", "in_pieces", "use_bias"), [(5, False, True), (300, False, False), (777, True, True)]
)
def test_losses_and_gradients(precision, tolerance, classes, in_pieces, use_bias, monkeypatch):
    if in_pieces:
        monkeypatch.setattr(cross_entropy, "_MOST_WIDE_LOGITS", 1)
        monkeypatch.setattr(cross_entropy, "_MOST_NARROW_LOGITS", 1)
    labels = np.array([[0, classes - 1, -1], [classes // 2, -100, 3]])
    args = normal(0, 2, 3, 8), normal(1, 8, classes) / 3, normal(2, classes) if use_bias else None

    def results(function, **options):
        def both(*args):
            out, pull = jax.vjp(lambda x, w, b: function(x, w, labels, b, **options), *args)
            return out, pull(jnp.arange(1.0, 7).reshape(2, 3))

        return jax.jit(both)(*args)

    found = results(linear_cross_entropy, precision=precision)
    assert found[0].dtype == jnp.float32 and not found[0][labels < 0].any()
    assert_close(found, results(reference), tolerance)


@pytest.mark.parametrize(("mode", "expected"), [("true_fp16", SWAMPED), ("fp32", EXACT)])
def test_the_projection_runs_in_the_mode(mode, expected):
    kernel = np.stack([0 * SWAMP, 0 * SWAMP + 1], axis=1)
    assert linear_cross_entropy(SWAMP, kernel, 0, precision=mode) == expected


@pytest.mark.needs_mode("tf32")
def test_the_gradients_run_in_theirs():
    def loss(x, kernel):
        policy = "true_fp16,input_grad=fp16_acc32,weight_grad=tf32"
        return linear_cross_entropy(x, kernel, np.zeros(3, int), precision=policy).sum()

    rows = explain(jax.grad(loss, (0, 1)), np.ones((3, 8)), np.ones((8, 5)))
    by_depth = {row.shape[3]: row.mode for row in rows}
    assert by_depth == {8: "true_fp16", 5: "fp16_acc32", 3: "tf32"}


@pytest.mark.parametrize("precision", ["fp32", "fp16_acc32"])
def test_it_never_holds_all_the_logits_in_fp32(precision):
    rows, classes = 4096, 30522

    def loss(x, kernel, labels):
        return linear_cross_entropy(x, kernel, labels, precision=precision).sum()

    args = np.zeros((rows, 16), "f"), np.zeros((16, classes), "f"), np.zeros(rows, "i")
    memory = jax.jit(jax.grad(loss, (0, 1))).lower(*args).compile().memory_analysis()
    # On a GPU, the 16-bit logits and their gradient may be whole at once.
    limit = 1.1 if jax.default_backend() == "gpu" else 0.5
    assert memory.temp_size_in_bytes < limit * 4 * rows * classes


@pytest.mark.parametrize("trained", [(0,), (1,), (0, 1)], ids=["x", "kernel", "both"])
def test_many_logits_cost_no_gradient_of_a_frozen_operand(monkeypatch, trained):
    monkeypatch.setattr(cross_entropy, "_MANY_LOGITS", 1)
    args, labels = (normal(0, 5, 8), normal(1, 8, 300)), np.array([0, 299, -1, 7, 3])
    ours = jax.grad(lambda *a: linear_cross_entropy(*a, labels, precision="fp32").sum(), trained)
    theirs = jax.grad(lambda *a: reference(*a, labels, None).sum(), trained)
    assert_close(jax.jit(ours)(*args), theirs(*args), 1e-5)
    assert len(explain(ours, *args)) == 1 + len(trained)


def test_a_label_that_is_no_class_gives_nan():
    losses = linear_cross_entropy(np.ones((2, 4)), np.ones((4, 300)), np.array([299, 300]))
    np.testing.assert_allclose(losses, [np.log(300), np.nan], rtol=1e-6)


@pytest.mark.parametrize(
    ("kernel", "labels", "message"),
    [
        (np.ones((9, 4)), np.zeros(2, int), "pass its transpose"),
        (np.ones((4, 9)), np.zeros(2), "labels must hold the classes' numbers"),
        (np.ones((4, 9)), np.zeros((2, 1), int), r"labels must be \(2,\)"),
    ],
)
def test_bad_input_is_named(kernel, labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        linear_cross_entropy(np.ones((2, 4)), kernel, labels)
