"""Small training steps that the tests of checkpoints and meshes share."""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState

import jaxrt

COLUMNS, ROWS = (None, "model"), ("model", None)


class Network(nnx.Module):
    """Has batch statistics and a random stream. If `split`, its matrices declare a `model` axis."""

    def __init__(self, seed=0, width=8, split=False):
        rngs, normal = nnx.Rngs(seed), nnx.initializers.normal(0.5)

        def linear(inputs, outputs, names, **options):
            kernel = nnx.with_partitioning(normal, names, eager_sharding=False) if split else normal
            return nnx.Linear(inputs, outputs, kernel_init=kernel, bias_init=normal, rngs=rngs, **options)

        self.up = linear(4, width, COLUMNS, use_bias=False)
        self.norm = nnx.BatchNorm(width, rngs=rngs)
        self.drop = nnx.Dropout(0.2, rngs=rngs)
        self.down = linear(width, 2, ROWS)

    def __call__(self, x, out_sharding=None):
        return self.down(self.drop(nnx.tanh(self.norm(self.up(x)))), out_sharding=out_sharding)


def nnx_step(model, optimizer, x, y, out_sharding=None):
    loss, gradients = nnx.value_and_grad(lambda model: ((model(x, out_sharding) - y) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss


def nnx_objects(trained=nnx.Param, **options):
    model = Network(**options)
    return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.01), wrt=trained)}


def nnx_plan(**options):
    return jaxrt.Plan(nnx_step, "f32[B,4]", "f32[B,2]", bind=nnx_objects(**options))


class LinenNetwork(nn.Module):
    split: bool = False

    @nn.compact
    def __call__(self, x):
        normal = nn.initializers.normal(0.5)
        kernel = nn.with_partitioning(normal, COLUMNS) if self.split else normal
        x = nn.Dense(8, use_bias=False, kernel_init=kernel)(x)
        x = nn.Dropout(0.2, deterministic=False)(nn.BatchNorm(use_running_average=False)(x))
        return nn.tanh(x).reshape(len(x), 2, 4).sum(-1)


class LinenState(TrainState):
    statistics: dict
    key: jax.Array


def linen_state(split=False):
    module = LinenNetwork(split)
    variables = jax.jit(module.init)(jax.random.key(0), batch(0)[0])
    return LinenState.create(
        apply_fn=module.apply,
        params=variables["params"],
        tx=optax.adam(0.01),
        statistics=variables["batch_stats"],
        key=jax.random.key(1),
    )


def linen_step(state, x, y):
    key, draw = jax.random.split(state.key)

    def loss(params):
        variables = {"params": params, "batch_stats": state.statistics}
        guess, written = state.apply_fn(variables, x, rngs={"dropout": draw}, mutable="batch_stats")
        return ((guess - y) ** 2).mean(), written["batch_stats"]

    (value, statistics), gradients = jax.value_and_grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=gradients, statistics=statistics, key=key), value


def batch(step, size=8):
    x = np.random.default_rng(step).standard_normal((size, 4), dtype=np.float32)
    return x, np.sin(x[:, :2] + x[:, 2:])


def train(session, until):
    """The loss of each step up to `until`."""
    return [float(session.run(*batch(step))) for step in range(session.turns, until)]


def bits(tensors):
    def data(leaf):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()

    return {name: data(leaf) for name, leaf in tensors.items()}
