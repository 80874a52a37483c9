import copy
import itertools
import json
import threading
from collections import namedtuple
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jaxrt
from jaxrt import kernels
from jaxrt.native import library
from jaxrt.runtime.bundle.file import VERSION
from tests.pulse.checks import later
from tests.runtime.subjects import XS, Memory, attend, decode, sequence, smooth

pytestmark = pytest.mark.skipif(not kernels.available("machine"), reason="the kernels are not built, or off")
SAMPLES = Path(__file__).parent / "samples"
HEAD = np.random.default_rng(0).normal(size=(3, 2000)).astype(np.float32)


def bundled(plan, folder, **sizes):
    plan.bundle(folder / "model.jaxrt", **sizes)
    return jaxrt.native.load(folder / "model.jaxrt")


def strided(x):
    x = jnp.pad(smooth(x), ((0, 0), (0, -x.shape[1] % 3), (0, 0)), "edge")
    return {"slow": x.reshape(len(x), -1, 9).mean(-1), "fast": jnp.repeat(x, 2, 1)}


def headed(x):
    return jnp.tanh(attend(x) @ HEAD)


@pytest.fixture(scope="module")
def striding(tmp_path_factory):
    pulsed = jaxrt.Plan(strided, "f32[B,T,3]").pulse("T", 3)
    return pulsed, bundled(pulsed, tmp_path_factory.mktemp("strided"), B=[1, 2])


@pytest.fixture(scope="module")
def attending(tmp_path_factory):
    return bundled(
        jaxrt.Plan(headed, "f32[1,T,3]").pulse("T", 1, capacity=21), tmp_path_factory.mktemp("headed")
    )


@pytest.fixture(scope="module")
def decoding(tmp_path_factory):
    pulsed = jaxrt.Plan(decode, "f32[1,T,3]", "f32[1,5,3]").pulse("T", 2)
    return pulsed, bundled(pulsed, tmp_path_factory.mktemp("decode"))


def check_joined(pieces, want):
    got = jax.tree.map(lambda *parts: np.concatenate(parts, 1), *pieces)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4, strict=True), got, jax.device_get(want))


def test_a_stream_equals_the_model_whatever_its_chunks_sizes_and_threads(striding):
    rng = np.random.default_rng(0)
    for length, batch in ((7, 1), (30, 2), (200, 2)):
        x = sequence(length, batch=batch)
        want = jax.jit(strided)(x)
        for threads in (1, 1, 1, 2):
            stream, cuts = striding[1].session(threads), np.sort(rng.integers(0, length, 6))
            pieces = [stream.push(chunk) for chunk in np.split(x, cuts, 1)]
            assert stream.frames == length
            check_joined([*pieces, stream.flush()], want)


@pytest.mark.parametrize("last", [0, 1, 3, 99])
def test_last_gives_the_newest_frames_up_to_the_capacity(attending, last):
    x = sequence(21)
    want, stream = np.asarray(jax.jit(headed)(x)), attending.session()
    for cuts in ([0, 21], [0, 16, 19, 21], [0, 1, 5, 11, 21]):
        stream.reset()
        for start, stop in itertools.pairwise(cuts):
            assert_allclose(
                stream.push(x[:, start:stop], last=last), want[:, max(stop - last, start) : stop], atol=1e-4
            )


def test_a_refused_push_changes_nothing(attending):
    x, stream = sequence(22), attending.session()
    head = stream.push(x[:, :10])
    refusals = {
        "limit of 21: its capacity": (x[:, 10:],),
        r"float32\[1,2,2\].*do not fit.*float32\[1,T,3\]": (x[:, :2, :2],),
        "is int32, but the bundle needs float32": (x.astype(np.int32),),
        "is a list": ([[1.0]],),
        "is a NoneType": (None,),
        "it takes 1 items, and was given 2": (x, x),
    }
    for message, chunks in refusals.items():
        with pytest.raises(jaxrt.InputError, match=message):
            stream.push(*chunks)
    with pytest.raises(jaxrt.InputError, match="is a stream"):
        stream.run(x[:, :1])
    check_joined([head, stream.push(x[:, 10:21].astype(np.float64)), stream.flush()], headed(x[:, :21]))
    with pytest.raises(jaxrt.InputError, match="has ended"):
        stream.push(x[:, :0])


