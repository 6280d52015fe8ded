import jax
import pytest


@pytest.fixture
def on_cpu():
    """For tests of tracing rather than of a device. Their time is nearly all in compiling."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    jax.config.update("jax_disable_most_optimizations", before)
