import numpy as np
import pytest
from jax import lax

from jaxrt.optimize.select.phases import split_phases
from tests.optimize import passes
from tests.optimize.select.convolving import needs_kernels, normal

pytestmark = needs_kernels


def spreads_left(x, kernel, padding, steps, layouts=None):
    def model(x, kernel):
        return lax.conv_general_dilated(x, kernel, (1,) * len(steps), padding, steps, None, layouts)

    graph = passes.applied([split_phases], model, x, kernel=kernel).agrees().graph
    return [max(op.params["lhs_dilation"]) for op in graph.operations if "lhs_dilation" in op.params]


@pytest.mark.parametrize("seed", range(10))
def test_a_transposed_convolution_becomes_a_plain_one(seed):
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 3
    steps = [int(rng.integers(2, 4)), *rng.integers(1, 4, rank - 1).tolist()]
    taps = [step * int(rng.integers(1, 3)) for step in steps]
    padding = rng.integers(0, 8, (rank, 2)).tolist()
    space = "DHW"[:rank]
    if seed % 2:
        x, kernel, layouts = normal(2, 3, *[4] * rank), normal(5, 3, *taps), None
    else:
        x, kernel = normal(2, *[4] * rank, 3), normal(*taps, 3, 5)
        layouts = (f"N{space}C", f"{space}IO", f"N{space}C")
    assert spreads_left(x, kernel, padding, steps, layouts) == [1]


def test_a_kernel_that_would_need_zeros_is_left():
    assert spreads_left(normal(1, 3, 6), normal(2, 3, 3), [(1, 1)], [2]) == [2]