def test_sizes_are_fixed_by_the_first_frames(striding):
    stream = striding[1].session()
    stream.push(sequence(0))
    stream.push(sequence(1, batch=2))
    with pytest.raises(jaxrt.InputError, match="began with other sizes"):
        stream.push(sequence(1))
    with pytest.raises(jaxrt.InputError, match="at B=1 or B=2"):
        stream.push(sequence(1, batch=3))


def test_a_fault_and_an_impossible_end_change_nothing(tmp_path):
    def model(x, keep):
        t = jnp.arange(x.shape[1])
        seen = (t <= t[:, None]) & (t > t[:, None] - 2) & keep[:, None]
        return (jax.nn.softmax(jnp.where(seen, x @ x.swapaxes(1, 2), -1e30)) @ x).reshape(1, -1, 6)

    x, keep = sequence(12), np.ones((1, 12), bool)
    stream = bundled(jaxrt.Plan(model, "f32[1,T,3]", "bool[1,T]").pulse("T", 2), tmp_path).session()
    head = stream.push(x[:, :5], keep[:, :5])
    with pytest.raises(jaxrt.InputError, match="every key masked"):
        stream.push(-x, np.arange(12)[None] < 9)
    with pytest.raises(jaxrt.InputError, match=r"cannot end at a length of 5.*multiple of 2"):
        stream.flush()
    check_joined([head, stream.push(x[:, 5:], keep[:, 5:]), stream.flush()], model(x, keep))


def test_inputs_without_a_time_axis_are_kept_and_move_with_the_state(decoding):
    (pulsed, bundle), x, memory, other = decoding, sequence(13), sequence(5, seed=1), sequence(5, seed=2)
    stream = bundle.session()
    with pytest.raises(jaxrt.InputError, match="not been given it yet"):
        stream.push(x, None)
    pieces = [stream.push(x[:, :3], memory)]
    live = pulsed.from_bytes(stream.fork().to_bytes())
    pieces.append(live.push(x[:, 3:7], None))
    stream = bundle.from_bytes(live.freeze().to_bytes())
    assert stream.to_bytes() == live.freeze().to_bytes()
    pieces += [stream.push(x[:, 7:8], None), stream.push(x[:, 8:], other), stream.flush()]
    head = decode(x[:, :8], memory)
    check_joined(pieces, np.concatenate([head, head[:, -1:] + decode(x[:, 8:], other)], 1))


def test_a_stream_runs_on_from_lap_to_lap(striding):
    (pulsed, bundle), x = striding, sequence(100, batch=2)
    live = pulsed.session()
    head = live.push(x[:, :31])
    stream = bundle.from_bytes(later(live, 7 * pulsed.schedule.lap - 20).freeze().to_bytes())
    check_joined([head, stream.push(x[:, 31:]), stream.flush()], strided(x))


def test_a_state_that_is_damaged_newer_or_foreign_is_refused(decoding, striding):
    pulsed, bundle = decoding
    data = bundle.session().to_bytes()
    faults = {
        "cut short": data[:-8],
        "has changed": data[:-1] + b"\1",
        "not a saved state": b"PK" + data,
        "format version 2": data[:8] + b"\2" + data[9:],
        "another model": jaxrt.Plan(smooth, "f32[1,T,3]").pulse("T", 2).session().freeze().to_bytes(),
    }
    for message, wrong in faults.items():
        for reader in (pulsed, bundle):
            with pytest.raises(jaxrt.CheckpointError, match=message):
                reader.from_bytes(wrong)


def test_a_state_of_another_model_with_the_same_leaves_is_refused(tmp_path):
    def plan(step, **sizes):
        return jaxrt.Plan(lambda total, x: (step(total, x.sum()), total), "f32[B]", carry=1.0, sizes=sizes)

    data, other = bundled(plan(jnp.add), tmp_path, B=1).session().to_bytes(), plan(jnp.multiply)
    for reader in (other, bundled(other, tmp_path, B=1)):
        with pytest.raises(jaxrt.CheckpointError, match="another model"):
            reader.from_bytes(data)
    sessions = (
        other.from_bytes(data, check_weights=False),
        *(plan(jnp.add, B=n).from_bytes(data) for n in (5, 32)),
    )
    assert [session.run(np.ones(1, np.float32)) for session in sessions] == [1, 1, 1]


