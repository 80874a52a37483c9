"""The interface. `conformance.py` runs the standard's cases through it."""

import numpy as np
import pytest

import jaxrt
from jaxrt.onnx import backend
from tests.onnx.peer import ints, model, node, normal

WIDE = {"n": ints(2**40), "x": np.float64([1 + 2**-40])}
PROTO = model([node("Add", "n n", "sum"), node("Neg", "x", "minus")], WIDE, "sum minus")


def test_it_gives_the_declared_dtypes_in_order_and_by_name():
    prepared = backend.prepare(PROTO)
    for results in (prepared.run(WIDE), prepared.run(list(WIDE.values())), backend.run_model(PROTO, WIDE)):
        np.testing.assert_array_equal(results[0], 2 * WIDE["n"], strict=True)
        np.testing.assert_array_equal(results["minus"], -WIDE["x"], strict=True)
    with pytest.raises(jaxrt.InputError, match="takes the inputs"):
        prepared.run({"n": WIDE["n"]})


def test_one_node_runs_even_if_its_shape_depends_on_data():
    (found,) = backend.run_node(node("NonZero", "x"), [np.float32([0, 1, 1])])
    np.testing.assert_array_equal(found, ints(1, 2)[None], strict=True)


def test_it_says_what_it_supports():
    assert (backend.supports_device("CPU"), backend.supports_device("ABACUS")) == (True, False)
    assert backend.is_compatible(PROTO)
    assert not backend.is_compatible(model([node("Unheard", "x")], {"x": normal(1)}))
    with pytest.raises(jaxrt.Error, match="no device 'ABACUS'"):
        backend.prepare(PROTO, "ABACUS")
