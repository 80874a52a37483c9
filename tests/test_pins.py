import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
EXTRAS = PROJECT["project"]["optional-dependencies"]
PINS = [Requirement(line) for line in (ROOT / "constraints.txt").read_text().splitlines() if line[0] != "#"]


def requirements(*extras):
    lines = PROJECT["build-system"]["requires"] + PROJECT["project"]["dependencies"]
    lines += [line for extra in extras for line in EXTRAS[extra]]
    return [need for need in map(Requirement, lines) if need.name != "jaxrt"]


USERS_EXTRAS = [extra for extra in EXTRAS if extra not in ("dev", "bench", "cuda", "tpu")]


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13", "3.14", "3.15"])
def test_each_requirement_has_one_pin_that_it_admits(python):
    where = {"python_version": python, "python_full_version": f"{python}.0"}
    pins = [pin for pin in PINS if pin.marker is None or pin.marker.evaluate(where)]
    for need in requirements("dev", *USERS_EXTRAS):
        if python != "3.15" or need.name not in ("h5py", "onnxruntime"):  # They have no wheel.
            (pin,) = (pin for pin in pins if pin.name == need.name.lower().replace("_", "-"))
            assert str(pin.specifier).removeprefix("==") in need.specifier, "run scripts/pin"


def test_no_pin_names_where_it_comes_from():
    assert all(pin.url is None and str(pin.specifier).startswith("==") for pin in PINS)


def test_what_users_install_has_an_upper_bound():
    assert not [need for need in requirements(*USERS_EXTRAS) if "<" not in str(need.specifier)]
