import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jaxrt
from tests.runtime.subjects import decode, sequence

SAMPLES = Path(__file__).parents[1] / "samples"
X, MEMORY, OTHER = sequence(12), sequence(5, seed=1), sequence(5, seed=2)


@pytest.fixture(scope="module")
def decoding():
    return jaxrt.Plan(decode, "f32[B,T,3]", "f32[B,S,3]", sizes={"B": 1, "S": 5}).pulse("T", 1)


def switched(at):
    """What `decode` gives if `OTHER` takes the place of `MEMORY` at a frame."""
    head = decode(X[:, :at], MEMORY)
    return np.concatenate([head, head[:, -1:] + decode(X[:, at:], OTHER)], 1)


def close_to(pieces, want):
    assert_allclose(np.concatenate(pieces, 1), want, atol=1e-5)


def test_the_work_is_done_once_for_each_new_value():
    seen = []

    def noted(memory):
        seen.append(memory[0, 0, 0])
        return memory

    def model(x, memory):
        return decode(x, jax.pure_callback(noted, jax.ShapeDtypeStruct(memory.shape, memory.dtype), memory))

    stream = jaxrt.Plan(model, "f32[1,T,3]", "f32[1,5,3]").pulse("T", 1).session()
    mine, on_device = MEMORY.copy(), jnp.asarray(OTHER)
    seen.clear()
    pieces = [stream.push(X[:, i : i + 2], given) for i, given in ((0, mine), (2, None), (4, mine))]
    mine[...] = OTHER
    pieces += [
        stream.push(X[:, 6:8], mine),
        stream.push(X[:, 8:9], on_device),
        stream.push(X[:, 9:], on_device),
    ]
    close_to([*pieces, stream.flush()], switched(6))
    assert seen == [MEMORY[0, 0, 0], OTHER[0, 0, 0], OTHER[0, 0, 0]]


def test_a_step_does_only_its_own_work_and_reads_grouped_keys_unrepeated():
    def model(x, memory):
        keys = jnp.repeat((memory @ np.ones((32, 32), np.float32))[None], 4, 0)
        return jnp.einsum("htd,hsd->hts", x, keys).max(-1)

    pulsed = jaxrt.Plan(model, "f32[4,T,32]", "f32[500,32]").pulse("T", 1)
    assert pulsed.describe().flops < 2.1 * 4 * 500 * 32
    assert [held.size for held in pulsed._runner.example.pulsed.held.values()] == [500 * 32]


def test_none_before_any_value_is_an_error_that_changes_nothing(decoding):
    stream, pool = decoding.session(), decoding.pool(2)
    first, second = pool.open(), pool.open()
    with pytest.raises(jaxrt.InputError, match=r"input 1 is None.*not been given"):
        stream.push(X, None)
    with pytest.raises(jaxrt.InputError, match=r"row=1.*input 1 is None"):
        pool.push({first: (X, MEMORY), second: (X, None)})
    with pytest.raises(jaxrt.InputError, match=r"row=0.*input 1 is None"):
        pool.push({first: (X, None)})
    with pytest.raises(jaxrt.InputError, match="input 0 is a NoneType"):
        stream.push(None, MEMORY)
    close_to([stream.push(X, MEMORY)], decode(X, MEMORY))


def test_a_refused_push_does_not_take_its_new_value(decoding):
    stream = decoding.session()
    head = stream.push(X[:, :4], MEMORY)
    with pytest.raises(jaxrt.InputError, match="axis 2 of input 0"):
        stream.push(X[:, 4:, :2], OTHER)
    close_to([head, stream.push(X[:, 4:], None)], decode(X, MEMORY))


def test_forks_and_saved_streams_keep_their_own(decoding, tmp_path):
    stream = decoding.session()
    head = stream.push(X[:, :4], MEMORY)
    (frozen := stream.freeze()).save(tmp_path / "state")
    close_to([head, stream.push(X[:, 4:], OTHER)], switched(4))
    for fork in (
        frozen.unfreeze(),
        decoding.restore(tmp_path / "state"),
        decoding.session(pickle.loads(pickle.dumps(frozen))),
    ):
        close_to([head, fork.push(X[:, 4:], None)], decode(X, MEMORY))


@pytest.mark.parametrize("frames", [5, 2000])
@pytest.mark.slow
def test_each_lane_has_its_own(decoding, frames):
    memories = [sequence(frames, seed=seed) for seed in range(3)]
    pool = decoding.pool(3)
    lanes = [pool.open() for _ in memories]
    heads = pool.push({lane: (X[:, :1], memory) for lane, memory in zip(lanes, memories, strict=True)})
    moved = pool.freeze(lanes[2])
    pool.close(lanes[2])
    fork = pool.open(moved)
    tails = pool.push({lanes[0]: (X[:, 1:], None), lanes[1]: (X[:, 1:], memories[0]), fork: (X[:, 1:], None)})
    close_to([heads[lanes[0]], tails[lanes[0]]], decode(X, memories[0]))
    close_to([tails[lanes[1]]], heads[lanes[1]] + decode(X[:, 1:], memories[0]))
    close_to([heads[lanes[2]], tails[fork]], decode(X, memories[2]))


