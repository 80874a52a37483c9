"""Runs chosen passes alone on a function `fn(weights, *inputs)`, to compare with the function itself."""

import contextlib
import functools
from collections import Counter
from unittest import mock

import jax
import numpy as np
import pytest

from jaxrt import kernels
from jaxrt.graph import evaluate, prune, trace
from jaxrt.optimize import Optimized, Target, pipeline
from jaxrt.optimize.rewriter import Rewriter

needs_kernels = pytest.mark.skipif(
    not kernels.available("product"), reason="the kernels are not built, or off"
)


def normal(seed, *shapes, scale=1.0):
    rng = np.random.default_rng(seed)
    return [(rng.normal(size=shape) * scale).astype(np.float32) for shape in shapes]


_PHASES = ("REWRITES", "KERNELS", "FALLBACKS", "LOWERINGS", "FUSIONS")
PHASES = {name: getattr(pipeline, name) for name in _PHASES}
PASSES = [step for passes in PHASES.values() for step in passes]


def _watched(fired, step):
    def run(editor):
        made = [x for operation in editor.graph.operations for x in operation.outputs]
        step(editor)
        if any(map(editor.is_replaced, made)):
            fired.add(step.__name__)

    return run


@contextlib.contextmanager
def watching():
    """Collects the names of the passes that change the graph of a plan."""
    watched = functools.partial(_watched, fired := set())
    with mock.patch.multiple(pipeline, **{name: [*map(watched, passes)] for name, passes in PHASES.items()}):
        yield fired


class Rewritten:
    def __init__(self, passes, fn, weights, *inputs, platform="cpu", native=True, **options):
        self.fn, self.weights, self.inputs = fn, weights, inputs
        target = Target(platform, native, **options)
        graph = trace(lambda w, _, x: ({}, jax.tree.leaves(fn(w, *x))), weights, {}, inputs)
        program = Optimized(prune(graph))
        self.fired, self._last = set(), passes[-1].__name__
        for step in passes:
            _watched(self.fired, step)(editor := Rewriter(program, weights, target))
            program = editor.finish()
        self.graph, self.recipes = program.graph, program.recipes
        self.kinds = Counter(operation.kind for operation in self.graph.operations)
        self._run = jax.jit(lambda values, *x: evaluate(self.graph, values, {}, x)[1])
        self._reference = jax.jit(fn)

    def derived(self, weights=None):
        def value(name):
            recipe = self.recipes.get(name)
            return recipe.make(*map(value, recipe.sources)) if recipe else (weights or self.weights)[name]

        return {name: value(name) for name in self.graph.weights}

    def __call__(self, *inputs, weights=None):
        return self._run(self.derived(weights), *(inputs or self.inputs))

    def check(self, *inputs, **options):
        """The last pass has changed the graph, and not its results."""
        assert self._last in self.fired
        return self.agrees(*inputs, **options)

    def agrees(self, *inputs, weights=None, tolerance=2e-5):
        wanted = self._reference(weights or self.weights, *(inputs or self.inputs))
        assert_close(self(*inputs, weights=weights), wanted, tolerance)
        return self

    def check_lanes(self, *inputs, axes=0):
        """As a pool runs it: mapped over the inputs, and not the weights."""
        assert self.fired
        values = self.derived()
        found = jax.jit(jax.vmap(lambda *x: self._run(values, *x), axes))(*inputs)
        assert_close(found, jax.jit(jax.vmap(lambda *x: self.fn(self.weights, *x), axes))(*inputs), 2e-5)


def applied(passes, fn, *inputs, target=None, **weights):
    """The same for `fn(*inputs, **weights)`."""
    return Rewritten(passes, lambda w, *x: fn(*x, **w), weights, *inputs, **target or {})


def assert_close(found, wanted, tolerance):
    """NaN and infinity must be in the same places."""
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)
