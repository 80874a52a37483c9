"""Writes each model as NAME.jaxrt, and its inputs and results as NAME.case, which case.h reads."""

import re
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from jaxrt import kernels
from jaxrt.native.words import WordWriter, dtype_code
from jaxrt.optimize.machine import fusion
from jaxrt.optimize.storage import forms
from tests.native.drivers.models import MODELS

_ONLY_LIVE = {"rows.hold", "rows.write"}


def write_case(folder, name):
    words = WordWriter()

    def add(arrays):
        words.add(len(leaves := jax.tree.leaves(arrays)))
        for x in map(np.asarray, leaves):
            words.add(dtype_code(x.dtype)).numbers(x.shape).add(x.nbytes).raw(x.tobytes())

    # Models this small would be left to the machine alone, and would never get a compact matrix.
    with (
        mock.patch.object(fusion, "_MOST_WEIGHTS", 1 << 12),
        mock.patch.object(forms, "UNCACHED", 1 << 16),
        jax.enable_x64(name == "tally"),
    ):
        case = MODELS[name]()
        case.plan.bundle(folder / f"{name}.jaxrt", **case.sizes)
    words.add(len(case.takes))
    for take in case.takes:
        add(take.inputs)
        add(take.outputs)
        words.add(len(take.faults))
        for inputs in take.faults:
            add(inputs)
    (path := folder / f"{name}.case").write_bytes(words.words().tobytes())
    np.savez(folder / name, *jax.tree.leaves([case.takes[0].inputs, case.takes[0].outputs]))
    return path


def main(folder):
    folder.mkdir(parents=True)
    bundles = b"".join(write_case(folder, name).with_suffix(".jaxrt").read_bytes() for name in MODELS)
    names = re.findall(r'X\("(.+?)"', (Path(kernels.__file__).parent / "csrc/runtime/kernels.cc").read_text())
    names = [name for name in names if name not in _ONLY_LIVE]
    missing = [name for name in names if name.encode() + b"\0" not in bundles]
    if missing or not names:
        sys.exit(f"No bundle calls {missing}. Add a model that does to tests/native/drivers/models.py.")
    print(f"{len(MODELS)} bundles of {len(bundles) // 1000} kB in all call each of {len(names)} kernels")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
