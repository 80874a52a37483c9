"""A new plan shares nothing in memory with an old one, so here each stands for a new process."""

import dataclasses
import os
import shutil
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jaxrt
from jaxrt.models import Llama, from_pretrained
from jaxrt.optimize.storage import forms as storage
from jaxrt.pulse import convert
from jaxrt.runtime.cache import programs
from jaxrt.runtime.cache.seal import seal
from jaxrt.runtime.capture import tracer
from jaxrt.runtime.streaming import pulser
from tests.models.test_pretrained import SAMPLES, check
from tests.models.tiny import LLAMA
from tests.optimize.passes import needs_kernels, normal
from tests.runtime.subjects import XS, Memory, turns
from tests.runtime.test_settings import python

pytestmark = pytest.mark.slow

(X,) = normal(0, (1, 90, 4))
IDS = np.random.default_rng(0).integers(0, 64, (1, 21), np.int32)


@pytest.fixture
def work(home, monkeypatch):
    """Turns the cache on, and returns a function that tells the work done since it was last called."""
    jaxrt.cache_compilations(home / "cache")
    monkeypatch.setattr(pulser, "foreign_rules", set())
    done = Counter()

    def count(owner, name, label):
        original = getattr(owner, name)

        def counted(*arguments, **options):
            done[label] += 1
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    count(programs, "compile_graph", "compiled")
    count(convert, "pulse", "pulsed")
    count(tracer, "trace", "traced")

    def since():
        counts = done.copy()
        done.clear()
        return counts

    return since


def entries(home):
    return sorted((home / "cache" / "plans").iterdir())


def streamed(model, x=X, spec="f32[1,T,4]", pulse=1, capacity=None):
    stream = jaxrt.Plan(model, spec).pulse("T", pulse, capacity).session()
    chunks = np.split(x, [1, 17], axis=1)
    return np.concatenate([*(stream.push(chunk) for chunk in chunks), stream.flush()], axis=1)


def averaging(window):
    """The window is in a table, where a short trace does not show it."""

    def model(x):
        gap = np.subtract.outer(*[np.arange(x.shape[1])] * 2)
        return jnp.einsum("qk,bkc->bqc", ((gap >= 0) & (gap < window)).astype(np.float32), x)

    return model


def test_a_second_plan_compiles_nothing_and_keeps_its_state(work):
    for compiled in (1, 0):
        assert_allclose(turns(jaxrt.Plan(Memory(), "f32[2,3]").session().run), turns(Memory()), atol=1e-6)
        assert work()["compiled"] == compiled


def test_a_pool_is_kept_apart_from_a_session(work):
    jaxrt.Plan(Memory(), "f32[2,3]").run(XS[0])
    work()
    for compiled in (1, 0):
        pool = jaxrt.Plan(Memory(), "f32[2,3]").pool(2)
        lane = pool.open()
        assert_allclose(turns(lambda x, p=pool, a=lane: p.run({a: x})[a]), turns(Memory()), atol=1e-6)
        assert work()["compiled"] == compiled


