import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxrt


def round_trip(tree, like=None):
    source = jaxrt.StateSource(jaxrt.flatten_state(tree))
    return jaxrt.unflatten_state(tree if like is None else like, source)


def names(tree):
    return [name for name, _ in jaxrt.flatten_state(tree).tensors]


leaves = st.one_of(st.none(), st.booleans(), st.integers(), st.integers(0, 3).map(np.arange))
trees = st.recursive(
    leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text("abc", min_size=1), inner), max_leaves=12
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(trees)
def test_any_pytree_comes_back_with_the_same_leaves(tree):
    back = round_trip(tree)
    assert jax.tree.structure(back) == jax.tree.structure(tree)
    assert all(a is b for a, b in zip(jax.tree.leaves(back), jax.tree.leaves(tree), strict=True))


def test_names_join_attributes_keys_and_indices():
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    state = optax.adam(0.1).init({"w": jnp.ones(2)})
    assert names({"net": model, "opt": state}) == [
        *("net.layers.0.bias", "net.layers.0.kernel"),
        *("opt.0.count", "opt.0.mu.w", "opt.0.nu.w"),
    ]
    assert names(nnx.state(model)) == names(model)


def test_a_variable_that_two_objects_share_is_recorded_once_and_shared_again():
    first, second = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    second.kernel = first.kernel
    assert names([first, second]) == ["0.bias", "0.kernel", "1.bias"]
    a, b = round_trip([first, second])
    assert a.kernel is b.kernel and a.kernel is not first.kernel


def test_a_bound_linen_module_draws_the_same_numbers_afterwards():
    module, x = nn.Sequential([nn.Dense(8), nn.Dropout(0.5, deterministic=False)]), jnp.ones(3)
    variables = module.init(jax.random.key(0), x)
    bound = module.bind(variables, rngs={"dropout": jax.random.key(1)})
    assert_array_equal(round_trip(bound)(x), bound(x))


class Average:
    def __init__(self, total, count):
        self.total, self.count = total, count

    def flatten_state(self, prefix, sink):
        sink.push_tensor(prefix, "sum", self.total)
        sink.push_scalar(prefix, "n", self.count)

    def unflatten_state(self, prefix, source):
        return Average(source.take_tensor(prefix, "sum"), source.take_scalar(prefix, "n"))


class Halved(nnx.Module):
    def __init__(self, value):
        self.w = nnx.Param(jnp.full(2, value))

    def flatten_state(self, prefix, sink):
        sink.push_tensor(prefix, "half", self.w[...] / 2)

    def unflatten_state(self, prefix, source):
        self.w[...] = source.take_tensor(prefix, "half") * 2


def test_a_class_chooses_its_own_leaves_wherever_it_sits():
    def tree(value):
        return {"mean": Average(np.full(2, value), int(value) << 40), "net": nnx.Sequential(Halved(value))}

    like = tree(0.0)
    assert names(like) == ["net.layers.0.half", "mean.sum"]
    back = round_trip(tree(3.0), like)
    assert back["mean"].count == 3 << 40
    assert_array_equal(back["net"].layers[0].w[...], [3, 3])
    assert_array_equal(like["net"].layers[0].w[...], [0, 0])


def test_a_missing_or_misshapen_leaf_is_named():
    with pytest.raises(jaxrt.Error, match=r"'kernal'.*'kernel'"):
        round_trip({"kernel": np.ones(2)}, {"kernal": np.ones(2)})
    with pytest.raises(jaxrt.Error, match=r"'w' has shape \(2,\)"):
        round_trip({"w": np.ones(2)}, {"w": np.ones(3)})
    with pytest.raises(jaxrt.Error, match="push_scalar"):
        jaxrt.StateSink().push_tensor("", "step", 3)


def test_a_class_with_hooks_decides_its_own_shapes():
    class History:
        def __init__(self, frames):
            self.frames = frames

        def flatten_state(self, prefix, sink):
            sink.push_tensor(prefix, "frames", self.frames)

        def unflatten_state(self, prefix, source):
            return History(source.take_tensor(prefix, "frames"))

    assert_array_equal(round_trip(History(np.arange(3)), like=History(np.arange(0))).frames, [0, 1, 2])
