"""Runs and states pass between jaxrt and plain Orbax, and neither harms the other's."""

import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from numpy.testing import assert_allclose, assert_array_equal
from orbax.checkpoint import v1
from orbax.checkpoint.options import AtomicityMode, AtomicityOptions

import jaxrt
from tests.runtime.test_settings import python

pytestmark = pytest.mark.slow

BATCHES = np.random.default_rng(0).normal(size=(8, 5, 3)).astype(np.float32)


def by_manager(folder, step, **items):
    with ocp.CheckpointManager(folder) as manager:
        saves = {name: ocp.args.StandardSave(tree) for name, tree in items.items()}
        manager.save(step, args=saves["state"] if len(saves) == 1 else ocp.args.Composite(**saves))


def by_checkpointer(folder, step, **items):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / f"checkpoint_{step}", items.get("state", items))


def by_v1(folder, step, **items):
    with v1.training.Checkpointer(folder) as checkpointer:
        checkpointer.save(step, items.get("state", items))


WRITERS = [by_manager, by_checkpointer, by_v1]


def linen_state(width=3, tx=None):
    dense = nn.Dense(width)
    params = dense.init(jax.random.key(0), BATCHES[0])
    return TrainState.create(apply_fn=dense.apply, params=params, tx=tx or optax.adam(0.1))


@jax.jit
def linen_step(state, x):
    loss, gradients = jax.value_and_grad(lambda p: ((state.apply_fn(p, x) - 1) ** 2).mean())(state.params)
    return state.apply_gradients(grads=gradients), loss


def linen_run(steps):
    state, losses = linen_state(), []
    for x in BATCHES[:steps]:
        state, loss = linen_step(state, x)
        losses.append(loss)
    return state, losses


def linen_plan(**options):
    return jaxrt.Plan(linen_step, "f32[5,3]", carry=linen_state(**options))


