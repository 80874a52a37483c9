import json
import shutil
import subprocess
import sys
from collections import namedtuple
from pathlib import Path
from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrt
from jaxrt.formats.saved import artifact
from tests.runtime.subjects import XS, Memory, attend, sequence, smooth, turns

SAMPLES = Path(__file__).parents[1] / "samples"


def reloaded(plan, path, **sizes):
    plan.export(path, **sizes)
    return jaxrt.Plan.load(path)


def test_an_exported_plan_has_the_same_state_weights_and_seeds(plan, tmp_path):
    loaded = reloaded(plan, tmp_path / "plan")
    assert_allclose(turns(loaded.session().run), turns(Memory()), atol=1e-6)
    session = plan.session(seed=3)
    head = turns(session.run, XS[:2])
    session.freeze().save(tmp_path / "state")
    pool = loaded.pool(2)
    lane = pool.open(seed=3)
    assert_allclose(turns(lambda x: pool.run({lane: x})[lane], XS[:2]), head, atol=1e-6)
    assert_allclose(turns(loaded.restore(tmp_path / "state").run), turns(session.run), atol=1e-6)
    with jaxrt.open_checkpoint(tmp_path / "plan") as checkpoint:
        assert_array_equal(checkpoint["mix.bias"].numpy(), plan.weights["mix.bias"])


class Pair(NamedTuple):
    mean: jax.Array
    rest: dict


def test_symbols_and_pytrees_survive(tmp_path):
    weight = jnp.arange(3, dtype=jnp.bfloat16)

    def model(batch, key):
        x = batch["x"] * weight + jax.random.normal(key, (3,))
        return Pair(x.mean(0), {1: x[1:], 2: None})

    key = jax.random.key(0)
    loaded = reloaded(jaxrt.Plan(model, {"x": "f32[2*T+1,3]"}, key), tmp_path / "plan")
    for length in (3, 9):
        batch = {"x": sequence(length)[0]}
        got, want = loaded.run(batch, key), model(batch, key)
        assert_allclose(got.mean, want.mean, atol=1e-6)
        assert_allclose(got.rest[1], want.rest[1], atol=1e-6)


def test_a_named_tuple_is_matched_by_its_fields(tmp_path):
    plan = jaxrt.Plan(lambda ps: ps[0].mean - 2 * ps[0].rest["x"], [Pair("f32[T]", {"x": "f32[T]"})])
    loaded, mean, rest = reloaded(plan, tmp_path / "plan"), np.array([1.0, 2.0]), {"x": np.array([3.0, 5.0])}
    swapped = namedtuple("Swapped", "rest mean")
    for given in (Pair(mean, rest), swapped(rest, mean), {"rest": rest, "mean": mean}):
        assert_array_equal(loaded.run([given]), [-5, -8])
    for given in (namedtuple("Other", "rest median")(rest, mean), (mean, rest), Pair(mean, {"y": mean})):
        with pytest.raises(jaxrt.InputError, match=r"do not have the structure .*mean=float32\[T\]"):
            loaded.run([given])


def test_only_a_named_tuple_among_the_inputs_needs_version_2(tmp_path):
    for version, spec in ((1, ["f32[2]"]), (2, [{"pair": Pair("f32[2]", None)}])):
        jaxrt.Plan(lambda xs: Pair(*jax.tree.leaves(xs), None), spec).export(tmp_path / "plan")
        assert json.loads((tmp_path / "plan/plan.json").read_text())["version"] == version
    given = {"a": np.array([1.0, 2.0]), "b": np.array([3.0, 5.0])}
    assert_array_equal(jaxrt.Plan.load(SAMPLES / "plan-v2").run(given), 2 * given["a"] + given["b"])


def test_a_stream_and_a_pool_take_named_tuples(tmp_path):
    plan = jaxrt.Plan(lambda p: smooth(p.mean) + p.rest, Pair("f32[1,T,3]", "f32[1,T,3]")).pulse("T", 1)
    loaded, x = reloaded(plan, tmp_path / "plan"), Pair(sequence(4), sequence(4, seed=1))
    stream, pool = loaded.session(), loaded.pool(2)
    lane = pool.open()
    for frames in ([stream.push(x), stream.flush()], [pool.push({lane: x})[lane], pool.close(lane)]):
        assert_allclose(np.concatenate(frames, 1), smooth(x.mean) + x.rest, atol=1e-6)


def test_an_input_with_fields_that_are_not_arrays_is_refused(tmp_path):
    @flax.struct.dataclass
    class Scaled:
        x: jax.Array
        scale: int = flax.struct.field(pytree_node=False)

    with pytest.raises(jaxrt.Error, match="cannot export a Scaled among the inputs"):
        jaxrt.Plan(lambda s: s.x * s.scale, Scaled("f32[2]", 3)).export(tmp_path / "plan")


