"""Runs a function through the machine, on every instruction set, and compares it with XLA."""

import os
from unittest import mock

import jax
import numpy as np

from jaxrt import kernels
from jaxrt.graph import evaluate, trace
from jaxrt.optimize import Optimized, Target
from jaxrt.optimize.fuse import fuse

NATIVE = Target("cpu", native=True)
_RANDOM = np.random.default_rng(0)


def normal(*shape):
    return _RANDOM.standard_normal(shape).astype(np.float32)


def reseed():
    _RANDOM.bit_generator.state = np.random.default_rng(0).bit_generator.state


def graph_of(fn, inputs, weights):
    """`fn(*inputs, **weights)` as a graph."""
    return trace(lambda w, state, x: ({}, jax.tree.leaves(fn(*x, **w))), weights, {}, inputs)


def fused(graph, weights):
    """The fused graph, and it as a function of the inputs."""
    program = fuse(Optimized(graph), NATIVE)
    values = dict(weights)
    for name, recipe in program.recipes.items():
        values[name] = recipe.make(*(weights[source] for source in recipe.sources))
    return program.graph, lambda *inputs: evaluate(program.graph, values, {}, inputs)[1]


def kinds(graph):
    """The operations of a graph, but for those that carry booleans across a call."""
    return [op.kind for op in graph.operations if op.kind not in ("convert_element_type", "ne")]


def check(fn, *inputs, weights=None, leaves=("ffi_call",), expected=None, rtol=2e-5, atol=2e-5):
    """`leaves` are the operations that the result must have. XLA's results are `expected` by default."""
    weights = weights or {}
    graph = graph_of(fn, inputs, weights)
    expected = expected or jax.jit(lambda w, *x: evaluate(graph, w, {}, x)[1])(weights, *inputs)
    for instructions in kernels.instruction_sets():
        with mock.patch.dict(os.environ, JAXRT_KERNELS=instructions):
            result, run = fused(graph, weights)
            assert kinds(result) == list(leaves)
            for i, (got, want) in enumerate(zip(jax.jit(run)(*inputs), expected, strict=True)):
                where = f"output {i} on {instructions}"
                if want.dtype == np.float32:
                    np.testing.assert_allclose(got, want, rtol, atol, err_msg=where, strict=True)
                else:
                    np.testing.assert_array_equal(got, want, err_msg=where, strict=True)