def test_an_empty_stream_that_changes_its_sizes_keeps_what_still_fits():
    pulsed = jaxrt.Plan(lambda x, gain: x * jnp.exp(gain), "f32[B,T,3]", "f32[3]").pulse("T", 1)
    gain, pool, stream = np.float32([0.1, 0.2, 0.3]), pulsed.pool(2), pulsed.session()
    first, second = pool.open(), pool.open()
    stream.push(sequence(0, batch=2), gain)
    pool.push({first: (sequence(0, batch=2), gain), second: (sequence(0, batch=2), -gain)})
    close_to([stream.push(X, None)], X * np.exp(gain))
    results = pool.push({first: (X, None), second: (X, None)})
    close_to([results[first], results[second]], np.concatenate([X * np.exp(gain), X * np.exp(-gain)], 1))


@pytest.mark.slow
def test_trees_keys_unused_inputs_and_outputs_without_time(tmp_path):
    def model(style, x, unused):
        noise = jax.random.normal(style["key"], (3,)) * style["scale"]
        draws = jax.vmap(lambda t: jax.random.uniform(jax.random.fold_in(style["key"], t)))(
            jnp.arange(x.shape[1])
        )
        return x + noise + draws[:, None], noise

    style = {"key": jax.random.key(1), "scale": np.float32(2)}
    pulsed = jaxrt.Plan(model, style, "f32[1,T,3]", "f32[2]").pulse("T", 1).compile()
    pulsed.export(tmp_path / "plan")
    for plan in (pulsed, jaxrt.Plan.load(tmp_path / "plan")):
        stream = plan.session()
        pieces = [stream.push(style, X[:, :3], np.ones(2)), stream.push(None, X[:, 3:6], None)]
        close_to([y for y, _ in pieces], model(style, X[:, :6], None)[0])
        y, _ = stream.push({"key": None, "scale": 3.0}, X[:, 6:], None)
        want = model({**style, "scale": 3.0}, X, None)
        close_to([y], want[0][:, 6:])
        assert_allclose(stream.flush()[1], want[1], atol=1e-6)


def test_work_that_reads_a_variable_follows_its_updates():
    class Scaled(nnx.Module):
        def __init__(self):
            self.scale = nnx.BatchStat(jnp.ones(3))

        def __call__(self, x, gain):
            y = x * (gain * self.scale[...])
            self.scale[...] += 1
            return y

    stream = jaxrt.Plan(Scaled(), "f32[1,T,3]", "f32[3]").pulse("T", 1).session()
    stream.push(X, np.full(3, 2.0))
    stream.update({"scale": np.full(3, 5.0)})
    close_to([stream.push(X, None)], X * 10)


@pytest.mark.slow
def test_a_pure_step_takes_them_each_time_and_hands_them_on(decoding):
    stream = decoding.session()
    head = stream.push(X[:, :4], MEMORY)
    state, middle = decoding.step(stream.state, X[:, 4:8], OTHER)
    close_to([head, middle, decoding.session(state).push(X[:, 8:], None)], switched(4))
    slope = jax.grad(lambda memory: decoding.step(decoding.init(), X, memory)[1].sum())(MEMORY)
    assert_allclose(slope, jax.grad(lambda memory: decode(X, memory).sum())(MEMORY), atol=1e-4)


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.slow
def test_stored_plans_and_states_go_on(decoding, version):
    folder = SAMPLES / f"decoder-v{version}"
    assert json.loads((folder / "plan.json").read_text())["version"] == version
    for plan in (jaxrt.Plan.load(folder), decoding):
        stream, x = plan.restore(SAMPLES / "decoder-state-v1"), sequence(24)
        want = decode(np.concatenate([X[:, :4], x], 1), MEMORY)[:, 4:]
        close_to([plan.step(stream.state, x, MEMORY)[1]], want)
        close_to([stream.push(x, None), stream.flush()], want)


LAYERS = np.random.default_rng(0).normal(0, 0.3, (3, 16, 16)).astype(np.float32)


def over_layers(x, memory):
    def layer(h, w):
        return h + jnp.tanh(memory @ w).mean(0) * h + jnp.sin(memory @ LAYERS[0]).mean(0), None

    return jnp.cumsum(jax.lax.scan(layer, x, LAYERS, reverse=True)[0], 0)


def over_time(x, memory):
    def cell(h, frame):
        return (jnp.tanh(h * jnp.sin(memory @ LAYERS[0]).mean(0) + frame),) * 2

    return jax.lax.scan(cell, jnp.zeros(16), x)[1]


@pytest.mark.parametrize(
    ("model", "released"),
    [(over_layers, "f6c7f46af1c8f5726b80a3a64029abf7"), (over_time, "23e46e957cb48efe7ee4b2b7b47414ec")],
)
def test_work_inside_a_loop_is_done_once_and_states_keep_their_fingerprint(model, released):
    x, memory = (np.random.default_rng(n).normal(size=(n, 16)).astype(np.float32) for n in (5, 200))
    pulsed = jaxrt.Plan(model, "f32[T,16]", "f32[200,16]").pulse("T", 1)
    assert pulsed.describe().flops < memory.size
    assert pulsed.schedule.fingerprint == released
    stream = pulsed.session()
    stream.push(x[:0], -memory)
    got = [stream.push(x[:1], memory), stream.push(x[1:], None), stream.flush()]
    assert_allclose(np.concatenate(got), model(x, memory), atol=1e-5)