@pytest.mark.parametrize(
    "model", [lambda x: x * 2 if x.shape[0] == 5 else x, lambda x: x * np.arange(x.shape[0])]
)
def test_a_model_that_depends_on_a_size_is_exported_only_for_named_ones(model, tmp_path):
    plan = jaxrt.Plan(model, "f32[T]")
    with pytest.raises(jaxrt.Error, match=r"T=\[32, 128\]"):
        plan.export(tmp_path / "plan")
    loaded = reloaded(plan, tmp_path / "plan", T=[4, 5])
    for length in (4, 5):
        assert_array_equal(loaded.run(np.ones(length)), model(np.ones(length)))
    with pytest.raises(jaxrt.InputError, match="exported for T=4; T=5"):
        loaded.run(np.ones(6))


@pytest.mark.parametrize(("model", "pulse", "capacity"), [(smooth, 3, None), (attend, 1, 64)])
@pytest.mark.slow
def test_an_exported_stream_is_exact_at_any_length(model, pulse, capacity, tmp_path):
    pulsed = jaxrt.Plan(model, "f32[B,T,3]").pulse("T", pulse, capacity)
    with pytest.raises(jaxrt.InputError, match="B=1"):
        pulsed.export(tmp_path / "plan")
    loaded = reloaded(pulsed, tmp_path / "plan", B=1)
    for length in (2, 64 if capacity else 1001):
        assert_allclose(loaded.run(sequence(length)), model(sequence(length)), atol=1e-3)
    x, stream, pool = sequence(9), pulsed.session(), loaded.pool(2)
    head = stream.push(x[:, :4])
    lane = pool.open(stream.freeze())
    pieces = [head, pool.push({lane: x[:, 4:]})[lane], pool.close(lane)]
    assert_allclose(np.concatenate(pieces, 1), model(x), atol=1e-5)


def test_what_the_first_release_stored_still_runs_and_without_flax():
    code = f"""
import sys, numpy as np, jaxrt
plan = jaxrt.Plan.load({str(SAMPLES / "plan-v1")!r})
stream = plan.restore({str(SAMPLES / "stream-v1")!r})
print(np.concatenate([stream.push(np.ones((1, 2, 3))), stream.flush()], 1).tolist())
assert "flax" not in sys.modules
"""
    printed = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    x = np.concatenate([sequence(5), np.ones((1, 2, 3), np.float32)], 1)
    assert_allclose(json.loads(printed), smooth(x)[:, 3:], atol=1e-5)
    live = jaxrt.Plan(smooth, "f32[1,T,3]").pulse("T", 2).restore(SAMPLES / "stream-v1")
    assert_allclose(np.concatenate([live.push(x[:, 5:]), live.flush()], 1), smooth(x)[:, 3:], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (
            "program-0.stablehlo",
            lambda data: data[:-9],
            "program-0.stablehlo is missing, cut short or edited",
        ),
        ("state.safetensors", lambda data: data[:-1] + b"?", "state.safetensors is missing, cut short"),
        ("plan.json", lambda data: data[:99], "damaged or cut short"),
        ("plan.json", lambda data: data.replace(b'"pulse": 2', b'"pulse": 4'), "plan.json .* edited"),
        ("plan.json", lambda data: data.replace(b'"version": 1', b'"version": 9'), "Upgrade jaxrt"),
    ],
)
def test_a_damaged_or_newer_artifact_is_named(name, damage, message, tmp_path):
    path = shutil.copytree(SAMPLES / "plan-v1", tmp_path / "plan")
    (path / name).write_bytes(damage((path / name).read_bytes()))
    with pytest.raises(jaxrt.CheckpointError, match=message):
        jaxrt.Plan.load(path)


def test_a_module_that_this_jax_cannot_run_names_the_one_that_can(tmp_path):
    stored = artifact.read_artifact(SAMPLES / "plan-v1")
    stored.facts["streams"][0]["steps"][0].update(convention=99, jax="9.9.9")
    artifact.write_artifact(tmp_path / "plan", stored)
    with pytest.raises(jaxrt.CheckpointError, match=r"jax==9\.9\.9"):
        jaxrt.Plan.load(tmp_path / "plan")


def test_export_replaces_nothing_but_an_artifact(plan, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(jaxrt.CheckpointError, match="something other than an exported plan"):
        plan.export(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_side_effect_is_refused_with_its_line(tmp_path):
    with pytest.raises(jaxrt.Error, match=r"test_export\.py:\d+.*side effect"):
        jaxrt.Plan(lambda x: jax.debug.print("{}", x), "f32[]").export(tmp_path / "plan")


def test_a_64_bit_artifact_is_never_narrowed(tmp_path):
    with jax.enable_x64(True):
        jaxrt.Plan(lambda x: x + 1e-12, "f64[]").export(tmp_path / "plan")
        assert float(jaxrt.Plan.load(tmp_path / "plan").run(1.0)) == 1 + 1e-12
    with pytest.raises(jaxrt.CheckpointError, match="jax_enable_x64"):
        jaxrt.Plan.load(tmp_path / "plan")
