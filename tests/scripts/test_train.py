import json
import os
import signal
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import yaml
from flax import nnx
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits

import jaxrt
from jaxrt.cli.config import TrainSection
from jaxrt.cli.training import Data, load_data, train_step
from jaxrt.models.small import Classifier, byte_model
from tests import processes

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "scripts" / "train.py"


class Trainer:
    """A shipped config, with its run in a folder of the test's."""

    def __init__(self, home, cache, name="digits", **changes):
        self.config, self.output, self.folder = home / "config.yaml", home / "output", home / "run"
        self.content = yaml.safe_load((ROOT / "configs" / f"{name}.yaml").read_text())
        self.options = {"compilation_cache_dir": str(cache), "persistent_cache_min_compile_time_secs": 0}
        self.change(folder="run", **changes)

    def change(self, **changes):
        self.content["train"].update(changes)
        self.config.write_text(yaml.safe_dump(self.content))

    def run(self, **options):
        return processes.finished(self.output, SCRIPT, self.config, **self.options, **options)

    def interrupt(self, step, number, delay=0.0):
        """Sends a signal once the log has reached `step`. Returns the exit status."""
        with processes.started(self.output, SCRIPT, self.config, **self.options) as process:
            for condition in (self.output.read_text, lambda: len(self.losses()) >= step):
                processes.wait_until(condition, process, self.output)
            time.sleep(delay)
            os.kill(process.pid, number)
            process.join(processes.PATIENCE)
            return process.exitcode

    def records(self):
        path = self.folder / "metrics.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def losses(self):
        return [(record["step"], record["loss"]) for record in self.records() if "loss" in record]

    def steps(self):
        return jaxrt.Checkpoints(self.folder).steps

    def bits(self):
        with jaxrt.open_checkpoint(self.folder) as checkpoint:
            return {name: bytes(raw.data) for name, raw in checkpoint.items()}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("programs")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, cache):
    trainer = Trainer(tmp_path_factory.mktemp("unbroken"), cache)
    status, output = trainer.run()
    assert status == 0, output
    return trainer


