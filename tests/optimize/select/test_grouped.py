import jax.numpy as jnp
import pytest
from jax import lax

from jaxrt.optimize.select.grouped import convolve_groups
from tests.optimize.select.convolving import kinds_after, needs_kernels, normal

pytestmark = needs_kernels


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (lambda x, w: jnp.einsum("tgi,gih->tgh", x, w), "conv_general_dilated"),
        (lambda x, w: lax.dot_general(x, w, (([2], [0]), ([1], [2]))), "conv_general_dilated"),
        (lambda x, w: lax.dot_general(w, x, (([2], [2]), ([0], [1]))), "conv_general_dilated"),
        (lambda x, w: x @ w, "dot_general"),
    ],
)
def test_a_product_whose_groups_lie_inside_its_rows_is_a_convolution(model, kind):
    assert kinds_after(convolve_groups, model, normal(16, 16, 16), w=normal(16, 16, 16)[::-1] / 4) == [kind]
