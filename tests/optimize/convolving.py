"""Layers, and a checker, for the tests of the passes over convolutions."""

import jax
import numpy as np
import pytest
from jax import lax

from jaxrt import kernels
from jaxrt.graph import evaluate
from jaxrt.optimize import Optimized
from jaxrt.optimize.editor import Editor
from tests.optimize.fuse.checks import NATIVE, graph_of, normal

needs_kernels = pytest.mark.skipif(not kernels.available("convolution"), reason="the kernels are not in use")


def conv(x, kernel, stride=1, groups=1, spread=1):
    space = "DHW"[-(x.ndim - 2) :]
    layouts = (f"N{space}C", f"{space}IO", f"N{space}C")
    padding = [(taps // 2, taps // 2) for taps in kernel.shape[:-2]]
    strides, spreads = [stride] * len(space), [spread] * len(space)
    return lax.conv_general_dilated(x, kernel, strides, padding, spreads, None, layouts, groups)


def norm(x, mean, variance, scale, shift):
    return (x - mean) * (lax.rsqrt(variance + 1e-5) * scale) + shift


def norm_weights(channels):
    mean, root, scale, shift = normal(4, channels)
    return {"mean": mean, "variance": root**2 + 0.5, "scale": scale, "shift": shift}


def kinds_after(rewrite, fn, *inputs, target=NATIVE, **weights):
    """Checks that a pass keeps the results of `fn(*inputs, **weights)`, and returns the work that is left."""
    graph = graph_of(fn, inputs, weights)
    editor = Editor(Optimized(graph), weights, target)
    rewrite(editor)
    program = editor.finish()

    def derive(name):
        if name not in program.recipes:
            return weights[name]
        recipe = program.recipes[name]
        derived = recipe.make(*map(derive, recipe.sources))
        if recipe.restore:
            np.testing.assert_array_equal(recipe.restore(derived), derive(*recipe.sources), strict=True)
        return derived

    values = weights | {name: derive(name) for name in program.graph.weights}
    got, expected = (
        jax.jit(lambda w, x, g=g: evaluate(g, w, {}, x)[1])(values, inputs) for g in (program.graph, graph)
    )
    for a, b in zip(got, expected, strict=True):
        size = np.abs(b, where=np.isfinite(b), out=np.zeros_like(b)).max()
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-5 * size, strict=True)
    moves = ("broadcast_in_dim", "reshape", "transpose", "convert_element_type")
    return [operation.kind for operation in program.graph.operations if operation.kind not in moves]
