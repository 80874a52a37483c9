"""Runs a function through the machine, on every instruction set, and compares it with XLA."""

from collections import OrderedDict

import jax
import numpy as np

from jaxrt import kernels
from jaxrt.optimize.machine.fusion import fuse
from tests.environment import variables
from tests.optimize.passes import applied

_RANDOM = np.random.default_rng(0)


def normal(*shape):
    return _RANDOM.standard_normal(shape).astype(np.float32)


def reseed():
    _RANDOM.bit_generator.state = np.random.default_rng(0).bit_generator.state


def kinds(graph):
    """The operations of a graph, but for those that carry booleans across a call."""
    return [op.kind for op in graph.operations if op.kind not in ("convert_element_type", "ne")]


def check(fn, *inputs, weights=None, leaves=("ffi_call",), expected=None, rtol=2e-5, atol=2e-5):
    """`leaves` are the operations that the result must have. XLA's results are `expected` by default."""
    weights = weights or {}
    expected = expected or jax.tree.leaves(jax.jit(lambda w, *x: fn(*x, **w))(OrderedDict(weights), *inputs))
    for instructions in kernels.instruction_sets():
        with variables(JAXRT_KERNELS=instructions):
            result = applied([fuse], fn, *inputs, **weights)
            assert kinds(result.graph) == list(leaves)
            for i, (got, want) in enumerate(zip(result(), expected, strict=True)):
                where = f"output {i} on {instructions}"
                if want.dtype.kind == "f":
                    np.testing.assert_allclose(got, want, rtol, atol, err_msg=where, strict=True)
                else:
                    np.testing.assert_array_equal(got, want, err_msg=where, strict=True)
