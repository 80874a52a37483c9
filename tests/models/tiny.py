"""Small reference models with seeded random weights. No bias is zero, and no norm is the identity."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxrt import models
from jaxrt.models.published.fill import abstract

LLAMA = models.LlamaConfig(
    vocabulary=64, width=32, depth=2, heads=4, key_heads=2, head_width=8, mlp_width=48, context=128
)
GPT2 = models.GPT2Config(vocabulary=64, width=32, depth=2, heads=4, mlp_width=48, context=128)
BERT = models.BertConfig(vocabulary=64, width=32, depth=2, heads=4, mlp_width=48, context=128)
RESNET = models.ResNetConfig(depths=(1, 2), width=8, classes=5)


def randomized(build, seed=0, dtype=jnp.float32):
    """`build(rngs=...)`, filled from NumPy: Flax's initializers would compile a program for each shape."""
    rng = np.random.default_rng(seed)
    graph, state = nnx.split(abstract(build))
    leaves = {}
    for path, leaf in nnx.to_flat_state(state):
        shape = leaf.get_value().shape
        if path[-1] in ("scale", "var"):
            value = rng.uniform(0.5, 1.5, shape)
        else:
            value = rng.normal(size=shape) * (np.prod(shape[:-1]) ** -0.5 if path[-1] == "kernel" else 0.3)
        leaves[path] = leaf.replace(jnp.asarray(np.asarray(value, dtype)))
    return nnx.merge(graph, nnx.from_flat_state(leaves))


def llama(seed=0, dtype=jnp.float32, **changes):
    return randomized(
        lambda rngs: models.Llama(dataclasses.replace(LLAMA, **changes), rngs=rngs), seed, dtype
    )


def gpt2(seed=0, dtype=jnp.float32, **changes):
    return randomized(lambda rngs: models.GPT2(dataclasses.replace(GPT2, **changes), rngs=rngs), seed, dtype)


def bert(seed=0, dtype=jnp.float32, **changes):
    return randomized(lambda rngs: models.Bert(dataclasses.replace(BERT, **changes), rngs=rngs), seed, dtype)


def resnet(seed=0, dtype=jnp.float32, **changes):
    config = dataclasses.replace(RESNET, **changes)
    return randomized(lambda rngs: models.ResNet(config, rngs=rngs), seed, dtype)


def gtcrn(seed=0):
    return randomized(lambda rngs: models.GTCRN(rngs=rngs), seed)
