"""Each layer of these models has a primitive of its own, which so says where an operation belongs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxrt
from tests.models import tiny

SPEC = "f32[1,T,4]"


class Gate(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(4, 4, use_bias=False, rngs=rngs)

    def __call__(self, x):
        return jnp.sin(self.linear(jnp.cos(x)))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.gate = nnx.RMSNorm(4, rngs=rngs), Gate(rngs)
        self.conv = nnx.Conv(4, 4, 3, padding="CAUSAL", rngs=rngs)

    def __call__(self, x):
        return jnp.tanh(self.gate(self.conv(self.norm(jnp.exp(x)))))


class Network(nnx.Module):
    def __init__(self, transform):
        self.blocks, self.transform = nnx.List(Block(nnx.Rngs(seed)) for seed in range(2)), transform

    def __call__(self, x):
        x, apply = jnp.abs(x), self.transform(lambda block, x: block(x))
        for block in self.blocks:
            x = apply(block, x)
        return jnp.floor(x)


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x):
        return jnp.tanh(linen.Dense(4)(linen.BatchNorm(use_running_average=True)(jnp.exp(x))))


def layers(description, *primitives):
    """The layers of the operations of each primitive, which must all have the same."""
    (found,) = {tuple(op.layer for op in description.operations if op.primitive == p) for p in primitives}
    return list(found)


def both(plan):
    return plan.describe(T=8), plan.pulse("T", 1, capacity=16).describe()


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit, nnx.remat], ids=["plain", "jit", "remat"])
def test_an_operation_belongs_to_the_instance_that_it_ran_in(transform):
    for description in both(jaxrt.Plan(Network(transform), SPEC)):
        assert layers(description, "abs", "floor") == [""]
        assert layers(description, "exp", "tanh") == ["blocks.0", "blocks.1"]
        assert layers(description, "reduce_sum", "rsqrt") == ["blocks.0.norm", "blocks.1.norm"]
        assert layers(description, "sin", "cos") == ["blocks.0.gate", "blocks.1.gate"]
        sines = [op for op in description.operations if op.primitive == "sin"]
        assert all(op.source.endswith("(Gate.__call__)") for op in sines)


def test_a_delay_belongs_to_the_layer_that_needs_it():
    _, step = both(jaxrt.Plan(Network(lambda f: f), SPEC))
    assert set(layers(step, "concatenate")) == {"blocks.0.conv", "blocks.1.conv"}


def test_linen_layers_are_named_for_their_parameters():
    model = linen.Sequential([LinenBlock(), linen.jit(LinenBlock)()])
    variables = model.init(jax.random.key(0), jnp.ones((1, 2, 4)))
    for description in both(jaxrt.Plan(model.bind(variables), SPEC)):
        assert layers(description, "exp", "tanh") == ["params.layers_0", "params.layers_1"]
        assert layers(description, "rsqrt") == ["params.layers_0.BatchNorm_0", "params.layers_1.BatchNorm_0"]


def test_a_round_of_a_plain_loop_is_the_layer_of_the_weights_that_it_reads():
    window = np.ones((1, 1, 4), np.float32)

    def model(p, x):
        for layer in p["stack"]:
            x = jnp.tanh(jnp.exp(x) @ layer["w"] * window)
        return jnp.floor(x @ p["head"]["w"])

    p = {"stack": [{"w": jnp.eye(4)}, {"w": jnp.eye(4) * 2}], "head": {"w": jnp.eye(4) * 3}}
    for description in both(jaxrt.Plan(model, SPEC, bind={"p": p})):
        assert layers(description, "exp", "tanh") == ["p.stack.0", "p.stack.1"]
        assert layers(description, "floor") == ["p"]


def test_blocks_that_share_a_trace_keep_their_own_names_and_lines():
    for description in both(jaxrt.Plan(tiny.llama(depth=2), "i32[1,T]")):
        assert layers(description, "exp") == ["blocks.0.attention", "blocks.1.attention"]
        lines = {op.source.split()[-1] for op in description.operations if op.primitive == "exp"}
        assert lines == {"(Attention.__call__)"}


def test_what_runs_only_in_flax_has_the_line_that_called_it():
    def model(rnn, dropout, x):
        return rnn(x, initial_carry=jnp.zeros((1, 4))) if dropout is None else dropout(x)

    rnn = nnx.RNN(nnx.GRUCell(4, 4, rngs=nnx.Rngs(0)), rngs=False)
    _, step = both(jaxrt.Plan(model, SPEC, bind={"rnn": rnn, "dropout": None}))
    assert layers(step, "tanh") == ["rnn.cell"]
    assert all("test_layers.py" in op.source for op in step.operations if op.layer)
    plan = jaxrt.Plan(model, SPEC, bind={"rnn": None, "dropout": nnx.Dropout(0.5, rngs=nnx.Rngs(0))})
    assert layers(plan.describe(T=2), "select_n") == ["dropout"]