@pytest.mark.parametrize("pulse", [1, 4])
def test_a_second_stream_is_not_pulsed_from_its_first_push_to_its_flush(work, pulse):
    conv = nnx.Conv(4, 4, 5, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    x = X[:, :89]
    for pulsed in (1, 0):
        assert_allclose(
            streamed(lambda x: conv(jnp.tanh(conv(x))), x, pulse=pulse), conv(jnp.tanh(conv(x))), atol=1e-5
        )
        done = work()
        assert done["pulsed"] == pulsed and bool(done["compiled"]) == bool(pulsed)


def test_what_the_cache_lacks_is_made_when_it_is_asked_for(work):
    model = averaging(3)
    jaxrt.Plan(model, "f32[1,T,4]").pulse("T", 4)
    plan = jaxrt.Plan(model, "f32[1,T,4]").pulse("T", 4)
    assert work()["pulsed"] == 1
    assert_allclose(jax.jit(plan.step)(plan.init(), X[:, :8])[1], model(X[:, :8]), atol=1e-5)
    assert_allclose(plan.run(X[:, :6]), model(X[:, :6]), atol=1e-5)
    assert work()["pulsed"] == 1


def test_a_change_that_only_long_sequences_show_is_noticed(work):
    for window in (40, 50, 40):
        assert_allclose(streamed(averaging(window)), averaging(window)(X), atol=1e-4)


def test_a_model_that_has_come_to_branch_on_its_length_is_refused(work):
    streamed(lambda x: jnp.cumsum(x, 1))
    with pytest.raises(jaxrt.PulseError, match="must not branch"):
        streamed(lambda x: jnp.cumsum(x if x.shape[1] < 500 else -x, 1))


def test_a_mask_that_is_a_weight_is_checked_again(work):
    for window in (3, 5):
        gap = np.subtract.outer(np.arange(128), np.arange(128))
        mask = jnp.asarray((gap >= 0) & (gap < window), jnp.float32)

        def model(x, mask=mask):
            return jnp.einsum("qk,bkc->bqc", mask[: x.shape[1], : x.shape[1]], x)

        assert_allclose(streamed(model, capacity=100), model(X), atol=1e-5)


def test_a_branch_that_only_some_weights_hide_is_tried_again(work):
    def pulse(w):
        def model(w, x):
            return jnp.cumsum(x, 0) + w if len(x) < 10 else jnp.cumsum(x, 0)

        return jaxrt.Plan(model, "f32[T,64]", bind={"w": w}).pulse("T", 1)

    pulse(np.zeros((1, 64), np.float32))
    with pytest.raises(jaxrt.PulseError, match="must not branch"):
        pulse(np.eye(1, 64, 1, np.float32))


def test_a_model_that_changes_before_it_is_pulsed_in_earnest_is_refused(work, monkeypatch):
    def model(x):
        return jnp.cumsum(x, 1) * float(os.environ["FACTOR"])

    monkeypatch.setenv("FACTOR", "2")
    plans = [jaxrt.Plan(model, "f32[1,T,4]").pulse("T", 1) for _ in range(2)]
    monkeypatch.setenv("FACTOR", "3")
    with pytest.raises(jaxrt.Error, match="changed its behaviour"):
        plans[1].run(X)


def test_recipes_with_numbers_in_them_serve_other_weights_too(work):
    def model(w, x):
        return x @ (w * jax.lax.rsqrt(jnp.sum(w * w, 0, keepdims=True) + 0.5))

    x, w, other = normal(2, (3, 40), (40, 40), (40, 40))
    for compiled in (1, 0):
        plan = jaxrt.Plan(model, x, bind={"w": w})
        assert_allclose(plan.run(x), model(w, x), atol=1e-5)
        assert_allclose(plan.with_weights({"w": other}).run(x), model(other, x), atol=1e-5)
        assert work()["compiled"] == compiled


def test_batch_norm_and_raw_keys_are_kept(work):
    rngs = nnx.Rngs(0)
    layers = nnx.Sequential(
        nnx.Conv(4, 4, 3, rngs=rngs), nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
    )

    def model(x):
        return layers(x) + jax.random.normal(jax.random.PRNGKey(1), x.shape)

    for compiled in (1, 0):
        assert_allclose(jaxrt.Plan(model, X).run(X), model(X), atol=1e-5)
        assert work()["compiled"] == compiled


@pytest.mark.parametrize("part", ["serialize", "deserialize_and_load"])
def test_a_program_that_cannot_be_kept_is_left_to_jaxs_cache(work, home, monkeypatch, part):
    monkeypatch.setattr(programs, part, None)
    for _ in range(4):
        assert jaxrt.Plan(jnp.sort, "f32[2]").run(np.float32([2, 1])).tolist() == [1, 2]
    assert len(list((home / "cache").glob("*turn*-cache"))) == 2


def test_a_capacity_has_programs_of_its_own(work):
    model = Llama(LLAMA, rngs=nnx.Rngs(0))
    for capacity in (24, 32):
        assert_allclose(streamed(model, IDS, "i32[1,T]", capacity=capacity), model(IDS), atol=1e-4)
        assert work()["compiled"]


def test_a_model_of_library_classes_is_traced_only_once(work):
    def run(config):
        model = Llama(config, rngs=nnx.Rngs(0))
        assert_allclose(streamed(model, IDS, "i32[1,T]", capacity=24), model(IDS), atol=1e-4)
        return work()

    run(LLAMA)
    assert run(LLAMA) == {"traced": 1}
    assert run(dataclasses.replace(LLAMA, context=100)).keys() == {"traced"}
    assert run(dataclasses.replace(LLAMA, windows=(5, None)))["pulsed"]


def test_any_code_of_the_users_breaks_the_seal():
    class Mine(nnx.Linear):
        pass

    def linear(kind=nnx.Linear, width=2, **options):
        return lambda: nnx.eval_shape(lambda: kind(2, width, rngs=nnx.Rngs(0), **options))

    assert seal(linear()) == seal(linear()) != seal(linear(width=3))
    assert None not in (seal(linear()), seal(lambda: nnx.Sequential(nnx.relu, jnp.tanh)))
    assert seal(linear(Mine)) is seal(linear(dot_general=averaging)) is seal(Memory) is None


def test_a_tie_between_layers_shows_in_the_seal():
    a, b = (nnx.eval_shape(lambda: nnx.Linear(2, 2, rngs=nnx.Rngs(0))) for _ in range(2))
    assert seal(lambda: (a, b, a)) == seal(lambda: (b, a, b)) != seal(lambda: (a, b, b))


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_a_published_model_is_built_once_and_each_copy_is_its_own(work, monkeypatch, name):
    first = from_pretrained(SAMPLES / name)
    seals = [seal(lambda: nnx.eval_shape(lambda: first))]
    monkeypatch.setattr("jaxrt.models.published.fill.abstract", None)
    second, third = from_pretrained(SAMPLES / name), from_pretrained(SAMPLES / name)
    third.embed.embedding[...] *= 0
    check(second, name)
    assert seals == [seal(lambda: nnx.eval_shape(lambda: second))] != [None]


def test_a_rule_of_the_users_turns_the_cache_off_for_streams(work):
    pulser.foreign_rules.add("cube")
    for _ in range(2):
        streamed(averaging(3))
        assert work()["pulsed"] == 1


@needs_kernels
def test_other_weights_share_a_program_only_if_it_suits_them(work, monkeypatch):
    monkeypatch.setattr(storage, "UNCACHED", 0)
    x, *matrices = normal(1, (2, 1500), (1500, 1500), (1500, 1500), scale=0.1)
    narrow = [matrix.astype(jnp.bfloat16).astype(np.float32) for matrix in matrices]
    almost = narrow[0].copy()
    almost[0, 1] = 1 / 3
    for matrix, compiled in zip((*matrices, *narrow, almost), (1, 0, 1, 0, 1), strict=True):
        plan = jaxrt.Plan(lambda w, x: x @ w, x, bind={"w": matrix})
        assert_allclose(plan.run(x), x @ matrix, atol=1e-5)
        assert work()["compiled"] == compiled


def test_modes_and_settings_have_programs_of_their_own(work, monkeypatch):
    linear, (x,) = nnx.Linear(256, 256, rngs=nnx.Rngs(0)), normal(0, (2, 256))
    exact = jaxrt.Plan(linear, x).run(x)
    for _ in range(2):
        assert 1e-4 < abs(jaxrt.Plan(linear, x, weight_dtype="int8").run(x) - exact).max() < 0.1
    assert work()["compiled"] == 2
    monkeypatch.setenv("XLA_FLAGS", " ")
    jaxrt.Plan(linear, x).run(x)
    assert work()["compiled"] == 1


def test_a_callback_is_never_kept(work):
    for factor in (2, 3):
        plan = jaxrt.Plan(lambda x, k=factor: jax.pure_callback(lambda x: k * x, x, x), "f32[3]")
        assert_allclose(plan.run(np.ones(3)), factor)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"?" + data[100:]]
)
def test_a_damaged_entry_is_made_again(work, home, damage):
    streamed(averaging(3))
    for path in entries(home):
        path.write_bytes(damage(path.read_bytes()))
    work()
    for pulsed in (1, 0):
        assert_allclose(streamed(averaging(3)), averaging(3)(X), atol=1e-5)
        assert work()["pulsed"] == pulsed


