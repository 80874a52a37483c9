import cProfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from numpy.testing import assert_allclose

import jaxrt
from tests.runtime.subjects import attend, sequence, smooth

RNGS, BIAS = nnx.Rngs(0), nnx.initializers.normal(1)


def conv(kind, size, stride, padding):
    return kind(3, 3, (size,), (stride,), padding=padding, bias_init=BIAS, rngs=RNGS)


def both_ways(x):
    def step(h, frame):
        h = jnp.tanh(h + frame + 0.3)
        return h, h

    xs = x.swapaxes(0, 1)
    return lax.scan(step, xs[0], xs), lax.scan(step, xs[-1], xs, reverse=True)


def halving(x):
    return lax.while_loop(lambda y: jnp.abs(y).sum() > 1, lambda y: y / 2, x + 1)


def doublings(x):
    def step(total, frame):
        return total + lax.while_loop(lambda y: y < 9, lambda y: 2 * y, frame), None

    return lax.scan(step, 0.0, jnp.abs(x[0, :, 0]), reverse=True)[0]


# Each adds or takes a logarithm first where it can, so that padding is not zero, or is NaN.
MODELS = {
    "statistics": lambda x: (
        (x + 1).mean((0, 1)),
        (x + 1).var(1, ddof=-1),
        jnp.log(x * x).prod(1),
        x.shape[1],
    ),
    "extremes": lambda x: ((-x * x - 1).argmax(1), (x * x + 1).min(1), (x != 0).all(), (x == 0).any()),
    "attention": lambda x: (attend(x + 1), jax.nn.dot_product_attention(*[x[:, :, None] / x.sum()] * 3)),
    "running": lambda x: (smooth(x), lax.cumsum(x + 1, 1, reverse=True), lax.cummax(-x * x, 1, reverse=True)),
    "convolutions": nnx.Sequential(
        *(conv(nnx.Conv, 3, 1, "SAME"), conv(nnx.Conv, 4, 2, "SAME")),
        *(conv(nnx.ConvTranspose, 4, 2, "SAME"), conv(nnx.Conv, 2, 1, "CAUSAL")),
    ),
    "pools": lambda x: (
        nnx.max_pool(-x * x - 1, (3,), (2,), "SAME"),
        nnx.avg_pool(x + 1, (3,), (1,), "SAME", count_include_pad=False),
    ),
    "slices": lambda x: (x[:, -1], x[:, ::-1], x[:, 1::2], x[:, x.shape[1] // 2 :], jnp.roll(x, 2, 1)),
    "joins": lambda x: (
        jnp.concatenate([x, x + 1, x[:, :1]], 1),
        jnp.tile(x, (2, 2, 1)),
        jnp.repeat(x, 2, 1),
    ),
    "pads": lambda x: (
        jnp.pad(x + 1, ((0, 1), (2, 3), (0, 0))),
        jnp.pad(x, ((0, 0), (1, 2), (0, 0)), "edge"),
    ),
    "reshapes": lambda x: (jnp.cumsum(x.reshape(-1) + 1), (x.reshape(-1, 3) + 1).reshape(3, x.shape[0], -1)),
    "indices": lambda x: (
        jnp.take(x, jnp.array([0, 5, 20]), 1, fill_value=7),
        jnp.take(x, jnp.array([0, 5, 20]), 1, mode="clip"),
        jnp.take_along_axis(x, jnp.argsort(x, 1), 1),
        lax.dynamic_slice_in_dim(x, 6, 1, 1),
    ),
    "writes": lambda x: (
        x.at[:, -1].set(2.0),
        jnp.zeros(4).at[(x[..., 0] > 0).astype(int)].add(1),
        jnp.ones((x.shape[0], 12, 3)).at[:, 1 : x.shape[1] + 1].set(x),
        lax.dynamic_update_slice(jnp.ones((4, 12, 3)), x, (9, 9, 0)),
    ),
    "order": lambda x: (jnp.sort(x + 1, 1), lax.top_k(-(x[..., 0] ** 2), 1)),
    "recurrence": both_ways,
    "control": lambda x: (halving(x), lax.cond((x + 1).mean() > 1, jnp.sin, lambda y: y - y.mean(), x)),
    "numpy tables": lambda x: (
        jnp.where(np.tri(x.shape[1], dtype=bool), x @ x.mT / np.sqrt(x.shape[1]), -1e9).max(1),
        x[:, -1] * np.linspace(0, 1, len(x))[:, None],
    ),
    "concrete loop": lambda x: lax.scan(lambda h, f: (h + f / int(x.shape[1]), h), x[:, 0], x.swapaxes(0, 1)),
    "loops-in-a-scan": doublings,
    "pool-gradient": jax.grad(lambda x: jnp.exp(nnx.max_pool(-x * x, (3,), (2,), "SAME")).sum()),
    "keys": lambda x: jax.vmap(jax.random.normal)(jax.random.split(jax.random.key(1), x.shape[:2]).ravel()),
    "random": lambda x: x + jax.random.normal(jax.random.key(1), x.shape),
}


@pytest.mark.parametrize("name", MODELS)
def test_padding_changes_no_result(name):
    model = MODELS[name]
    plan = jaxrt.Plan(model, "f32[B,T,3]", buckets={"B": [3], "T": [9]})
    for batch, length in [(2, 4), (3, 7)] if " " in name else [(1, 1), (2, 4), (3, 7)]:
        x = jnp.asarray(sequence(length, length, batch))
        got, want = jax.tree.leaves(plan.run(x)), jax.tree.leaves(jax.jit(lambda x: model(x))(x))
        for a, b in zip(got, want, strict=True):
            assert_allclose(a, b, rtol=1e-4, atol=1e-5, strict=True)
    assert plan.compilations == 1


@pytest.mark.slow
def test_a_training_step_learns_from_real_rows_only():
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda m: (m(x) ** 3).mean())(model)
        optimizer.update(model, grads)
        return loss

    layers = conv(nnx.Conv, 3, 1, "SAME"), nnx.BatchNorm(3, rngs=RNGS), nnx.Dropout(0.2, rngs=RNGS)
    model = nnx.Sequential(*layers)
    bind = {"model": model, "optimizer": nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)}
    session = jaxrt.Plan(step, "f32[2,T,3]", bind=bind, buckets={"T": [8]}).session()
    for length in (5, 5, 7):
        x = sequence(length, batch=2)
        assert_allclose(session.run(x), nnx.jit(step)(*bind.values(), x), atol=1e-5)


