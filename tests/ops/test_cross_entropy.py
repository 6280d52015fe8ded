import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fp16gemm import explain, linear_cross_entropy, use_backend
from fp16gemm.ops import cross_entropy
from tests.support.families import MMA, MMA_ON_CPU, REFERENCE, on
from tests.support.oracle import TOLERANCE, assert_close, normal
from tests.support.swamping import EXACT, SWAMP, SWAMPED


def reference(x, kernel, labels, bias, soft_cap=None, label_smoothing=0.0, z_loss=0.0):
    logits = jnp.matmul(x, kernel, precision="highest") + (0 if bias is None else bias)
    if soft_cap:
        logits = soft_cap * jnp.tanh(logits / soft_cap)
    if label_smoothing:
        targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), label_smoothing)
        losses = optax.softmax_cross_entropy(logits, targets)
    else:
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return jnp.where(labels >= 0, losses + z_loss * jax.nn.logsumexp(logits, axis=-1) ** 2, 0)


def hold_at_most(monkeypatch, logits):
    monkeypatch.setattr(cross_entropy, "_MOST_WIDE_LOGITS", logits)
    monkeypatch.setattr(cross_entropy, "_MOST_NARROW_LOGITS", logits)


@pytest.fixture
def any_gemm(family):
    """The family has the softmax, and the projection goes where it would for a user."""
    with use_backend(None):
        yield


def both_passes(function, **options):
    """Of `(x, kernel, labels, bias)`, with another cotangent for each row."""

    def both(x, kernel, labels, bias):
        out, pull = jax.vjp(lambda x, w, b: function(x, w, labels, b, **options), x, kernel, bias)
        return out, pull(1.0 + labels % 5)

    return both


def random_masks(seed, rows, classes):
    """Labels that leave out some rows, and a bias that rules out stray classes and a long run."""
    random = np.random.default_rng(seed)
    is_out = random.random(classes) < random.choice([0, 0.3, 0.95])
    start, end = [(0, classes // 2), (classes // 3, classes), np.sort(random.choice(classes, 2))][
        seed % 3
    ]
    is_out[start:end] = True
    is_out[(start - 1) % classes] = False
    lows = [-np.inf, -1e9, np.finfo(np.float32).min, -1e4]
    low = random.choice(lows, classes if seed % 5 == 4 else 1) if seed > 3 else lows[seed]
    labels = random.choice(np.flatnonzero(~is_out), rows)
    labels[1:][random.random(rows - 1) < random.choice([0, 0.5, 0.9])] = -100
    return labels, np.float32(np.where(is_out, low, random.normal(size=classes)))


@on(REFERENCE, MMA_ON_CPU, MMA)
@pytest.mark.usefixtures("any_gemm")
@pytest.mark.parametrize(
    ("rows", "classes", "pieces", "precision"),
    [
        (131, 1100, 4, "fp16_acc32"),
        (9, 8501, 1, "fp32"),
        (22, 77, 1, "fp16_acc32"),
        (9, 1024, 4, "fp32"),
    ],
)
@pytest.mark.sampled(2)
def test_it_equals_optax_under_random_masks(family, monkeypatch, rows, classes, pieces, precision):
    hold_at_most(monkeypatch, -(-rows * classes // pieces))
    x, kernel = normal(0, rows, 8), normal(1, 8, classes) / 3
    ours = jax.jit(both_passes(linear_cross_entropy, precision=precision))
    theirs = jax.jit(both_passes(reference))
    for seed in range(10):
        args = x, kernel, *random_masks(seed, rows, classes)
        found = ours(*args)
        assert_close(found, theirs(*args), 4 * TOLERANCE[precision])
        assert not np.asarray(found[1][2])[args[3] < -1e3].any()
    family.assert_runs(ours, *args)
    assert ("scan" in str(jax.make_jaxpr(ours)(*args))) == (pieces > 1)


def test_classes_that_a_large_finite_bias_rules_out_leave_finite_gradients():
    args = normal(0, 1100, 8), normal(1, 8, 4096) / 3, np.arange(1100)
    bias = np.float32(np.where(np.arange(4096) < 2000, 0, -1e9))
    found = jax.jit(both_passes(linear_cross_entropy, precision="fp16_acc32"))(*args, bias)
    assert_close(found, jax.jit(both_passes(reference))(*args, bias), 2e-3)


@on(REFERENCE, MMA_ON_CPU, MMA)
@pytest.mark.usefixtures("any_gemm")
@pytest.mark.parametrize(
    ("pieces", "use_bias", "options"),
    [
        (2, True, {"soft_cap": 2.0, "label_smoothing": 0.2, "z_loss": 0.1}),
        (1, False, {"soft_cap": 3}),
        (1, False, {"label_smoothing": 0.1}),
    ],
)
@pytest.mark.sampled(1)
def test_options(family, monkeypatch, pieces, use_bias, options):
    hold_at_most(monkeypatch, 5 * 600 // pieces)
    bias = normal(2, 599) + 1 if use_bias else None
    args = normal(0, 5, 8), normal(1, 8, 599) + 0.5, np.array([0, 598, -1, 320, 319]), bias
    found = family.run(both_passes(linear_cross_entropy, precision="fp32", **options), *args)
    assert_close(found, jax.jit(both_passes(reference, **options))(*args), 1e-5)


@pytest.mark.mma
def test_more_logits_than_32_bits_can_count(monkeypatch):
    rows, classes = 2**16 + 128, 2**15
    if jax.local_devices()[0].memory_stats()["bytes_limit"] < 40 * 2**30:
        pytest.skip("needs a card with room for 4 GiB of logits beside the other workers")
    hold_at_most(monkeypatch, rows * classes)
    x, kernel, labels = normal(0, rows, 64), normal(1, 64, classes) / 8, np.arange(rows) % classes
    ours = jax.jit(both_passes(linear_cross_entropy, precision="fp16_acc32"))
    losses, (x_grad, *_) = jax.device_get(ours(x, kernel, labels, None))
    expected, (grad, *_) = jax.jit(both_passes(reference))(x[-64:], kernel, labels[-64:], None)
    assert_close((losses[-64:], x_grad[-64:]), (expected, grad), 2e-3)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("true_fp16", 4e-3)])
@pytest.mark.parametrize(
    ("classes", "in_pieces", "use_bias"), [(5, False, True), (300, False, False), (777, True, True)]
)
def test_losses_and_gradients(precision, tolerance, classes, in_pieces, use_bias, monkeypatch):
    if in_pieces:
        hold_at_most(monkeypatch, 1)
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


@pytest.mark.parametrize(
    "option",
    [{"soft_cap": 0}, {"label_smoothing": 1.5}, {"z_loss": -1.0}, {"z_loss": np.ones(2)}],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(option))} must be"):
        linear_cross_entropy(np.ones((2, 4)), np.ones((4, 9)), np.zeros(2, int), **option)
