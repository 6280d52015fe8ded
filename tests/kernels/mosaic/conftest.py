import jax
import pytest

PLACES = [
    pytest.param("interpreted", marks=[pytest.mark.cpu, pytest.mark.stands_in_for("hopper")]),
    pytest.param("gpu", marks=pytest.mark.hopper),
]


@pytest.fixture(params=PLACES)
def run(request):
    """`run(function, *args)`, with its kernels in the interpreter, and again on the GPU."""
    if request.param == "interpreted":
        request.getfixturevalue("interpret")
    return lambda function, *args: jax.device_get(jax.jit(function)(*args))