def test_a_folder_that_cannot_be_written_only_costs_time(work, home):
    (home / "cache" / "plans").touch()
    assert_allclose(streamed(averaging(3)), averaging(3)(X), atol=1e-5)


def test_the_entries_used_longest_ago_are_dropped(work, home):
    def run(size):
        jaxrt.Plan(jnp.sort, f"f32[{size}]").run(np.ones(size))
        return work()["compiled"]

    assert [run(3), run(4), run(3)] == [1, 1, 0]
    jax.config.update("jax_compilation_cache_max_size", int(2.5 * entries(home)[0].stat().st_size))
    assert [run(5), run(3), run(4)] == [1, 0, 1]


def test_a_cache_that_was_set_up_through_jax_gets_no_entries(work, home):
    jax.config.update("jax_compilation_cache_dir", str(home / "jax"))
    jaxrt.Plan(jnp.sort, "f32[3]").run(np.ones(3))
    assert not list(home.rglob("plans"))


START = """
import sys, jax.numpy as jnp, numpy as np, jaxrt
jaxrt.cache_compilations({folder!r})
w = np.random.default_rng(0).normal(size=(1500, 1500)).astype(np.float32) / 40
model = lambda x: jnp.sort(jnp.cumsum(x, 0) @ w)
plan = jaxrt.Plan(model, "f32[T,1500]").pulse("T", 1)
np.testing.assert_allclose(plan.session().push(w[:4]), np.sort(w[:4].cumsum(0) @ w), atol=1e-5)
print("jaxrt.pulse.convert" in sys.modules)
"""


def test_a_new_process_runs_from_the_cache_even_if_jax_had_the_program_before(tmp_path):
    code = START.format(folder=str(tmp_path))
    python(code)
    shutil.rmtree(tmp_path / "plans")
    first, second = python(code), python(code)
    assert (first.stdout.strip(), second.stdout.strip(), second.stderr) == ("True", "False", "")