def nnx_parts():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(3, 3, rngs=rngs), nnx.Dropout(0.3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
    model = nnx.Sequential(*layers)
    return {"model": model, "optimizer": nnx.Optimizer(model, optax.adamw(0.1), wrt=nnx.Param)}


def nnx_step(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(lambda model: ((model(x) - x) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("write", WRITERS)
def test_a_linen_run_goes_on_with_the_losses_of_the_unbroken_one(write, tmp_path):
    for step in (2, 4):
        write(tmp_path / "old", step, state=linen_run(step)[0])
    before, plan, losses = contents(tmp_path / "old"), linen_plan(), []
    for turns in (4, 6):
        with jaxrt.Checkpoints(tmp_path / "new") as checkpoints:
            session = checkpoints.resume(plan, start=tmp_path / "old")
            assert session.turns == turns
            losses += [session.run(x) for x in BATCHES[turns : turns + 2]]
            checkpoints.save(session)
    assert_allclose(losses, linen_run(8)[1][4:], rtol=1e-5)
    assert contents(tmp_path / "old") == before


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("form", [nnx.state, lambda x: nnx.to_pure_dict(nnx.state(x))])
def test_an_nnx_run_goes_on_with_its_optimizer_statistics_and_dropout(write, form, tmp_path):
    parts, step = nnx_parts(), nnx.jit(nnx_step)
    for x in BATCHES[:4]:
        step(*parts.values(), x)
    write(tmp_path / "old", 4, net=form(parts["model"]), opt=form(parts["optimizer"]))
    with jaxrt.Checkpoints(tmp_path / "new") as checkpoints:
        session = checkpoints.resume(
            jaxrt.Plan(nnx_step, "f32[5,3]", bind=nnx_parts()), start=tmp_path / "old"
        )
    want = [step(*parts.values(), x) for x in BATCHES[4:]]
    assert_allclose([session.run(x) for x in BATCHES[4:]], want, rtol=1e-4)
    assert_allclose(session.extract("model").layers[2].var[...], parts["model"].layers[2].var[...], rtol=1e-4)


def test_a_carried_pair_finds_its_parts_under_any_names(tmp_path):
    def step(pair, x):
        state, loss = linen_step(linen_state().replace(params=pair[0], opt_state=pair[1]), x)
        return (state.params, state.opt_state), loss

    state, fresh = linen_run(4)[0], linen_state()
    by_manager(tmp_path / "old", 4, weights=state.params, adam=state.opt_state)
    plan = jaxrt.Plan(step, "f32[5,3]", carry=(fresh.params, fresh.opt_state))
    with jaxrt.Checkpoints(tmp_path / "new") as checkpoints:
        session = checkpoints.resume(plan, start=tmp_path / "old" / "4")
    assert_allclose([session.run(x) for x in BATCHES[4:]], linen_run(8)[1][4:], rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "leaf"),
    [
        ({"width": 2}, r"type +carry\.params\.params\.kernel"),
        ({"tx": optax.sgd(0.1)}, r"unused .*opt_state\.0\.count"),
        ({"tx": optax.sgd(0.1, 0.9)}, r"missing +carry\.opt_state\.0\.trace"),
    ],
)
def test_a_start_that_does_not_fit_names_its_leaves_and_changes_no_folder(options, leaf, tmp_path):
    by_manager(tmp_path / "old", 2, state=linen_run(2)[0])
    before = contents(tmp_path)
    with jaxrt.Checkpoints(tmp_path / "new") as checkpoints, pytest.raises(jaxrt.CheckpointError, match=leaf):
        checkpoints.resume(linen_plan(**options), start=tmp_path / "old")
    assert contents(tmp_path) == before


def test_a_start_with_another_frozen_part_is_refused(tmp_path):
    def step(teacher, total, x):
        return total + teacher["gain"] * x, total

    by_checkpointer(tmp_path / "old", 3, teacher={"gain": jnp.ones(2)}, carry=jnp.ones(2))
    plan = jaxrt.Plan(step, "f32[2]", bind={"teacher": {"gain": jnp.zeros(2)}}, carry=jnp.zeros(2))
    with pytest.raises(jaxrt.CheckpointError, match=r"never writes:\n  teacher\.gain"):
        jaxrt.Checkpoints(tmp_path / "new").resume(plan, start=tmp_path / "old")


def test_a_start_that_is_not_there_is_no_fresh_run(tmp_path):
    (tmp_path / "empty").mkdir()
    for name in ("missing", "empty"):
        with pytest.raises(jaxrt.CheckpointError, match=name):
            jaxrt.Checkpoints(tmp_path / "new").resume(linen_plan(), start=tmp_path / name)


@pytest.mark.parametrize("write", WRITERS)
def test_another_tools_run_is_left_alone_and_is_not_called_damaged(write, tmp_path):
    write(tmp_path, 2, state=linen_run(2)[0])
    before, plan = contents(tmp_path), linen_plan()
    with jaxrt.Checkpoints(tmp_path, keep=1) as checkpoints:
        calls = [lambda: checkpoints.resume(plan), lambda: checkpoints.save(plan.session())]
        for call in calls[:1] if write is by_checkpointer else calls:  # Its steps have names of their own.
            with pytest.raises(jaxrt.CheckpointError, match="start=") as error:
                call()
            assert "damaged" not in str(error.value) and "remove" not in str(error.value)
    assert contents(tmp_path) == before


def test_the_first_step_that_another_tool_is_writing_is_not_cleared_away(tmp_path):
    by_manager(tmp_path, 2, state=linen_state())
    (tmp_path / "2").rename(tmp_path / "2.orbax-checkpoint-tmp")
    before = contents(tmp_path)
    with pytest.raises(jaxrt.CheckpointError, match="not a run that Checkpoints wrote"):
        jaxrt.Checkpoints(tmp_path).save(linen_plan().session())
    assert contents(tmp_path) == before


@pytest.mark.parametrize("mode", [AtomicityMode.COMMIT_FILE, None])
def test_an_unfinished_step_is_not_the_newest(mode, tmp_path):
    options = ocp.CheckpointManagerOptions(atomicity_options=mode and AtomicityOptions(mode=mode))
    with ocp.CheckpointManager(tmp_path / "old", options=options) as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.StandardSave(linen_run(step)[0]))
    last = tmp_path / "old" / "2"
    if mode:
        (last / "commit_success.txt").unlink()
    else:
        shutil.move(last, last.with_name("2.orbax-checkpoint-tmp"))
    with pytest.warns(UserWarning, match="passed over") if mode else np.errstate():
        session = jaxrt.Checkpoints(tmp_path / "new").resume(linen_plan(), start=tmp_path / "old")
    assert session.turns == 1 and session.extract("carry").step == 1


def test_orbax_without_jaxrt_restores_the_last_step_of_a_run(tmp_path):
    def step(frozen, total, x):
        return {"sum": total["sum"] + frozen["gain"] * x}, ()

    plan = jaxrt.Plan(step, "f32[]", bind={"frozen": {"gain": jnp.arange(2.0)}}, carry={"sum": jnp.zeros(2)})
    with jaxrt.Checkpoints(tmp_path) as checkpoints:
        session = plan.session()
        for _ in range(3):
            session.run(1.0)
            checkpoints.save(session)
        session = checkpoints.restore(plan, 1)
        session.run(5.0)
        checkpoints.save(session)  # This leaves abandoned steps beside the weights.
    code = f"""
import sys
import orbax.checkpoint as ocp
from orbax.checkpoint import v1
manager = ocp.CheckpointManager({str(tmp_path)!r})
newer = v1.training.Checkpointer({str(tmp_path)!r}).load()
older = manager.restore(manager.latest_step())["state"]
print(manager.all_steps(), *(tree["tensors"]["carry.sum"].tolist() for tree in (older, newer)))
assert "jaxrt" not in sys.modules
"""
    assert "[1, 2] [0.0, 6.0] [0.0, 6.0]" in python(code).stdout


@pytest.mark.parametrize(
    ("make", "target"),
    [
        (lambda: linen_run(2)[0], lambda _: linen_state()),
        (lambda: {"a": [np.arange(3.0), (np.int32(2), 1.5)], "key": jax.random.key(3)}, lambda tree: tree),
        (nnx_parts, lambda parts: {name: nnx.state(part) for name, part in parts.items()}),
    ],
)
def test_a_nested_save_restores_into_its_own_tree(make, target, tmp_path):
    def leaves(tree):
        return [jaxrt.tensor.keys.unwrap_key(jnp.asarray(leaf)) for leaf in jax.tree.leaves(tree)]

    tree = make()
    jaxrt.save(tmp_path / "saved", tree, nested=True)
    like = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, np.generic) else x, target(tree))
    for again in (
        ocp.StandardCheckpointer().restore(tmp_path / "saved", like),
        jaxrt.load(tmp_path / "saved", tree),
    ):
        for got, want in zip(leaves(again), leaves(tree), strict=True):
            assert_array_equal(got, want)


def test_a_nested_save_is_only_for_orbax_folders(tmp_path):
    with pytest.raises(jaxrt.CheckpointError, match="nested=True writes an Orbax folder"):
        jaxrt.save(tmp_path / "a.safetensors", {"w": np.ones(2)}, nested=True)


@pytest.mark.parametrize("pushed", [0, 3, 4])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("with_target", [False, True])
def test_a_streams_state_goes_through_orbaxs_checkpointer(pushed, frozen, with_target, tmp_path):
    plan, x = jaxrt.Plan(jnp.cumsum, "f32[T]").pulse("T", 2), np.arange(1, 9, dtype=np.float32)
    stream = plan.session()
    if pushed:
        stream.push(x[:pushed])
    state = stream.freeze() if frozen else stream.state
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        resumed = plan.session(checkpointer.restore(tmp_path / "state", state if with_target else None))
    assert_array_equal(resumed.push(x[pushed:]), x.cumsum()[pushed // 2 * 2 :])
    assert resumed.turns == stream.turns + 1


@pytest.mark.parametrize("with_target", [False, True])
def test_a_state_with_random_streams_goes_through_orbaxs_checkpointer(with_target, tmp_path):
    plan = jaxrt.Plan(nnx_step, "f32[B,3]", bind=nnx_parts())
    session = plan.session()
    session.run(BATCHES[0])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", session.freeze())
        checkpointer.wait_until_finished()
        state = checkpointer.restore(tmp_path / "state", plan.session().freeze() if with_target else None)
    assert plan.session(state).run(BATCHES[1]) == session.run(BATCHES[1])