def test_sizes_too_small_for_the_shared_program_get_their_own():
    def model(x):
        return x * 2 if x.shape[0] == 1 else jnp.pad(x, 2, "reflect")

    plan = jaxrt.Plan(model, "f32[T]", buckets={"T": [16]})
    for length in (1, 3, 9, 12):
        x = np.arange(length, dtype=np.float32) + 1
        assert_allclose(plan.run(x), model(x))
    assert plan.compilations == 3
    with pytest.raises(jaxrt.InputError, match="T=17 is above its largest bucket, 16"):
        plan.run(np.ones(17))


def test_a_branch_on_the_size_is_followed():
    def model(x):
        return x * 2 if x.shape[0] % 4 == 1 else x - x.mean()

    plan = jaxrt.Plan(model, "f32[T]", buckets={"T": [8]})
    for length in range(8, 0, -1):
        x = np.arange(length, dtype=np.float32) + 1
        assert_allclose(plan.run(x), model(x))
    assert plan.compilations == 3


def test_lanes_of_one_bucket_share_a_program():
    plan = jaxrt.Plan(lambda x: x - x.mean(), "f32[T]", buckets={"T": [8]})
    pool = plan.pool(2)
    given = {pool.open(): np.arange(length, dtype=np.float32) for length in (3, 6)}
    for lane, y in pool.run(given).items():
        assert_allclose(y, given[lane] - given[lane].mean())
    assert plan.compilations == 1


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: jnp.fft.fft(x), r"`fft` at test_buckets\.py:\d+"),
        (lambda x: sum(x[i] for i in range(len(x))), "other operations at each size"),
    ],
)
def test_a_model_that_padding_would_change_is_refused(model, message):
    with pytest.raises(jaxrt.Error, match=message):
        jaxrt.Plan(model, "f32[T]", buckets={"T": [8]})


def test_a_plan_that_keeps_compiling_warns_once():
    plan = jaxrt.Plan(lambda x: x, "f32[B,T]")
    with pytest.warns(UserWarning, match="sizes of T") as caught:
        for length in range(1, 13):
            plan.run(np.ones((1, length)))
    assert [warning.filename for warning in caught] == [__file__]


def test_buckets_can_be_made_under_a_profiler():
    with cProfile.Profile():
        plan = jaxrt.Plan(jnp.mean, "f32[T]", buckets={"T": [8]})
    assert plan.run(np.ones(3)) == 1


def test_buckets_without_a_symbol_are_refused():
    with pytest.raises(jaxrt.InputError, match="must map symbols to sizes"):
        jaxrt.Plan(jnp.tanh, "f32[T]", buckets=[8, 32])
