#!/usr/bin/env python3
"""Trains the model of a config: `train.py CONFIG`. Run it again, and it resumes where it stopped."""

import argparse
import signal
import sys
from pathlib import Path

import optax
from flax import nnx

import jaxrt
from jaxrt.cli.build import build_model
from jaxrt.cli.config import read_config
from jaxrt.cli.training import Monitor, load_data, score, split_rows, train_step


def train(path: Path) -> int:
    """Returns the number of the signal that stopped the run, or 0."""
    config = read_config(path)
    if (settings := config.train) is None:
        raise jaxrt.InputError(f"{path} has no `train:` section.")
    data, model = load_data(settings, config.model.seed), build_model(config.model)
    schedule = optax.cosine_decay_schedule(settings.learning_rate, settings.steps, alpha=0.1)
    update = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=settings.weight_decay)
    )
    bind = {"model": model, "optimizer": nnx.Optimizer(model, update, wrt=nnx.Param)}

    device = config.plan.device
    if settings.data_parallel:
        training = jaxrt.Plan(train_step, *split_rows(data.batch(0), device), bind=bind)
    else:
        training = jaxrt.Plan(train_step, *data.batch(0), bind=bind, device=device)
    model.eval()  # The training plan has its own copy, which this does not reach.
    scoring = jaxrt.Plan(score, *data.held_out, bind={"model": model}, device=device)

    with jaxrt.Checkpoints(settings.folder, keep=settings.keep) as checkpoints:
        session = checkpoints.resume(training)
        with Monitor(config, settings, data, checkpoints, session) as monitor:
            while session.turns < settings.steps:
                monitor.step(session.run(*data.batch(session.turns)))
                stopping = monitor.stopped or session.turns == settings.steps
                if stopping or session.turns % settings.save_every == 0:
                    monitor.save(scoring.with_weights(session).run(*data.held_out))
                if stopping:
                    break
    print(f"step {session.turns} of {settings.steps} is saved. Serve it: jaxrt run {settings.folder} INPUT")
    return monitor.stopped


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    try:
        stopped = train(parser.parse_args().config)
    except (jaxrt.Error, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:  # Before the first step, when there is nothing to save.
        stopped = signal.SIGINT
    sys.exit(128 + stopped if stopped else 0)
