import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxrt
from jaxrt import kernels

pytestmark = pytest.mark.slow

BUSY_THREADS = """
from pathlib import Path
import jax, numpy as np

def ticks():
    tasks = Path("/proc/self/task").glob("*/stat")
    fields = {task: task.read_text().rpartition(")")[2].split() for task in tasks}
    return {task: int(values[11]) + int(values[12]) for task, values in fields.items()}

weight, x = map(jax.device_put, np.ones((2, 1024, 1024), np.float32))
call = CALL
call(x).block_until_ready()
before, used = ticks(), []
while sum(used) < 60:
    call(x).block_until_ready()
    used = [count - before.get(task, 0) for task, count in ticks().items()]
print(sum(count > sum(used) / 10 for count in used))
"""

COMPILES = """
import json, jax, numpy as np, jaxrt
events = []
jax.jit(lambda x: x + 1)(0)  # JAX has now decided that it has no cache
jaxrt.cache_compilations(FOLDER)
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))
y = jaxrt.Plan(lambda x: jax.numpy.sort(x) * 2, "f32[3]").run(jax.numpy.abs(np.float32([3, 1, 2])))
print(json.dumps([np.asarray(y).tolist(), events.count("cache_hits"), events.count("cache_misses")]))
"""


def python(code, **variables):
    settings = ("JAXRT_CACHE", "JAXRT_THREADS", "PJRT_NPROC", "JAX_COMPILATION_CACHE_DIR", "XLA_FLAGS")
    inherited = {name: value for name, value in os.environ.items() if name not in settings}
    inherited.pop("JAX_NUM_CPU_DEVICES", None)  # XLA keeps a thread for each device
    environment = inherited | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.skipif(sys.platform != "linux", reason="threads are counted through /proc")
@pytest.mark.parametrize("engine", ["xla", "kernels"])
def test_one_setting_bounds_the_busy_threads(engine):
    if engine == "kernels" and kernels.instruction_set() is None:
        pytest.skip("the native kernels are not built, or are off")
    call = {"xla": "jax.jit(lambda x: x @ weight)", "kernels": "jaxrt.Plan(lambda x: x @ weight, x).run"}
    code = BUSY_THREADS.replace("CALL", call[engine])
    assert int(python(f"import jaxrt\n{code}", JAXRT_THREADS="1").stdout) == 1
    assert int(python(f"import jaxrt\njaxrt.limit_threads(3)\n{code}", JAXRT_THREADS="1").stdout) > 1


def test_limiting_threads_too_late_is_an_error():
    jnp.zeros(1)
    with pytest.raises(jaxrt.Error, match="already started"):
        jaxrt.limit_threads(977)
    assert os.environ.get("PJRT_NPROC") != "977"


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", True])
def test_threads_are_a_positive_whole_number(count):
    with pytest.raises(jaxrt.Error, match="whole number"):
        jaxrt.limit_threads(count)


def test_a_mistyped_variable_warns_and_imports_no_flax():
    done = python("import sys, jaxrt; print('flax' in sys.modules)", JAXRT_THREADS="two")
    assert "JAXRT_THREADS is ignored. The number of threads is 'two'" in done.stderr
    assert done.stdout.strip() == "False"


def test_a_second_process_compiles_nothing(tmp_path):
    code = COMPILES.replace("FOLDER", repr(str(tmp_path / "programs")))
    first, second = python(code), python(code)
    y, _, misses = json.loads(first.stdout)
    assert y == [2, 4, 6] and misses > 0
    y, hits, misses = json.loads(second.stdout)
    assert y == [2, 4, 6] and hits > 0 and misses == 0
    assert second.stderr == ""


def test_a_folder_that_cannot_be_made_is_an_error(home):
    with pytest.raises(jaxrt.Error, match="cannot be cached.*file"):
        jaxrt.cache_compilations(home / "file" / "programs")
    assert jax.config.jax_compilation_cache_dir is None


@pytest.mark.parametrize(
    ("variables", "folder"),
    [
        ({}, "jaxrt/programs" if sys.version_info < (3, 14) else "jaxrt/programs-zstd"),
        ({"JAXRT_CACHE": "{}/mine"}, "mine"),
        ({"JAXRT_CACHE": "off"}, None),
        ({"XDG_CACHE_HOME": "{}/file"}, None),
    ],
    ids=["default", "named", "off", "no writable home"],
)
def test_where_the_command_line_caches(cli, home, monkeypatch, variables, folder):
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(home))
    assert cli("--help")[0] == 0
    assert jax.config.jax_compilation_cache_dir == (folder and str(home / folder))


def test_the_command_line_keeps_a_cache_that_was_set_up_through_jax(cli, home):
    jax.config.update("jax_compilation_cache_dir", str(home / "jax"))
    assert cli("--help")[0] == 0
    assert jax.config.jax_compilation_cache_dir == str(home / "jax")


def test_the_command_line_refuses_a_named_folder_that_it_cannot_use(cli, home, monkeypatch):
    monkeypatch.setenv("JAXRT_CACHE", str(home / "file"))
    status, _, errors = cli("--help")
    assert status == 1
    assert errors.startswith("error: Compiled programs cannot be cached")
