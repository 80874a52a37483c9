"""New processes that start in milliseconds: forks of a server that has only imported the libraries."""

import contextlib
import multiprocessing
import os
import runpy
import sys
import time
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["flax.linen", "flax.nnx", "optax", "orbax.checkpoint.v1", "sklearn.datasets", "matplotlib.figure"]
)
PATIENCE = 600


@contextlib.contextmanager
def started(output, script, *arguments, **jax_options):
    """Runs a Python file as a script, with its stdout and stderr in `output`. It is killed at the end."""
    Path(output).write_text("")
    process = _FORKS.Process(target=_main, args=(output, [str(script), *map(str, arguments)], jax_options))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def finished(output, *command, **jax_options):
    """The exit status and the output of a script."""
    with started(output, *command, **jax_options) as process:
        process.join(PATIENCE)
        return process.exitcode, Path(output).read_text()


def wait_until(condition, process, output):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.is_alive() and time.monotonic() < deadline, Path(output).read_text()
        time.sleep(0.01)


def _main(output, argv, jax_options):
    import jax

    for descriptor in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), descriptor)
    for name, value in jax_options.items():
        jax.config.update(f"jax_{name}", value)
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")
