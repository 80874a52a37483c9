"""Lowers for a closed target, makes sure that XLA is left nothing, and compares the results with JAX's."""

import contextlib
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt import kernels
from jaxrt.graph import evaluate, trace
from jaxrt.graph.kinds import is_reshape
from jaxrt.optimize import Target, optimize
from jaxrt.runtime.compile import compiler
from jaxrt.tensor.keys import unwrap_key
from tests.environment import variables

CLOSED = Target("cpu", native=True, closed=True)


def calls(graph):
    """The kernel of each call of a graph, which must have no other work."""
    names = []
    for operation in graph.operations:
        if operation.kind == "ffi_call":
            names.append(dict(operation.params["attributes"])["kernel"])
        elif operation.kind == "bitcast_convert_type":
            assert operation.inputs[0].shape == operation.outputs[0].shape
        else:
            assert is_reshape(operation), operation
    return names


def lowered(fn, *inputs, **weights):
    """The closed graph of `fn(*inputs, **weights)`, and the values of its weights."""
    graph = trace(lambda w, _, x: ({}, jax.tree.leaves(fn(*x, **w))), weights, {}, inputs)
    optimized = optimize(graph, weights, CLOSED)

    def value(name):
        recipe = optimized.recipes.get(name)
        return recipe.make(*map(value, recipe.sources)) if recipe else weights[name]

    calls(optimized.graph)
    return optimized.graph, {name: value(name) for name in optimized.graph.weights}


def check(fn, *inputs, weights=None, reference=None, rtol=0, atol=0, everywhere=False):
    """Results must be equal unless a tolerance is given. `everywhere` tries each instruction set."""
    weights = weights or {}
    wanted = jax.tree.leaves((reference or jax.jit(fn))(*inputs, **weights))
    for instructions in kernels.instruction_sets() if everywhere else [kernels.instruction_set()]:
        with variables(JAXRT_KERNELS=instructions):
            graph, values = lowered(fn, *inputs, **weights)
            run = jax.jit(lambda w, x, graph=graph: evaluate(graph, w, {}, x)[1])
            found = run(values, list(map(unwrap_key, inputs)))
        for i, (got, want) in enumerate(zip(found, map(unwrap_key, wanted), strict=True)):
            where = f"output {i} on {instructions}"
            assert (got.shape, got.dtype) == (want.shape, want.dtype), where
            if jnp.issubdtype(want.dtype, jnp.inexact):
                got, want = (np.asarray(x, complex if x.dtype.kind == "c" else float) for x in (got, want))
                np.testing.assert_allclose(got, want, rtol, atol, err_msg=where)
            else:
                np.testing.assert_array_equal(got, want, err_msg=where)
    return graph


@contextlib.contextmanager
def closed_plans():
    """Live plans run closed graphs, which are collected."""
    graphs = []

    def closing(graph, weights, target, held):
        optimized = optimize(graph, weights, replace(target, closed=True), held)
        calls(optimized.graph)
        graphs.append(optimized.graph)
        return optimized

    with mock.patch.object(compiler, "optimize", closing), variables(JAXRT_CACHE="off"):
        yield graphs
