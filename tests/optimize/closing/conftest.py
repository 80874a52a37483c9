import numpy as np
import pytest

from jaxrt import kernels


@pytest.fixture(autouse=True)
def rng():
    """Skips without the kernels, and gives each test the same random numbers in any order."""
    if not kernels.available("moves"):
        pytest.skip("the native kernels are off or not built")
    return np.random.default_rng(0)