def test_a_new_stream_moves_whatever_sizes_the_bundle_has(tmp_path):
    def model(gain, x):
        return gain, jnp.cumsum(x, 1) * gain

    pulsed, x = jaxrt.Plan(model, "f32[B,T,3]", carry=jnp.float32(1)).pulse("T", 1), sequence(4).repeat(3, 0)
    state = pulsed.init()
    state.tensors = dict.fromkeys(state.tensors, jnp.float32(5))
    data = pulsed.session(state).freeze().to_bytes()
    for reader in (pulsed, bundled(pulsed, tmp_path, B=[1, 3])):
        assert_allclose(reader.from_bytes(data).push(x), model(5, x)[1], atol=1e-5)


def test_small_and_large_steps_share_a_matrix(tmp_path):
    dense, convolution = nnx.Linear(256, 256, rngs=nnx.Rngs(0)), nnx.Conv(256, 128, 3, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).normal(size=(1, 64, 256)).astype(np.float32)

    session = bundled(jaxrt.Plan(dense, "f32[1,T,256]"), tmp_path, T=[1, 64]).session()
    assert (tmp_path / "model.jaxrt").stat().st_size < 1.2 * dense.kernel[...].nbytes
    check_joined([session.run(x[:, :1]), session.run(x)[:, 1:]], dense(x))

    stream = bundled(jaxrt.Plan(convolution, "f32[1,T,256]").pulse("T", 1), tmp_path).session()
    assert (tmp_path / "model.jaxrt").stat().st_size < 1.2 * convolution.kernel[...].nbytes
    check_joined([stream.push(x), stream.flush()], convolution(x))


def test_turns_carry_large_state_and_random_streams_to_and_from_a_live_plan(tmp_path):
    model = Memory()
    plan, eager = jaxrt.Plan(model, "f32[2,3]"), copy.deepcopy(model)
    bundle, want = bundled(plan, tmp_path), [eager(x) for x in XS]
    session = bundle.session()
    got = [session.run(x) for x in XS[:3]]
    live = plan.from_bytes(session.to_bytes())
    got += [live.run(XS[3]), *map(bundle.from_bytes(live.freeze().to_bytes()).run, XS[4:])]
    assert_allclose(got, want, atol=1e-5)
    assert live.turns == 4
    other = plan.with_weights({"mix.bias": np.zeros(3, np.float32)})
    with pytest.raises(jaxrt.CheckpointError, match="other weights"):
        bundle.from_bytes(other.session().freeze().to_bytes())
    with pytest.raises(jaxrt.CheckpointError, match="check_weights=False"):
        other.from_bytes(session.to_bytes())
    assert other.from_bytes(session.to_bytes(), check_weights=False).turns == 3


def test_state_that_is_swapped_or_returned_is_read_before_it_is_written(tmp_path):
    def model(carry, x):
        a, b, log = carry
        return (b, a + x, log.at[1].set(x)), (a[:2], log[:2], x)

    carry = np.zeros(5000, np.float32), np.ones(5000, np.float32), np.zeros(20000, np.float32)
    session = bundled(jaxrt.Plan(model, "f32[]", carry=carry), tmp_path).session()
    for x in (2.0, 3.0, 5.0, 7.0):
        carry, want = model(jax.tree.map(jnp.asarray, carry), x)
        jax.tree.map(assert_allclose, session.run(x), want)


