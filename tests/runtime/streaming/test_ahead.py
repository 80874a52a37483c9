import contextlib
import threading

import jax
import jax.monitoring
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrt
from tests.runtime.subjects import attend, sequence, smooth

HEAD = np.random.default_rng(0).normal(size=(3, 1500)).astype(np.float32)


@contextlib.contextmanager
def on_compiling(react):
    """Calls `react` with the name of each trace, lowering and compilation."""

    def listener(name, *_, **__):
        if "/compile/" in name:
            react(name)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def strided(x, gain):
    return smooth(jnp.pad(x, ((0, 0), (0, 9), (0, 0)))[:, 9:])[:, ::3] * jnp.exp(gain)


CASES = {
    "strides, a delay and a gain": (strided, ("f32[B,T,3]", "f32[3]"), 3, None),
    "a large cache and a head": (lambda x: jnp.tanh(attend(x) @ HEAD), ("f32[B,T,3]",), 1, 3000),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_after_compile_nothing_traces_or_compiles(name):
    model, specs, size, capacity = CASES[name]
    rng, x = np.random.default_rng(0), sequence(420, batch=2)
    others = [np.float32([0.1, 0.2, 0.3])][: len(specs) - 1]
    pulsed = jaxrt.Plan(model, *specs).pulse("T", size, capacity).compile(B=2)
    pool = pulsed.pool(2).compile()
    runs = []
    for length in (5, 40, 419, 420):
        cuts = np.sort(rng.integers(0, min(length, 30), 5))
        chunks = [jnp.asarray(c) if rng.random() < 0.5 else c for c in np.split(x[:, :length], cuts, 1)]
        runs.append((chunks, np.asarray(jax.jit(model)(x[:, :length], *others))))

    with on_compiling(pytest.fail):
        for (chunks, want), last in zip(runs * 2, (None, None, None, None, 0, 1, 1, 3), strict=True):
            stream, lanes = pulsed.session(), [pool.open(), pool.open()]
            alone, pooled = [], []
            for index, chunk in enumerate(chunks):
                alone.append(stream.push(chunk, *others, last=last))
                pushed = dict.fromkeys(lanes[: rng.integers(1, 3)], (chunk, *others))
                pooled.append(pool.push(pushed, last=last)[lanes[0]])
                if index == 2:
                    pool.close(lanes[1], flush=False)
                    stream, lanes[1] = stream.freeze().unfreeze(), pool.open(pool.freeze(lanes[0]))
            ends = stream.flush(), pool.close(lanes[0])
            pool.close(lanes[1], flush=False)
            for pieces, end in zip((alone, pooled), ends, strict=True):
                got = np.concatenate([*pieces[0 if last is None else -1 :], end], 1)
                assert last is not None or got.shape == want.shape
                assert_allclose(got, want[:, want.shape[1] - got.shape[1] :], atol=1e-5)


def test_a_compiled_session_pool_does_not_compile_again():
    pool = (
        jaxrt.Plan(lambda total, x: (total + x.sum(), total), "f32[N]", carry=np.float32(1))
        .pool(3)
        .compile(N=4)
    )
    x = jnp.ones(4)
    with on_compiling(pytest.fail):
        lane = pool.open()
        pool.run({lane: x})
        fork = pool.open(pool.freeze(lane))
        assert pool.run({fork: np.ones(4, np.float32)})[fork] == 5


@pytest.mark.parametrize("pulsed", [False, True])
def test_other_lanes_run_while_a_pool_compiles(pulsed):
    plan = jaxrt.Plan(lambda x: smooth(x) * 1.25, "f32[1,T,3]")
    pool = (plan.pulse("T", 1) if pulsed else plan).pool(5)
    call, x = pool.push if pulsed else pool.run, sequence(40)
    steady, served = pool.open(), []
    for _ in range(3):
        call({steady: x[:, :1]})

    def meanwhile(_):
        thread = threading.Thread(target=call, args=({steady: x[:, :1]},), daemon=True)
        thread.start()
        thread.join(20)
        served.append(not thread.is_alive())
        assert served[-1]

    with on_compiling(meanwhile):
        lane = pool.open()
        pieces = [call({lane: x})[lane]]
        pool.freeze(lane)
        pieces += [pool.close(lane)] if pulsed else []
    assert served
    assert_allclose(np.concatenate(pieces, 1), smooth(x) * 1.25, atol=1e-5)


def test_a_push_to_a_lane_that_is_being_closed_is_not_lost():
    pool, x = jaxrt.Plan(smooth, "f32[1,T,3]").pulse("T", 1).pool(2), sequence(9)
    lane = pool.open()
    pieces = [pool.push({lane: x[:, i : i + 1]})[lane] for i in range(8)]

    def push(_):
        if len(pieces) == 8:
            thread = threading.Thread(target=lambda: pieces.append(pool.push({lane: x[:, 8:]})[lane]))
            thread.start()
            thread.join()

    with on_compiling(push):
        end = pool.close(lane)
    assert_allclose(np.concatenate([*pieces, end], 1), smooth(x), atol=1e-5)
