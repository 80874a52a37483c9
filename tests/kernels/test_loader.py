import shutil
import warnings

import numpy as np
import pytest

import jaxrt
from jaxrt import kernels
from jaxrt.kernels import loader
from tests.optimize.passes import normal

built = pytest.mark.skipif(not kernels.instruction_sets(), reason="the kernels are not built")


def check_a_plan():
    x, matrix = normal(0, (3, 256), (256, 256))
    plan = jaxrt.Plan(lambda w, x: x @ w, "f32[3,256]", bind={"w": matrix})
    np.testing.assert_allclose(plan.run(x), x @ matrix, atol=1e-4)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("JAXRT_KERNELS", raising=False)
    real = loader._FOLDER
    monkeypatch.setattr(loader, "_FOLDER", tmp_path)
    return real, tmp_path


def test_a_machine_with_a_compiler_has_kernels():
    """An install falls back on XLA if the build fails, which must not pass for success here."""
    if not shutil.which("c++"):
        pytest.skip("there is no C++ compiler")
    assert "portable" in kernels.instruction_sets(), "run scripts/build-kernels to see why"


def test_the_status_names_the_instruction_set(instructions):
    assert kernels.status().startswith(f"native kernels for {instructions}")


@built
def test_the_switch_turns_kernels_off(monkeypatch):
    monkeypatch.setenv("JAXRT_KERNELS", "off")
    assert kernels.status() == "XLA alone: JAXRT_KERNELS is off"
    check_a_plan()
    with pytest.raises(jaxrt.Error, match="cannot be called"):
        kernels.call("product", "product", [])


def test_an_unknown_setting_lists_the_known_ones(monkeypatch):
    monkeypatch.setenv("JAXRT_KERNELS", "sse9")
    with pytest.raises(jaxrt.Error, match="'sse9'. Set it to auto, off, avx512"):
        kernels.status()


def test_an_install_without_kernels_runs_on_xla_without_a_warning(folder):
    assert "without a C++ compiler" in kernels.status()
    check_a_plan()


@built
def test_libraries_that_do_not_load_are_left_unused_with_one_warning(folder):
    real, copy = folder
    for path in real.glob("lib*.so"):
        (copy / path.name).write_bytes(b"built for something else")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_a_plan()
        assert "do not fit" in kernels.status()
    assert ["leaves its native kernels unused" in str(warning.message) for warning in caught] == [True]


@built
def test_an_instruction_set_that_the_processor_lacks_is_not_run(folder, monkeypatch):
    monkeypatch.setattr(loader, "supports", lambda name: name == "portable")
    monkeypatch.setenv("JAXRT_KERNELS", "avx512")
    with pytest.warns(RuntimeWarning, match="which this processor lacks"):
        assert kernels.instruction_set() is None
