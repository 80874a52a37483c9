import gc
import os

import pytest

from jaxrt.cli import main

# Commands under test, here and in child processes, must not write to the user's home.
os.environ["JAXRT_CACHE"] = "off"
# Tracing makes many small objects, and at the default the collector takes a tenth of the suite's time.
gc.set_threshold(50_000)


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error")
    config.addinivalue_line(
        "filterwarnings", "ignore::DeprecationWarning:(flax|orbax|optax|etils|jax|google|absl)"
    )


@pytest.fixture
def cli(capsys):
    """Runs a `jaxrt` command in this process, and returns its exit status, stdout and stderr."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return (stop.value.code or 0, *capsys.readouterr())

    return run
