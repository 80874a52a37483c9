import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxrt
from jaxrt import CheckpointError, Checkpoints
from jaxrt.models import from_pretrained
from jaxrt.models.text import stored
from tests.runtime.training.test_checkpoints import counter

pytestmark = pytest.mark.slow

W = {"w": np.ones(2, "f4")}


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_states_and_runs_in_a_bucket(scheme):
    if scheme == "s3" and not importlib.util.find_spec("s3fs"):
        pytest.skip("needs the s3 extra")
    command = [sys.executable, "-m", "tests.stores.confined", "tests/stores/cases.py", "-k", f"[{scheme}"]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def nothing_is_made(tmp_path, monkeypatch):
    """These addresses are refused before there is a client. With none to be had, none can run unconfined."""
    monkeypatch.setattr("jaxrt.formats.io.bucket.BucketPath.__init__", lambda *_: pytest.fail("it was taken"))
    (here := tmp_path / "cwd").mkdir()
    monkeypatch.chdir(here)
    yield
    assert not os.listdir(here)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("az://bucket/run", "az:// is not supported here. Use a local path, gs:// or s3://"),
        ("gcs://bucket/run", "gcs:// is not supported"),
        ("GS://bucket/run", "GS:// is not supported"),
        ("unheard-of://bucket/run", "unheard-of:// is not supported"),
        (Path("az://bucket/run"), "az:// is not supported"),
        (Path("gs://bucket/run"), "lost a slash.*Pass 'gs://bucket/run' as a string"),
        ("s3://", "not an address such as s3://bucket/folder"),
        ("gs://bucket/a/../b", "not an address"),
    ],
)
def test_an_address_that_cannot_work_is_refused(path, cause, nothing_is_made):
    plan = counter()
    for use in (
        lambda: jaxrt.save(path, W),
        lambda: jaxrt.save(path, W, nested=True),
        lambda: jaxrt.load(path, W),
        lambda: plan.session().freeze().save(path),
        lambda: plan.restore(path),
        lambda: Checkpoints(path),
    ):
        with pytest.raises(CheckpointError, match=cause):
            use()


@pytest.mark.parametrize("path", ["gs://bucket/x", Path("s3://bucket/x")])
def test_what_only_a_disk_can_hold_is_refused(path, nothing_is_made):
    for use in (counter().export, jaxrt.Plan.load, jaxrt.cache_compilations, from_pretrained):
        with pytest.raises(CheckpointError, match=r"must be on a local disk, and \w+://bucket/x is not"):
            use(path)
    for use in (stored.check_target, stored.read):
        with pytest.raises(CheckpointError, match="a saved conversation must be on a local disk"):
            use(Path(path))


def test_commands_make_no_folder_of_a_scheme(cli, tmp_path, nothing_is_made):
    config = "model: {factory: 'jax.numpy:tanh'}\ninputs: {x: 'f32[2]'}\n"
    (tmp_path / "a.yaml").write_text(config + "train: {folder: 'gs://bucket/run', dataset: digits}")
    status, _, error = cli("run", tmp_path / "a.yaml", "--sample")
    assert status == 1 and "train.folder" in error and "must be on a local disk" in error
    status, _, error = cli("run", tmp_path / "a.yaml", "--sample", "-o", "gs://bucket/y.npz")
    assert status == 1 and "an output file must be on a local disk" in error


def test_a_local_name_may_have_a_colon(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in ("trial-1:/w.npz", tmp_path / "gs:" / "w.npz"):
        jaxrt.save(path, W)
        assert np.load(path)["w"].tolist() == [1, 1]


def test_s3_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(jaxrt.Error, match="needs the `s3fs` package.*`s3` extra"):
        jaxrt.load("s3://bucket/run", W)
