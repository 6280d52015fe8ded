import pytest


@pytest.fixture(autouse=True)
def everything_on_cpu(on_cpu):
    """Matching is the same on every device."""
