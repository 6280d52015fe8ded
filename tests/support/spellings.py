"""Writes one formula in random layouts, and holds a wrapped function to the plain one."""

import collections
import math

import jax
import jax.numpy as jnp
import numpy as np

from fp16gemm import explain, with_precision


class Writer:
    """Makes the random choices of one spelling, and the arrays that it takes."""

    def __init__(self, seed):
        self.seed, self.random = seed, np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def shuffled(self, letters):
        return "".join(self.random.permutation(list(letters)))

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def array(self, letters, sizes):
        return self.normal(*(sizes[letter] for letter in letters))

    def detour(self):
        """A function that changes nothing, in a few steps."""

        def there_and_back(x):
            return x.T.copy().T

        def flattened(x):
            return x.reshape(math.prod(x.shape[:2]), *x.shape[2:])[None].reshape(x.shape)

        return self.pick(lambda x: x, there_and_back, flattened, jax.jit(lambda x: x))


def placed(x, letters, wanted):
    """`x`, whose axes are `letters`, ready to broadcast against the axes `wanted`."""
    x = jnp.transpose(x, [letters.index(letter) for letter in wanted if letter in letters])
    return jnp.expand_dims(x, [i for i, letter in enumerate(wanted) if letter not in letters])


def found(function, *args, **options):
    """How many of each operation `with_precision` finds, and its reason for each miss."""
    explanation = explain(with_precision(function, "fp32", **options), *args)
    counts = collections.Counter()
    for operation in explanation.forward_operations:
        counts[operation.name] += operation.count
    return dict(counts), [(miss.name, miss.why) for miss in explanation.misses]


def value_and_grads(function, params, *rest):
    """The result, and the gradient of a fixed random weighting of it."""

    def both(params, *rest):
        out, pull = jax.vjp(lambda params: function(params, *rest), params)
        weights = jax.tree.map(lambda x: Writer(0).normal(*x.shape).astype(x.dtype), out)
        return out, pull(weights)

    # Fused, XLA computes a value twice with other roundings, and a maximum's gradient gets NaN.
    return jax.jit(both, compiler_options={"xla_disable_hlo_passes": "fusion"})(params, *rest)


def assert_keeps_its_meaning(function, params, *rest, tolerance=1e-4):
    expected = value_and_grads(function, params, *rest)
    got = value_and_grads(with_precision(function, "fp32"), params, *rest)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, expected)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.float64(ours), np.float64(theirs)
        finite = theirs[np.isfinite(theirs)]
        limit = tolerance * max(np.abs(finite).max(), 0.1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=limit)
