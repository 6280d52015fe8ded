"""An output layer and its cross-entropy are found however they are written."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.support.spellings import Writer, assert_keeps_its_meaning, found

CLASSES = 7


def taken(values, labels):
    return jnp.take_along_axis(values, labels[..., None], axis=-1)[..., 0]


def by_two_indices(logits, labels, arange=jnp.arange):
    rows = jax.nn.log_softmax(logits.reshape(-1, CLASSES))
    return -rows[arange(len(rows)), labels.ravel()]


def with_z_loss(logits, labels):
    log_total = jax.nn.logsumexp(logits, axis=-1)
    return log_total - taken(logits, labels) + 0.1 * log_total**2


def less_maximum(logits, labels):
    logits -= logits.max(-1, keepdims=True)
    return jnp.log(jnp.exp(logits).sum(-1)) - (logits * one_hot(labels)).sum(-1)


def labels_from_the_total(logits, labels):
    log_total = jax.nn.logsumexp(logits, axis=-1)
    return log_total - taken(logits, jnp.where(log_total > 3, labels, 0))


def one_hot(labels):
    return jax.nn.one_hot(labels, CLASSES)


LOSSES = {
    "optax": optax.softmax_cross_entropy_with_integer_labels,
    "optax, smoothed": lambda z, y: optax.softmax_cross_entropy(
        z, optax.smooth_labels(one_hot(y), 0.2)
    ),
    "log_softmax": lambda z, y: -taken(jax.nn.log_softmax(z), y),
    "optax, one-hot": lambda z, y: optax.softmax_cross_entropy(z, one_hot(y)),
    "summed at once": lambda z, y: -jnp.sum(one_hot(y) * jax.nn.log_softmax(z)),
    "by hand": lambda z, y: -taken(z - jnp.log(jnp.exp(z).sum(-1, keepdims=True)), y),
    "less logsumexp": lambda z, y: taken(z - jax.nn.logsumexp(z, -1, keepdims=True), y),
    "one-hot logits": lambda z, y: jax.nn.logsumexp(z, -1) - (z * one_hot(y)).sum(-1),
    "two indices": by_two_indices,
    "vmap": jax.vmap(jax.vmap(lambda z, y: -jax.nn.log_softmax(z)[y])),
    "z-loss": with_z_loss,
    "NumPy's row index": lambda z, y: by_two_indices(z, y, np.arange),
}
OTHERS = {
    "logits returned": lambda z, y: (LOSSES["optax"](z, y), z),
    "softmax along the rows": lambda z, y: taken(jax.nn.log_softmax(z, axis=1), y),
    "soft labels": lambda z, y: optax.softmax_cross_entropy(z, jax.nn.softmax(one_hot(y))),
    "another's total": lambda z, y: jax.nn.logsumexp(2 * z, -1) - taken(z, y),
    "added": lambda z, y: jax.nn.logsumexp(z, -1) + taken(z, y),
    "classes reversed": lambda z, y: LOSSES["optax"](z[..., ::-1], y),
    "maximum not put back": lambda z, y: (
        jnp.log(jnp.exp(z - z.max(-1, keepdims=True)).sum(-1)) - taken(z, y)
    ),
    "two labels a row": lambda z, y: jnp.take_along_axis(
        jax.nn.log_softmax(z), np.stack([y, y[::-1]], -1), axis=-1
    ),
    "summed over two sets of labels": lambda z, y: jnp.sum(
        one_hot(np.stack([y, y[::-1]])) * jax.nn.log_softmax(z)
    ),
    "a diagonal of the rows": lambda z, y: jax.nn.log_softmax(z[:, :2])[
        jnp.arange(2), jnp.arange(2), y[:, 0]
    ],
    "masked": lambda z, y: optax.softmax_cross_entropy(z, one_hot(y), where=z > -1),
    "smoothed and padded": lambda z, y: jnp.where(
        y[..., None] < 2, 0, optax.smooth_labels(one_hot(y), 0.2) * jax.nn.log_softmax(z)
    ).sum(-1),
    "maximum off one-hot logits": less_maximum,
    "labels from the total": labels_from_the_total,
    "repeated, then sliced": lambda z, y: taken(
        jax.nn.log_softmax(jnp.tile(z, (2, 1, 1))[1:]), y[[0, 1, 0]]
    ),
}


def write(seed, loss):
    w = Writer(seed)
    is_tied, has_bias, is_shifted = w.random.random(3) < 0.5
    step = w.pick(lambda z: z, lambda z: z / 3, lambda z: 2 * jnp.tanh(z / 2))
    params = {"table": w.normal(CLASSES, 4), "bias": w.normal(CLASSES)}
    # Some are no class. JAX counts a negative one from the end, and `one_hot` gives it no class.
    labels = w.random.integers(-1, CLASSES, (2, 7 - 2 * is_shifted))

    def function(params, x):
        logits = jnp.einsum("btf,cf->btc", x, params["table"]) if is_tied else x @ params["table"].T
        logits = step(logits + params["bias"] if has_bias else logits)
        return loss(logits[:, 1:-1] if is_shifted else logits, labels)

    return function, params, w.normal(2, 7, 4)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.sampled(4)
def test_any_spelling_is_found_and_keeps_its_meaning(name, seed):
    case = write(2 * list(LOSSES).index(name) + seed, LOSSES[name])
    assert found(*case) == ({"cross entropy": 1}, [])
    assert_keeps_its_meaning(*case)


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.sampled(2)
def test_one_changed_step_leaves_the_code_as_written(name):
    case = write(list(OTHERS).index(name), OTHERS[name])
    operations, misses = found(*case)
    assert operations == {"dense": 1} and {name for name, _ in misses} == {"softmax"}
    assert_keeps_its_meaning(*case)


def test_a_label_that_is_masked_out_may_be_anything():
    labels = np.array([[3, -100, 1, 99, 0, 2, 6]] * 2)

    def function(params, x):
        losses = LOSSES["optax"](x @ params, labels)
        return losses, jnp.where(labels % 100 < CLASSES, losses, 0) * (labels >= 0)

    case = Writer(0).normal(4, CLASSES), Writer(1).normal(2, 7, 4)
    assert found(function, *case) == ({"cross entropy": 1}, [])
    assert_keeps_its_meaning(function, *case)


def test_a_label_that_is_no_class_gets_the_gathers_own_fill():
    def function(params, x):
        values, labels = jax.nn.log_softmax(x @ params), np.array([[3], [-100], [99]])
        return jnp.take_along_axis(values, labels, axis=-1, mode="fill", fill_value=0.0)

    case = Writer(0).normal(4, CLASSES), Writer(1).normal(3, 4)
    assert found(function, *case) == ({"cross entropy": 1}, [])
    assert_keeps_its_meaning(function, *case)


def test_rows_may_be_shifted_after_the_log_softmax():
    labels = Writer(0).random.integers(CLASSES, size=(2, 4))

    def function(params, x):
        return taken(jax.nn.log_softmax(x @ params)[:, :-1], labels)

    case = Writer(0).normal(4, CLASSES), Writer(1).normal(2, 5, 4)
    assert found(function, *case) == ({"cross entropy": 1}, [])
    assert_keeps_its_meaning(function, *case)


def test_a_count_that_overflows_its_type_is_no_one_hot():
    def function(params, x):
        return (jax.nn.one_hot(np.uint8([1, 2]), 300) * jax.nn.log_softmax(x @ params)).sum(-1)

    assert found(function, Writer(0).normal(4, 300), Writer(1).normal(2, 4))[0] == {"dense": 1}


@pytest.mark.parametrize("mode", [None, "clip"])
@pytest.mark.parametrize("of_logits", [False, True])
@pytest.mark.sampled(1)
def test_an_index_that_is_no_class_gets_the_gathers_own_gradient(mode, of_logits):
    """By default JAX clips such an index, and drops its gradient."""

    def function(params, x, labels):
        logits, index = x @ params, (np.arange(3), labels)
        if of_logits:
            return jax.nn.logsumexp(logits, -1) - logits.at[index].get(mode=mode)
        return jax.nn.log_softmax(logits).at[index].get(mode=mode)

    case = Writer(0).normal(4, CLASSES), Writer(1).normal(3, 4), np.array([3, -100, 99])
    assert found(function, *case) == ({"cross entropy": 1}, [])
    assert_keeps_its_meaning(function, *case)


@pytest.mark.parametrize("stop", [jax.lax.stop_gradient, jnp.asarray], ids=["stopped", "not"])
@pytest.mark.thorough
def test_a_maximum_does_not_cancel_where_an_index_loses_its_gradient(stop):
    def function(params, x, labels):
        logits = x @ params
        logits -= stop(logits.max(-1, keepdims=True))
        return jnp.log(jnp.exp(logits).sum(-1)) - logits[np.arange(3), labels]

    case = Writer(0).normal(4, CLASSES), Writer(1).normal(3, 4), np.array([3, -100, 99])
    assert ("cross entropy" in found(function, *case)[0]) == (stop is not jnp.asarray)
    assert_keeps_its_meaning(function, *case)