def test_inputs_and_outputs_nest_and_weights_are_stored_once(tmp_path):
    Pair = namedtuple("Pair", "left right")
    matrix = np.random.default_rng(0).normal(size=(600, 700)).astype(np.float32)

    def model(w, given):
        return Pair(given["x"] @ w, [given["n"] > 1, None])

    plan = jaxrt.Plan(model, {"x": "f32[B,600]", "n": "i32[B]"}, bind={"w": matrix})
    bundle = bundled(plan, tmp_path, B=[1, 3, 8], metadata={"name": "ü"})
    assert (tmp_path / "model.jaxrt").stat().st_size < 1.1 * matrix.nbytes
    assert (bundle.sizes, bundle.metadata) == ([{"B": 1}, {"B": 3}, {"B": 8}], {"name": "ü"})
    assert [(port.name, port.shape) for port in bundle.outputs(1)] == [
        ("output.left", (3, 700)),
        ("output.right[0]", (3,)),
    ]
    x = matrix.T[:3].copy()
    got = bundle.session().run({"x": x, "n": np.arange(3)})
    assert_allclose(got.left, x @ matrix, atol=1e-3)
    assert (got.right[0].tolist(), got.right[1]) == ([False, False, True], None)
    with pytest.raises(jaxrt.InputError, match="does not fit int32"):
        bundle.session().run({"x": x, "n": np.full(3, 2**40)})


def test_what_cannot_be_bundled_is_refused_and_leaves_the_old_file(tmp_path):
    (path := tmp_path / "model.jaxrt").write_bytes(b"old")
    with pytest.raises(jaxrt.InputError, match=r"Name those of B"):
        jaxrt.Plan(jnp.sin, "f32[B]").bundle(path)
    with pytest.raises(jaxrt.Error, match=r"pure_callback.*test_bundles\.py"):
        jaxrt.Plan(lambda x: jax.pure_callback(np.sin, x, x), "f32[2]").bundle(path)
    for value in (np.float32(1), float("nan")):
        with pytest.raises(jaxrt.InputError, match="metadata is not JSON"):
            jaxrt.Plan(jnp.sin, "f32[2]").bundle(path, {"gain": value})
    assert path.read_bytes() == b"old"


def test_a_file_that_is_damaged_or_newer_is_refused(tmp_path):
    bundled(jaxrt.Plan(lambda x: x @ HEAD, "f32[3]"), tmp_path).verify()
    data = (tmp_path / "model.jaxrt").read_bytes()

    def opened(content):
        (path := tmp_path / str(hash(content))).write_bytes(content)
        return jaxrt.native.load(path)

    faults = {
        "cut short": data[:-1],
        "goes on after": data + bytes(8),
        "index has changed": data[:99] + b"\xff" + data[100:],
        f"format version {VERSION + 1}.*Upgrade": data[:8] + bytes([VERSION + 1]) + data[9:],
        "not a bundle": json.dumps({"a": 1}).encode(),
    }
    for message, content in faults.items():
        with pytest.raises(jaxrt.CheckpointError, match=message):
            opened(content)
    with pytest.raises(jaxrt.CheckpointError, match="weights have changed"):
        opened(data[:-999] + b"\xff" + data[-998:]).verify()
    with pytest.raises(jaxrt.CheckpointError, match="No such file"):
        jaxrt.native.load(tmp_path / "none")


def test_sessions_on_many_threads_share_a_bundle(striding):
    x, results = sequence(300), []

    def work():
        stream = striding[1].session()
        results.append([*(stream.push(chunk) for chunk in np.split(x, 100, 1)), stream.flush()])

    threads = [threading.Thread(target=work) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(results) == 4
    for pieces in results:
        check_joined(pieces, strided(x))


def test_the_stored_samples_go_on(decoding):
    bundle, x, memory = jaxrt.native.load(SAMPLES / "decoder-v1.jaxrt"), sequence(13), sequence(5, seed=1)
    bundle.verify()
    for reader in (bundle, decoding[0]):
        stream = reader.from_bytes((SAMPLES / "decoder-v1.state").read_bytes())
        check_joined([stream.push(x[:, 5:], None), stream.flush()], decode(x, memory)[:, 4:])


def test_an_install_without_a_compiler_says_why_it_has_no_bundles(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "FOLDER", tmp_path)
    library.library.cache_clear()
    for attempt in (jaxrt.native.load, jaxrt.Plan(jnp.sin, "f32[2]").bundle):
        with pytest.raises(jaxrt.Error, match=r"without a C\+\+ compiler"):
            attempt(tmp_path / "model.jaxrt")
