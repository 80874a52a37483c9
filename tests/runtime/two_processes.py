"""One of two processes that train together: `two_processes.py PORT RANK FOLDER UNTIL`."""

import sys

import jax
import numpy as np

import jaxrt
from tests.runtime import trainees


def step(model, optimizer, shift, x, y):
    return trainees.nnx_step(model, optimizer, x + shift, y)


def make_plan(mesh=None):
    """Its weight `shift`, its matrices and its batch are each split over the whole mesh."""
    inputs, shift = trainees.batch(0), np.linspace(0, 1, 4, dtype=np.float32)
    if mesh:
        rows = jax.NamedSharding(mesh, jax.P("model"))
        inputs = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=rows) for x in inputs]
        shift = jax.make_array_from_callback(shift.shape, rows, shift.__getitem__)
    return jaxrt.Plan(step, *inputs, bind={**trainees.nnx_objects(split=True), "shift": shift})


def main(port, rank, folder, until):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    plan = make_plan(jax.sharding.Mesh(np.array(jax.devices()), ("model",)))
    with jaxrt.Checkpoints(folder, keep=2) as checkpoints:
        session = checkpoints.resume(plan)
        assert not session.state.tensors["model.up.kernel"].is_fully_addressable
        if session.turns:
            checkpoints.save(session := checkpoints.restore(plan, checkpoints.steps[0]))
        while session.turns < int(until):
            (loss,) = trainees.train(session, session.turns + 1)
            checkpoints.save(session)
            print("step", session.turns, loss, flush=True)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
