import contextlib
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrt
from tests import processes
from tests.runtime import two_processes
from tests.runtime.trainees import train

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


def test_meshes_of_four_devices():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "on_four_devices.py"]
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("device", ["cpu", "cpu:0", jax.devices("cpu")[0]], ids=str)
def test_a_plan_runs_on_the_device_that_it_is_given(device):
    y = jaxrt.Plan(lambda x: x + 1, "f32[]", device=device).run(1.0)
    assert (y, y.devices()) == (2, {jax.devices("cpu")[0]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "abacus"}, "no device 'abacus'; JAX has .*:0"),
        ({"device": "cpu:999"}, "no device 'cpu:999'"),
        ({"mesh": (2, 2)}, "must be a jax.sharding.Mesh"),
        ({"device": "cpu", "mesh": jax.sharding.Mesh(np.array(jax.devices()), ("all",))}, "not both"),
    ],
)
def test_a_place_that_is_not_there_is_refused(options, message):
    with pytest.raises(jaxrt.Error, match=message):
        jaxrt.Plan(lambda x: x, "f32[]", **options)


@contextlib.contextmanager
def pair(home, until):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def start(rank):
        arguments = port, rank, home / "run", until
        return processes.started(home / f"{rank}.log", two_processes.__file__, *arguments, platforms="cpu")

    with start(0) as first, start(1) as second:
        yield first, second


def test_two_processes_train_one_model_and_one_resumes_it_after_a_death(tmp_path):
    def logged(rank=0):
        lines = re.findall(r"^step (\d+) (\S+)\n", (tmp_path / f"{rank}.log").read_text(), re.MULTILINE)
        return {int(step): float(loss) for step, loss in lines}

    plan = two_processes.make_plan()
    want = dict(enumerate(train(plan.session(), 100), 1))
    with pair(tmp_path, 3) as both:
        for rank, process in enumerate(both):
            process.join(processes.PATIENCE)
            assert process.exitcode == 0, (tmp_path / f"{rank}.log").read_text()
            assert_allclose(list(logged(rank).values()), [want[1], want[2], want[3]], atol=1e-5)
    assert jaxrt.Checkpoints(tmp_path / "run").steps == [2, 3]

    # These go back to step 2 and carry on. One dies just after a save has begun.
    with pair(tmp_path, 90) as (first, second):
        processes.wait_until(lambda: 5 in logged(), first, tmp_path / "0.log")
        second.kill()
        time.sleep(1)  # For the survivor to do any harm that it would.
    assert_allclose(list(logged().values()), [want[step] for step in logged()], atol=1e-5)
    assert (tmp_path / "run" / "3.abandoned").is_dir()
    with jaxrt.Checkpoints(tmp_path / "run") as checkpoints:
        session = checkpoints.resume(plan)
        start = session.turns
        assert start >= 4
        assert_allclose(train(session, start + 3), [want[start + n] for n in (1, 2, 3)], atol=1e-5)
        checkpoints.save(session)
