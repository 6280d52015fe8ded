"""Decoding with a cache gives the results of a full pass."""

import jax
import numpy as np
import pytest

from fp16gemm import linen, nnx
from tests.layers.test_transformer import (
    KEY,
    LENGTH,
    LLAMA,
    SIZES,
    WIDTH,
    X,
    as_nnx,
    assert_close,
    seeded,
)
from tests.support import reference_blocks as reference
from tests.support.fixtures import on_cpu  # noqa: F401
from tests.support.stock_models import filled

pytestmark = pytest.mark.usefixtures("on_cpu")

PROMPT, LEFT_PADDED = 4, np.array([[1] * 7, [0, 0] + [1] * 5])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Transformer", LLAMA | {"num_layers": 2, "window": (3, 0)}),
        ("Transformer", {"num_layers": 2, "causal": True, "unroll": True}),
        ("TransformerBlock", LLAMA),
    ],
)
@pytest.mark.sampled(1)
def test_decoding_equals_the_full_pass(name, options):
    options = options | SIZES
    layer = getattr(linen, name)(**options, decode=True)
    variables = jax.eval_shape(layer.init, KEY, X)
    params = filled(variables["params"])
    full = reference.block if name == "TransformerBlock" else reference.transformer
    expected = jax.jit(lambda: full(params, X, LEFT_PADDED, **options))()

    @jax.jit
    def with_linen(cache, *args):
        return layer.apply({"params": params, **cache}, *args, mutable="cache")

    model = nnx.view(as_nnx(name, params, **options), decode=True, batch_size=2, max_length=LENGTH)
    with_nnx, cache = (
        nnx.jit(lambda model, *args: model(*args)),
        jax.jit(lambda: {"cache": layer.init(KEY, X)["cache"]})(),
    )
    steps = [(X[:, :PROMPT], LEFT_PADDED[:, :PROMPT])]
    steps += [(X[:, t : t + 1],) for t in range(PROMPT, LENGTH)]
    from_linen, from_nnx = [], []
    for args in steps:
        out, cache = with_linen(cache, *args)
        from_linen.append(out)
        from_nnx.append(with_nnx(model, *args))
    assert_close(np.concatenate(from_linen, 1), expected)
    assert_close(np.concatenate(from_nnx, 1), expected)

    assert np.isnan(with_nnx(model, X[:, :1])).all()
    with pytest.raises(ValueError, match="the cache is full"):
        model(X[:, :1])
    with pytest.raises(ValueError, match="decode=True needs a cache"):
        layer.apply({"params": params}, X, mutable="cache")


@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.sampled(1)
def test_ragged_prompts_need_no_left_padding(unroll):
    options = SIZES | LLAMA | {"num_layers": 2, "window": [(2, 0), None], "qk_norm": True}
    layer = linen.Transformer(**options, decode=True, unroll=unroll)
    params = seeded(layer)["params"]
    bias = np.float32(np.sin(np.arange(LENGTH)))
    expected = jax.jit(lambda: reference.transformer(params, X, bias=bias, **options))()
    cache = jax.jit(lambda: layer.init(KEY, X)["cache"])()

    @jax.jit
    def step(cache, x, lengths):
        variables = {"params": params, "cache": cache}
        y, state = layer.apply(variables, x, lengths=lengths, bias=bias, mutable="cache")
        return y, state["cache"]

    done = np.zeros(2, int)
    for lengths in [4, 1], [2, 2], [0, 3], [1, 1]:  # Padding runs past the first row's room.
        x = np.full((2, 4, WIDTH), np.nan, np.float32)
        for row, (start, n) in enumerate(zip(done, lengths, strict=True)):
            x[row, :n] = X[row, start : start + n]
        y, cache = step(cache, x, np.array(lengths))
        for row, (start, n) in enumerate(zip(done, lengths, strict=True)):
            np.testing.assert_allclose(y[row, :n], expected[row, start : start + n], atol=1e-4)
        done += lengths
    y, _ = step(cache, X[:, :4], np.array([1, 0]))
    assert np.isnan(y[0]).all() and np.isfinite(y[1]).all()


@pytest.mark.parametrize("x", [X[:0], X[:, :0]], ids=["no rows", "no tokens"])
def test_a_call_may_be_empty(x):
    layer = linen.TransformerBlock(**SIZES, causal=True, decode=True)
    variables = jax.eval_shape(layer.init, KEY, X[: len(x)])
    y, _ = jax.eval_shape(lambda own: layer.apply(own, x, mutable="cache"), variables)
    assert y.shape == x.shape
