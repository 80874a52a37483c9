import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from numpy.testing import assert_array_equal

from jaxrt import CheckpointError, open_checkpoint
from jaxrt.formats import (
    RUN_WEIGHTS,
    SavedState,
    encode_state,
    orbax_api,
    read_state,
    write_checkpoint,
    write_state,
)
from jaxrt.formats.io import atomic

STATE = SavedState(
    tensors={"cell.h": jnp.array([[1.5, -2]], jnp.bfloat16), "rngs.key": jax.random.key(3), "n": np.int32(4)},
    states={
        "delay/0": np.zeros((1, 0, 2), np.float32),
        "keys": jax.random.split(jax.random.key(1, impl="rbg")),
    },
    inputs={"0": np.arange(3.0)},
    weights={"cell.w": np.array([True, False])},
    resolved_symbols={"T": -1},
    turns=2**40,
    digest="abc",
    facts={"ended": False, "shapes": [[1, 2]]},
)


def described(saved):
    def leaf(array):
        data = jax.random.key_data(array) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else array
        return str(array.dtype), array.shape, np.asarray(data).tobytes()

    groups = ("tensors", "states", "inputs", "weights")
    return vars(saved) | {group: jax.tree.map(leaf, getattr(saved, group)) for group in groups}


def numbered(turns):
    return SavedState({"a": np.full(3, turns)}, {"b": np.full(1000, turns)}, turns=turns)


def assert_whole(path):
    saved = read_state(path)
    assert described(saved) == described(numbered(saved.turns))
    return saved.turns


def python(code, *arguments, **options):
    prelude = "import sys, numpy as np\nfrom jaxrt.formats import *\n"
    command = [sys.executable, "-c", prelude + code, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize(
    "saved", [STATE, SavedState(), SavedState(weights={})], ids=["full", "empty", "no weights"]
)
def test_a_state_comes_back_as_it_was_from_a_relative_path(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_state("runs/a b", saved)
    assert described(read_state(epath.Path("runs/a b"))) == described(saved)
    assert read_state("runs/a b", weights=False).weights is None


def test_the_first_stored_version_is_still_read():
    assert described(read_state(Path(__file__).parents[1] / "samples" / "state-v1")) == described(STATE)


def test_it_is_an_ordinary_orbax_checkpoint_whose_leaves_fill_a_model(tmp_path):
    write_state(tmp_path / "s", STATE)
    assert_array_equal(orbax_api().load(tmp_path / "s")["tensors"]["cell.h"], STATE.tensors["cell.h"])
    with open_checkpoint(tmp_path / "s") as checkpoint:
        assert checkpoint.format == "session" and "state.inputs.0" in checkpoint
        assert set(checkpoint.leaves()) == {*STATE.tensors, *STATE.weights}


def test_a_run_joins_its_newest_step_with_weights_of_the_same_digest(tmp_path):
    with orbax_api().training.Checkpointer(tmp_path) as checkpointer:
        for step in (2, 10):
            encoded = encode_state(numbered(step))
            checkpointer.save(step, encoded.tree, custom_metadata=encoded.custom_metadata)
    write_state(tmp_path / RUN_WEIGHTS, SavedState(weights={"w": np.ones(2)}))
    assert {n: r.numpy()[0] for n, r in open_checkpoint(tmp_path).leaves().items()} == {"a": 10, "w": 1}
    assert assert_whole(tmp_path / "2") == 2
    write_state(tmp_path / RUN_WEIGHTS, SavedState(weights={"w": np.ones(2)}, digest="other"))
    assert list(open_checkpoint(tmp_path).leaves()) == ["a"]
    with pytest.raises(CheckpointError, match="run of several steps"):
        read_state(tmp_path)


def test_damage_to_any_file_is_an_error_or_harmless_and_can_be_saved_over(tmp_path):
    saved = SavedState({"noise": np.random.default_rng(0).integers(0, 256, 5000, np.uint8)}, turns=1234)
    write_state(path := tmp_path / "state", saved)
    errors = 0
    for file in [file for file in path.rglob("*") if file.is_file() and file.stat().st_size]:
        data = file.read_bytes()
        middle = len(data) // 2
        flipped = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
        for damaged in (data[:middle], flipped, data.replace(b"1234", b"1235"), None):
            file.unlink() if damaged is None else file.write_bytes(damaged)
            try:
                assert described(read_state(path)) == described(saved)
            except CheckpointError as error:
                errors += 1
                assert str(path) in str(error)
        file.write_bytes(data)
    assert errors >= 12
    (path / "_CHECKPOINT_METADATA").write_text("{")
    write_state(path, numbered(1))
    assert assert_whole(path) == 1


def test_what_is_no_state_of_this_version_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="does not exist"):
        read_state(tmp_path / "s")
    write_checkpoint(tmp_path / "s", {})
    with pytest.raises(CheckpointError, match="not a saved session"):
        read_state(tmp_path / "s")
    stored = json.loads((tmp_path / "s" / "_CHECKPOINT_METADATA").read_text())
    stored["custom_metadata"]["jaxrt"] = {"version": 3}
    (tmp_path / "s" / "_CHECKPOINT_METADATA").write_text(json.dumps(stored))
    with pytest.raises(CheckpointError, match="version 3, from a newer jaxrt"):
        read_state(tmp_path / "s")


def test_saving_deletes_nothing_but_a_checkpoint(tmp_path):
    (tmp_path / "s").mkdir()
    write_state(tmp_path / "s", numbered(1))
    (notes := tmp_path / "s" / "notes.txt").write_text("mine")
    causes = {
        tmp_path: "holds 's'",
        notes.parent: "holds 'notes.txt'",
        notes: "a file is there",
        notes / "s": "is a file",
    }
    for path, cause in causes.items():
        with pytest.raises(CheckpointError, match=cause):
            write_state(path, numbered(2))
    assert notes.read_text() == "mine" and assert_whole(tmp_path / "s") == 1


def test_writers_and_a_reader_can_share_a_path(tmp_path):
    write_state(path := tmp_path / "s", numbered(0))
    writers = [
        threading.Thread(target=lambda: [write_state(path, numbered(turns)) for turns in range(1, 5)])
        for _ in range(2)
    ]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert_whole(path)
    assert assert_whole(path) == 4 and list(tmp_path.iterdir()) == [path]


SAVER = """
import os, resource, signal
from jaxrt.formats.io import atomic
orbax_api()
for line in sys.stdin:
    mode, first = line.split()
    if not os.fork():
        if mode == "renames":
            atomic._exchange = lambda *paths: False
        if mode == "full":
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            sys.dont_write_bytecode = True  # The limit would tear a .pyc.
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        try:
            for turns in range(int(first), 10**6):
                b = np.random.random(10_000) if mode == "full" else np.full(1000, turns)
                write_state(sys.argv[1], SavedState({"a": np.full(3, turns)}, {"b": b}, turns=turns))
                print(os.getpid(), turns, flush=True)
        except Exception as error:
            print(repr(error), flush=True)
        os._exit(0)
    os.wait()
    print("ended", flush=True)
"""


@pytest.fixture
def saver(tmp_path):
    """Forks a process for each line of input, which saves to `tmp_path / "s"` again and again."""
    with python(SAVER, tmp_path / "s", stdin=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=1) as process:
        yield process


def test_a_kill_or_a_full_disk_leaves_a_whole_state(saver, tmp_path):
    random, turns = np.random.default_rng(0), 0
    for mode in ["exchange", "renames"] * 4:
        print(mode, turns + 1, file=saver.stdin)
        pid, finished = map(int, saver.stdout.readline().split())
        time.sleep(random.uniform(0, 0.06))
        os.kill(pid, signal.SIGKILL)
        while (line := saver.stdout.readline()) != "ended\n":
            finished = int(line.split()[1])
        turns = assert_whole(tmp_path / "s")
        assert turns in (finished, finished + 1)
    print("full", turns + 1, file=saver.stdin)
    error = saver.stdout.readline()
    assert error.startswith("CheckpointError(") and "cannot write" in error and "File too large" in error
    assert saver.stdout.readline() == "ended\n"  # No traceback was logged.
    assert assert_whole(tmp_path / "s") == turns
    write_state(tmp_path / "s", numbered(0))
    assert [path.name for path in tmp_path.iterdir()] == ["s"]


def test_a_first_save_to_a_full_disk_gives_one_error(tmp_path):
    script = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
sys.dont_write_bytecode = True  # The limit would tear a .pyc.
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
assert "absl" not in sys.modules
try:
    write_state(sys.argv[1], SavedState({"a": np.random.random(10_000)}))
except Exception as error:
    print(error)
"""
    with python(script, tmp_path / "s", stderr=subprocess.STDOUT) as process:
        assert process.stdout.read() == f"cannot write {tmp_path / 's'}: File too large\n"
    assert not list(tmp_path.iterdir())


def test_a_swap_that_stopped_between_its_two_renames_is_read_and_repaired(tmp_path):
    write_state(path := tmp_path / "s", numbered(1))
    path.rename(atomic.spare(path))
    assert assert_whole(path) == 1 and open_checkpoint(path).metadata["turns"] == 1
    write_state(path, numbered(2))
    assert assert_whole(path) == 2 and list(tmp_path.iterdir()) == [path]


DISTRIBUTED = """
import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxrt import CheckpointError
path, address, rank = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
)
def placed(values, *axes):
    sharding = NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec(*axes))
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)
for turns in (1, 2):
    values = np.arange(8, dtype=np.float32) * turns
    saved = SavedState({"split": placed(values, "x"), "copied": placed(values), "host": values}, turns=turns)
    write_state(path + "/s", saved)
    assert read_state(path + "/s").turns == turns
try:
    write_state(path, saved)
except CheckpointError as error:
    print(error)
"""


@pytest.mark.slow
def test_two_processes_save_their_shards_as_one_state_and_share_an_error(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {
        k: v for k, v in os.environ.items() if k != "XLA_FLAGS" and not k.lower().endswith("_proxy")
    }
    processes = [python(DISTRIBUTED, tmp_path, address, rank, env=environment) for rank in range(2)]
    try:
        assert all("would be lost" in process.communicate(timeout=200)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    values = np.arange(8, dtype=np.float32) * 2
    want = SavedState(dict.fromkeys(["split", "copied", "host"], values), turns=2)
    assert described(read_state(tmp_path / "s")) == described(want)
