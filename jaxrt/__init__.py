"""A runtime for stateful JAX models."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from jaxrt.errors import CheckpointError, Error, InputError, PulseError

# Names are imported on first use, so that `import jaxrt` costs nothing that a program does not need.
_HOMES = {
    "formats": ("open_checkpoint",),
    "record": ("StateSink", "StateSource", "flatten_state", "unflatten_state"),
    "runtime": ("Checkpoints", "FrozenSimpleState", "Plan", "Pool", "Session", "SessionState", "Stream"),
    "runtime.settings": ("cache_compilations", "limit_threads"),
    "tensor": ("RawTensor", "SrcDtype", "TensorDescription", "TensorStatus"),
    "weights": ("load", "match", "save"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"jaxrt.{home}"), name)
    raise AttributeError(f"module 'jaxrt' has no attribute {name!r}")


# The bound must be in place before the user's first array, which may come before any use of jaxrt.
if os.environ.get("JAXRT_THREADS"):
    importlib.import_module("jaxrt.runtime.settings").limit_threads_from_environment()