def test_the_digits_reach_95_percent_on_held_out_rows_when_served(unbroken, cli, tmp_path):
    images, labels = load_digits(return_X_y=True)
    np.save(tmp_path / "x.npy", images[::5].astype(np.float32) / 16)
    assert cli("run", unbroken.folder, tmp_path / "x.npy", "-o", tmp_path / "y.npy")[0] == 0
    accuracy = (np.load(tmp_path / "y.npy").argmax(-1) == labels[::5]).mean()
    assert accuracy >= 0.95
    assert unbroken.records()[-1]["held_out_accuracy"] == pytest.approx(accuracy)
    assert unbroken.steps() == [800, 900, 1000]
    assert (unbroken.folder / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_five_kills_and_two_signals_change_no_bit(unbroken, cache, tmp_path):
    trainer, random = Trainer(tmp_path, cache), np.random.default_rng(0)
    for number in (signal.SIGTERM, signal.SIGINT):
        assert trainer.interrupt(len(trainer.losses()) + 5, number) == 128 + number
        assert trainer.steps()[-1] == trainer.losses()[-1][0]
    for step in sorted(random.integers(100, 700, 5)):
        assert trainer.interrupt(step, signal.SIGKILL, random.uniform(0, 0.05)) == -signal.SIGKILL
    status, output = trainer.run()
    assert (status, output.split()[0]) == (0, "resuming")
    assert trainer.bits() == unbroken.bits()
    assert trainer.losses() == unbroken.losses()


def test_bad_input_stops_the_run_and_keeps_its_checkpoint(unbroken, cache, tmp_path):
    trainer = Trainer(tmp_path, cache)
    with processes.started(tmp_path / "first", SCRIPT, trainer.config, **trainer.options) as first:
        processes.wait_until(trainer.losses, first, tmp_path / "first")
        os.kill(first.pid, signal.SIGSTOP)
        status, output = trainer.run()
        assert status == 1 and output.startswith(f"error: another trainer is using {trainer.folder}.")
        os.kill(first.pid, signal.SIGTERM)
        os.kill(first.pid, signal.SIGCONT)
        first.join(processes.PATIENCE)
    steps, bits = trainer.steps(), trainer.bits()
    for changes, message in (
        ({"learning_rate": 1e30}, f"Step {steps[-1]} is still saved"),
        ({"learning_rate": 3e-3, "batch": 32}, "batch 32'}. Use a new folder"),
        ({"folder": "."}, "would overwrite"),
    ):
        trainer.change(**changes)
        status, output = trainer.run()
        assert status == 1 and message in output and "Traceback" not in output
        assert (trainer.steps(), trainer.bits()) == (steps, bits)


def test_data_parallel_training_follows_one_device_and_needs_a_batch_that_divides(unbroken, cache, tmp_path):
    trainer = Trainer(tmp_path, cache, data_parallel=True, steps=2)
    status, output = trainer.run(num_cpu_devices=3)
    assert status == 1 and "shape (64, 64)" in output and "cannot split evenly" in output
    status, output = trainer.run(num_cpu_devices=2)
    assert status == 0, output
    assert_allclose(trainer.losses(), unbroken.losses()[:2], atol=1e-5)


def test_the_byte_model_learns_a_text_and_is_served(cache, cli, tmp_path):
    (tmp_path / "text").write_bytes("déjà vu\n".encode() * 100 + b"\xff\x00")
    trainer = Trainer(
        tmp_path, cache, "bytes", text="text", context=16, steps=60, batch=4, learning_rate=0.01
    )
    trainer.content["model"]["arguments"] = {"width": 16, "depth": 1, "heads": 2}
    trainer.change()
    status, output = trainer.run()
    assert status == 0, output
    assert cli("run", trainer.folder, "--text", "déjà v", "-o", tmp_path / "y.npy")[0] == 0
    assert bytes(np.load(tmp_path / "y.npy")[0].argmax(-1).tolist()) == "éjà vu".encode()


def test_every_row_comes_once_an_epoch_in_a_new_order():
    rows = np.arange(10.0), np.arange(10)
    data = Data(rows, rows, 4, seed=0)
    inputs, labels = np.concatenate([data.batch(step) for step in range(5)], 1).reshape(2, 2, 10).tolist()
    assert inputs == labels and labels[0] != labels[1]
    assert sorted(labels[0]) == sorted(labels[1]) == list(range(10))


def test_a_text_that_is_missing_or_too_short_is_refused(tmp_path):
    section = TrainSection(folder=tmp_path, text=tmp_path / "text", context=8)
    with pytest.raises(jaxrt.InputError, match="cannot read the text"):
        load_data(section, 0)
    (tmp_path / "text").write_bytes(bytes(16))
    with pytest.raises(jaxrt.InputError, match="has 16 bytes, and a context of 8 needs 17"):
        load_data(section, 0)


@pytest.mark.parametrize(
    ("build", "x", "labels"),
    [
        (lambda rngs: Classifier(4, 3, 8, rngs=rngs), np.ones((2, 4), "f4"), np.ones(2, "i4")),
        (lambda rngs: byte_model(8, 1, 2, rngs=rngs), np.ones((2, 4), "i4"), np.ones((2, 4), "i4")),
    ],
    ids=["digits", "bytes"],
)
def test_the_training_step_lowers_for_cuda_and_tpu(build, x, labels):
    def objects():
        model = build(nnx.Rngs(0))
        return {"model": model, "optimizer": nnx.Optimizer(model, optax.adamw(0.01), wrt=nnx.Param)}

    def filled(leaf):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return jax.random.key(0) if is_key else np.ones(leaf.shape, leaf.dtype)

    plan = jaxrt.Plan(train_step, x, labels, bind=jax.tree.map(filled, nnx.eval_shape(objects)))
    exported = jax.export.export(jax.jit(plan.step), platforms=["cuda", "tpu"])(plan.init(), x, labels)
    state, loss = exported.out_tree.unflatten(exported.out_avals)
    assert (loss.shape, state.tensors.keys()) == ((), plan.init().tensors.keys())
    assert "stablehlo.dot_general" in exported.mlir_module()
