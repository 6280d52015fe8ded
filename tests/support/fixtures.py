import jax
import pytest


@pytest.fixture
def on_cpu():
    """For tests of tracing rather than of a device."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield
