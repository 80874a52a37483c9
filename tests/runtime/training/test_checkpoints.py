import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jaxrt
from jaxrt import CheckpointError, Checkpoints
from jaxrt.formats.saved.run import Run
from tests.runtime import trainees
from tests.runtime.test_settings import python
from tests.runtime.trainees import batch, bits, train

SAMPLE = Path(__file__).parents[1] / "samples" / "run-v1"


def counter(rate=0.5, size=2):
    """After `n` turns, `carry` holds `n * rate`."""
    bind = {"rate": np.float32(rate)}
    return jaxrt.Plan(lambda rate, total: (total + rate, total[0]), bind=bind, carry=np.zeros(size, "f4"))


def advance(session, until):
    while session.turns < until:
        session.run()
    return session


def total(session):
    return float(session.state.tensors["carry"][0])


def names(folder):
    return sorted(entry.name for entry in folder.iterdir() if entry.name[0].isdigit())


@pytest.fixture(scope="module")
def plan():
    return counter()


@pytest.fixture
def run(tmp_path):
    """A copy of the stored run of `counter()`, which has steps 2 and 4."""
    return Path(shutil.copytree(SAMPLE, tmp_path / "run"))


def linen_plan():
    return jaxrt.Plan(trainees.linen_step, *batch(0), carry=trainees.linen_state())


@pytest.mark.parametrize("make", [trainees.nnx_plan, linen_plan])
@pytest.mark.slow
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(make, tmp_path):
    plan = make()
    want = train(unbroken := plan.session(), 9)
    with Checkpoints(tmp_path, keep=2) as checkpoints:
        session = checkpoints.resume(plan)
        for until in (1, 3, 5):
            train(session, until)
            checkpoints.save(session)
        train(session, 8)
    with Checkpoints(tmp_path) as checkpoints:
        assert checkpoints.steps == [3, 5]
        session = checkpoints.resume(plan)
    assert train(session, 9) == want[5:]
    assert bits(session.state.tensors) == bits(unbroken.state.tensors)


def test_a_plan_trains_as_nnx_jit_does():
    objects, step = trainees.nnx_objects().values(), nnx.jit(trainees.nnx_step)
    want = [step(*objects, *batch(n)) for n in range(6)]
    assert_allclose(train(trainees.nnx_plan().session(), 6), want, atol=1e-5)


def test_a_save_returns_at_once_and_is_of_the_state_at_that_moment(tmp_path, monkeypatch):
    plan, go, start = counter(size=8192), threading.Event(), Run.start
    monkeypatch.setattr(Run, "start", lambda *arguments: go.wait(60) and start(*arguments))
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(session := advance(plan.session(), 2))
        assert (total(advance(session, 6)), names(tmp_path)) == (3, [])
        go.set()
        assert total(checkpoints.resume(plan)) == 1


def test_the_stored_sample_resumes(plan, run):
    with Checkpoints(run) as checkpoints:
        assert (checkpoints.steps, checkpoints.metadata(2)) == ([2, 4], {"loss": 0.25})
        assert total(advance(checkpoints.resume(plan), 5)) == 2.5
    loaded = jaxrt.load(run, {"rate": np.float32(0), "carry": np.zeros(2, "f4")})
    assert (loaded["rate"], list(loaded["carry"])) == (0.5, [2, 2])


def test_a_run_from_a_newer_jaxrt_is_refused(plan, run):
    (run / "run.json").write_text(json.dumps({"version": 2, "steps": [2, 4]}))
    with Checkpoints(run) as checkpoints, pytest.raises(CheckpointError, match="version 2.*Upgrade"):
        checkpoints.resume(plan)


def test_metadata_may_hold_arrays_and_is_copied(plan, tmp_path):
    with Checkpoints(tmp_path) as checkpoints:
        metadata = {"loss": jax.numpy.float32(0.5), "seen": np.arange(2), "note": ["é", 2**70]}
        checkpoints.save(plan.session(), metadata)
        metadata["note"].clear()
        with pytest.raises(CheckpointError, match="metadata cannot be stored.*holds a set"):
            checkpoints.save(plan.session(), {"bad": {1}})
        assert checkpoints.metadata(0) == {"loss": 0.5, "seen": [0, 1], "note": ["é", 2**70]}
        with pytest.raises(CheckpointError, match=r"no step 1; it has \[0\]"):
            checkpoints.metadata(1)


def test_weights_are_written_once_and_keep_spares_other_files(plan, run):
    (run / "1").mkdir()
    (run / "1" / "notes.txt").write_text("mine")
    before = (run / "weights").stat().st_ino
    with Checkpoints(run, keep=1) as checkpoints:
        checkpoints.save(advance(checkpoints.resume(plan), 5))
    assert (names(run), (run / "weights").stat().st_ino) == (["1", "5"], before)
    with jaxrt.open_checkpoint(run) as checkpoint:
        assert sorted(checkpoint) == ["state.tensors.carry", "state.weights.rate"]


def test_saving_a_step_again_replaces_it(plan, run):
    with Checkpoints(run) as checkpoints:
        session = checkpoints.resume(plan)
        session.update({"carry": np.full(2, 7, "f4")})
        checkpoints.save(session, "again")
        assert (checkpoints.steps, checkpoints.metadata(4)) == ([2, 4], "again")
        assert total(checkpoints.resume(plan)) == 7


def test_going_back_sets_later_steps_aside(plan, run):
    with Checkpoints(run) as checkpoints:
        checkpoints.save(advance(checkpoints.resume(plan), 5))
        session = checkpoints.restore(plan, 2)
        for until in (3, 5):
            checkpoints.save(advance(session, until), "second try")
        assert (checkpoints.steps, checkpoints.metadata(5)) == ([2, 3, 5], "second try")
    assert names(run) == ["2", "3", "4.abandoned", "5", "5.abandoned"]
    assert total(plan.restore(run / "4.abandoned")) == 2


def test_a_look_at_an_old_step_abandons_nothing(plan, run):
    with Checkpoints(run) as checkpoints:
        session, old = checkpoints.resume(plan), checkpoints.restore(plan, 2)
        checkpoints.save(advance(session, 5))
        assert (checkpoints.steps, total(old)) == ([2, 4, 5], 1)


def test_a_session_that_is_behind_the_run_is_refused(plan, run):
    with Checkpoints(run, keep=1) as checkpoints:
        with pytest.raises(CheckpointError, match="has step 4, and this session is at 1.*resume"):
            checkpoints.save(advance(plan.session(), 1))
        assert checkpoints.steps == [2, 4]


@pytest.mark.parametrize(
    ("options", "resuming", "saving"),
    [({"size": 3}, "does not fit this plan", "another model"), ({"rate": 1}, *["other weights"] * 2)],
)
def test_the_folder_of_another_model_is_refused(options, resuming, saving, plan, run):
    other = counter(**options)
    with Checkpoints(run, keep=1) as checkpoints:
        with pytest.raises(CheckpointError, match=resuming):
            checkpoints.resume(other)
        with pytest.raises(CheckpointError, match=saving):
            checkpoints.save(advance(other.session(), 5))
        assert (checkpoints.steps, total(checkpoints.resume(plan))) == ([2, 4], 2)


def test_a_second_trainer_can_only_read(plan, run):
    reader = Checkpoints(run)
    assert reader.steps == [2, 4]
    with Checkpoints(run) as first, Checkpoints(run) as second:
        for call in (lambda: second.resume(plan), lambda: second.save(second.restore(plan, 4))):
            with pytest.raises(CheckpointError, match="another trainer is using"):
                call()
        assert first.resume(plan).turns == 4
        first.close()
        assert second.resume(plan).turns == 4
        with pytest.raises(CheckpointError, match="closed"):
            first.resume(plan)


def still_under_orbaxs_name(run):
    shutil.copytree(run / "4", run / "6.orbax-checkpoint-tmp")


def only_the_folder(run):
    (run / "6").mkdir()


def without_the_last_file(run):
    shutil.copytree(run / "4", run / "6", ignore=shutil.ignore_patterns("commit_success.txt"))


@pytest.mark.parametrize("interrupt", [still_under_orbaxs_name, only_the_folder, without_the_last_file])
def test_a_half_written_step_is_skipped_and_can_be_saved_later(interrupt, plan, run):
    interrupt(run)
    with Checkpoints(run) as checkpoints:
        session = checkpoints.resume(plan)
        assert (checkpoints.steps, session.turns) == ([2, 4], 4)
        checkpoints.save(advance(session, 6))
        assert (checkpoints.steps, total(checkpoints.resume(plan))) == ([2, 4, 6], 3)
    assert not list(run.glob("*tmp*"))


def test_a_kill_during_the_first_save_leaves_a_new_run(plan, run):
    (run / "2").rename(run / "2.orbax-checkpoint-tmp")
    shutil.rmtree(run / "4")
    (run / "run.json").unlink()
    with Checkpoints(run) as checkpoints:
        assert checkpoints.resume(plan).turns == 0


def cut_short(step):
    for file in (step / "state").rglob("d/*"):
        os.truncate(file, file.stat().st_size // 2)


def emptied(step):
    shutil.rmtree(step)
    step.mkdir()


def without_metadata(step):
    (step / "_CHECKPOINT_METADATA").unlink()


def another_step(step):
    shutil.rmtree(step)
    shutil.copytree(step.parent / "2", step)


@pytest.mark.parametrize("damage", [cut_short, emptied, without_metadata, another_step])
def test_a_damaged_newest_step_is_named_with_the_way_back(damage, plan, run):
    damage(run / "4")
    with Checkpoints(run) as checkpoints:
        with pytest.raises(CheckpointError, match=r"(?s)from step 4.*move .*4 away.*restore\(plan, 2\)"):
            checkpoints.resume(plan)
        checkpoints.save(advance(checkpoints.restore(plan, 2), 4))
        assert total(checkpoints.resume(plan)) == 2


def test_a_run_never_starts_again_in_silence(plan, run):
    with Checkpoints(run) as checkpoints:
        shutil.rmtree(run / "4")
        assert checkpoints.resume(plan).turns == 2
        cut_short(run / "2")
        with pytest.raises(CheckpointError, match="It is the only step"):
            checkpoints.resume(plan)
        shutil.rmtree(run / "2")
        with pytest.raises(CheckpointError, match="no whole step: step 4 is missing.*use another folder"):
            checkpoints.resume(plan)


def test_other_checkpoints_are_neither_resumed_nor_lost(plan, run, tmp_path):
    (run / "4").rename(tmp_path / "step_4")
    for folder in (tmp_path, tmp_path / "step_4"):
        with Checkpoints(folder) as checkpoints, pytest.raises(CheckpointError, match="but not a run"):
            checkpoints.resume(plan)
    jaxrt.save(tmp_path / "new" / "weights", {"mine": np.arange(2)})
    with pytest.raises(CheckpointError, match="would be lost"), Checkpoints(tmp_path / "new") as checkpoints:
        checkpoints.save(plan.session())
    assert_array_equal(jaxrt.load(tmp_path / "new" / "weights", {"mine": np.zeros(2, "i4")})["mine"], [0, 1])


def test_bad_arguments_are_refused(plan, run):
    with pytest.raises(jaxrt.Error, match="keep is a number of steps"):
        Checkpoints(run, keep=0)
    with pytest.raises(jaxrt.Error, match="takes a session, and not a Plan"):
        Checkpoints(run).save(plan)
    with pytest.raises(CheckpointError, match="a file is there"):
        Checkpoints(run / "run.json").resume(plan)


FULL_DISK = """
import os, resource, signal, sys
import numpy as np, jaxrt

noise = np.random.default_rng(0).random(20_000, "f4")
session = jaxrt.Plan(lambda x: (x + 1, x[0]), carry=noise).session()
checkpoints = jaxrt.Checkpoints(sys.argv[1], keep=1)
checkpoints.save(session)
checkpoints.wait()

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
sys.dont_write_bytecode = True  # The limit would tear a .pyc.
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
session.run()
checkpoints.save(session)
try:
    checkpoints.save(session)
except jaxrt.CheckpointError as error:
    print(error)
print(checkpoints.steps, checkpoints.resume(session.plan).turns)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
checkpoints.save(session)
"""


def test_a_full_disk_fails_the_next_call_and_a_last_save_outlives_the_script(tmp_path):
    command = [sys.executable, "-c", FULL_DISK, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.stdout.splitlines() == [f"cannot write {tmp_path / '1'}: File too large", "[0] 0"]
    if (3, 12) <= sys.version_info < (3, 12, 3):  # These can start no thread while they exit.
        assert "the last save failed" in result.stderr and "0" in names(tmp_path)
    else:
        assert (result.returncode, result.stderr, names(tmp_path)) == (0, "", ["1"])


def test_a_worker_that_is_forked_during_a_save_ends_and_keeps_no_lock(tmp_path):
    python(f"""
import multiprocessing, threading
import jaxrt
from jaxrt.formats.saved.run import Run

fork, finish, forked = multiprocessing.get_context("fork"), Run.finish, threading.Event()
Run.finish = lambda *arguments: forked.wait() and finish(*arguments)
plan = jaxrt.Plan(lambda total, x: (total + x, total), "f32[]", carry=0.0)
ready, stop = fork.Event(), fork.Event()
worker = fork.Process(target=lambda: ready.set() or stop.wait(), daemon=True)
with jaxrt.Checkpoints({str(tmp_path)!r}) as checkpoints:
    checkpoints.save(plan.session())
    worker.start()
    ready.wait()
    forked.set()
assert jaxrt.Checkpoints({str(tmp_path)!r}).resume(plan).run(1.0) == 0
stop.set()
worker.join(60)
assert worker.exitcode == 0
""")
