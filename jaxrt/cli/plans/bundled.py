"""What `run` and `stream` work on when they are given a bundle."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxrt import native
from jaxrt.cli.io.bundles import is_state
from jaxrt.cli.plans.defaults import time_symbol
from jaxrt.cli.plans.flags import ModelFlags
from jaxrt.cli.plans.subject import METADATA_KEY
from jaxrt.errors import CheckpointError, InputError
from jaxrt.formats.io.atomic import replacing_file
from jaxrt.formats.io.limits import blame
from jaxrt.formats.io.paths import local
from jaxrt.native.trees import nested
from jaxrt.pulse.pulsed import Timing
from jaxrt.tensor import Signature
from jaxrt.tensor.threads import thread_count

_MOST_THREADS = 64
_SAMPLE_PULSES = 16


class Timings(NamedTuple):
    """The part of a stream's `Schedule` that a bundle keeps."""

    pulse: int
    inputs: Sequence[Timing | None]
    outputs: Sequence[Timing | None]


class Bundled:
    """A bundle, and what it takes to feed it from files."""

    def __init__(self, path: str, flags: ModelFlags, device: str | None, must_stream: bool) -> None:
        flags.refuse(path, "a bundle")
        if device not in (None, "cpu", "cpu:0"):
            raise InputError(f"a bundle runs on the CPU. Leave out --device {device}, or give its config.")
        self.bundle = bundle = native.load(path)
        if must_stream and not bundle.pulse:
            raise InputError(f"{path} takes turns, and is not a stream. Bundle its config with --pulse.")
        self.signature = Signature(tuple(re.findall(r"[\w<>]+\[[^\]]*\]", bundle.signature)))
        self.symbol = bundle.symbol or time_symbol(self.signature)
        noted = bundle.metadata.get(METADATA_KEY, {})
        self.names: Sequence[str] = noted.get("names") or [f"arr_{i}" for i in range(len(bundle.inputs()))]
        self.outputs: Sequence[str] | None = noted.get("outputs")
        self.tokenizer: str | None = noted.get("tokenizer")
        rate = noted.get("sample_rate") or bundle.metadata.get("sample_rate")
        self.sample_rate = rate if isinstance(rate, int) and rate > 0 else None
        self.schedule = Timings(bundle.pulse or 0, _timings(bundle.inputs()), _timings(bundle.outputs()))

    def sizes(self, given: Mapping[str, int]) -> dict[str, int]:
        """A size for every symbol: the one given, or else that of the first variant that fits."""
        given, variants = self.signature.check_sizes(given), self.bundle.sizes
        fitting = (own for own in variants if all(given.get(symbol, n) == n for symbol, n in own.items()))
        length = {self.symbol: _SAMPLE_PULSES * self.bundle.pulse} if self.bundle.pulse else {}
        return next(fitting, variants[0]) | length | given

    def arguments(self, arrays: Sequence[Any]) -> Any:
        """Flat inputs, in the structure that the bundle takes."""
        return nested(iter(arrays), self.bundle._takes)

    def session(self, state: str | None = None) -> native.BundleSession:
        threads = min(thread_count(), _MOST_THREADS)
        if state is None:
            return self.bundle.session(threads)
        if (path := local(state, "a bundle's state")).is_dir():
            raise InputError(
                f"{state} is a folder, and a bundle resumes from a file of state as bytes. "
                "Write one with plan.restore(folder).freeze().to_bytes()."
            )
        data = path.read_bytes()
        try:
            return self.bundle.from_bytes(data, threads)
        except CheckpointError as error:
            raise CheckpointError(f"cannot resume from {state}: {error}") from None


def check_state_target(target: str) -> None:
    """Refuses, before any work is done, to save a bundle's state over anything but another."""
    if local(target, "a bundle's state").exists() and os.path.getsize(target) and not is_state(target):
        raise InputError(f"{target} exists, and is not a file of state as bytes. Name another file.")


def write_state(target: str, session: native.BundleSession) -> None:
    with blame(target, "write"), replacing_file(Path(target)) as file:
        file.write(session.to_bytes())


def _timings(ports: Sequence[native.Port]) -> list[Timing | None]:
    return [
        None
        if (axis := port.time_axis) is None
        else Timing(axis=axis, rate=port.shape[axis], offset=-port.delay)
        for port in ports
    ]
