"""What works, and what is said, where jaxrt was installed without its dependencies."""

import os
import subprocess
import sys

import pytest

import jaxrt
from jaxrt import kernels

ONLY = """
import sys

class Only:
    def find_spec(name, path, target=None):
        if name.partition(".")[0] in {hidden}:
            raise ModuleNotFoundError(f"No module named {{name!r}}", name=name)

sys.meta_path.insert(0, Only)
"""


def python(code, folder, hidden=("jax", "jaxlib", "flax", "ml_dtypes", "typer", "rich")):
    environment = os.environ | {"JAXRT_THREADS": "3", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", ONLY.format(hidden=hidden) + code]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.skipif(not kernels.available("machine"), reason="the native kernels are off")
def test_a_bundle_is_run_and_inspected(tmp_path):
    jaxrt.Plan(lambda x: 2 * x, "f32[]").bundle(tmp_path / "m")
    done = python("import jaxrt.native; print(jaxrt.native.load('m').session().run(4.0))", tmp_path)
    assert (done.stdout, done.stderr) == ("8.0\n", "")
    done = python("import jaxrt.cli; jaxrt.cli.main(['inspect', 'm'])", tmp_path, ("jax", "ml_dtypes"))
    assert "checksums verified" in done.stdout


@pytest.mark.parametrize("code", ["from jaxrt import Plan", "import jaxrt.cli; jaxrt.cli.main(['sdk', 'x'])"])
def test_what_needs_more_says_how_to_install_it(tmp_path, code):
    done = python(code, tmp_path)
    assert done.returncode == 1 and "without --no-deps" in done.stderr.splitlines()[-1]
