"""A bundle and its sessions."""

import ctypes
import json
import math
import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrt.errors import CheckpointError, Error, InputError
from jaxrt.native.calls import Staging, conformed, numpy_dtype
from jaxrt.native.library import CPort, check, library
from jaxrt.native.trees import flattened, nested

_ALL = 2**63 - 1
_MOST_STAGINGS, _MOST_STAGED = 16, 1 << 20


@dataclass(frozen=True)
class Port:
    """An input or an output. On its `time_axis`, if it has one, `shape` has the frames of one pulse."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    time_axis: int | None
    delay: int


def load(path: str | os.PathLike[str]) -> "Bundle":
    """Opens the file that `Plan.bundle` wrote. Its weights are mapped, and the rest is checked."""
    return Bundle(path)


class Bundle:
    """A plan in one file. It is safe to share between threads."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._c, self._handle = (c := library()), ctypes.c_void_p()
        if b"\0" in (name := os.fsencode(path)):
            raise CheckpointError(f"cannot read {path!r}: a path cannot hold a null character.")
        check(c.jaxrt_open(name, self._handle))
        weakref.finalize(self, c.jaxrt_close, self._handle).atexit = False
        variants = range(c.jaxrt_variant_count(self._handle))
        self._inputs = [self._ports(c.jaxrt_input, c.jaxrt_input_count, variant) for variant in variants]
        self._outputs = [self._ports(c.jaxrt_output, c.jaxrt_output_count, variant) for variant in variants]
        self.pulse: int | None = c.jaxrt_pulse(self._handle) or None
        """For a stream, how far one pulse advances the time symbol."""
        self.instructions: str = c.jaxrt_instructions(self._handle).decode()
        try:
            notes = json.loads(c.jaxrt_notes(self._handle))
            self.signature: str = notes["signature"]
            self.symbol: str | None = notes["symbol"]
            self.sizes: list[dict[str, int]] = notes["sizes"]
            """The sizes of the other symbols, for each variant."""
            self.metadata: dict[str, Any] = notes["metadata"]
            self._takes, self._gives = notes["inputs"], notes["outputs"]
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise CheckpointError(f"{path} is damaged: its notes cannot be read. Write it anew.") from error
        self._is_flat = self._takes == {"tuple": [0] * len(self._inputs[0])}

    def inputs(self, variant: int = 0) -> tuple[Port, ...]:
        """The flat inputs, at the variant's `sizes`."""
        return self._inputs[variant]

    def outputs(self, variant: int = 0) -> tuple[Port, ...]:
        return self._outputs[variant]

    def verify(self) -> None:
        """Reads all the weights, and raises `CheckpointError` if they have changed."""
        check(self._c.jaxrt_verify(self._handle))

    def session(self, threads: int = 1) -> "BundleSession":
        """A new session, from the initial state. `threads` counts the caller's."""
        if not isinstance(threads, int | np.integer) or abs(threads) >= 2**31:
            raise InputError(f"threads is a small whole number, and not {threads!r}.")
        check(self._c.jaxrt_start(self._handle, int(threads), handle := ctypes.c_void_p()))
        return BundleSession(self, handle)

    def from_bytes(self, data: bytes, threads: int = 1) -> "BundleSession":
        """A session from what `to_bytes` gave, here or in the plan that the bundle came from."""
        session, data = self.session(threads), bytes(memoryview(data))
        check(self._c.jaxrt_restore_state(session._handle, data, len(data)))
        return session

    def __repr__(self) -> str:
        return f"<Bundle of {self.signature}>"

    def _ports(self, describe: Any, count: Any, variant: int) -> tuple[Port, ...]:
        def port(index: int) -> Port:
            check(describe(self._handle, variant, index, raw := CPort()))
            axis, name = None if raw.time_axis < 0 else raw.time_axis, raw.name.decode(errors="replace")
            return Port(name, numpy_dtype(raw.dtype), tuple(raw.shape[: raw.rank]), axis, raw.delay)

        return tuple(map(port, range(count(self._handle))))


class BundleSession:
    """A session or a stream of a bundle. NumPy goes in and comes out, and calls on one take turns."""

    def __init__(self, bundle: Bundle, handle: ctypes.c_void_p) -> None:
        self.bundle, self._c, self._handle = bundle, bundle._c, handle
        weakref.finalize(self, self._c.jaxrt_stop, handle).atexit = False
        self._lock = threading.Lock()
        self._dtypes = [port.dtype for port in bundle.inputs()]
        self._stagings: dict[Any, Staging] = {}

    @property
    def frames(self) -> int:
        """How many frames a stream has been given, until it is flushed."""
        with self._lock:
            return int(self._c.jaxrt_frames(self._handle))

    def run(self, *inputs: Any) -> Any:
        """Runs one turn, and returns the model's outputs."""
        with self._lock:
            staging = self._staged(inputs, _ALL)
            check(self._c.jaxrt_run(self._handle, staging.given, staging.wanted))
            return self._results(staging)

    def push(self, *chunks: Any, last: int | None = None) -> Any:
        """As `Stream.push`: takes any number of frames, and returns those that are now final."""
        if last is not None and not (isinstance(last, int | np.integer) and last >= 0):
            raise InputError(f"last is a number of frames, at least 0, and not {last!r}.")
        count = _ALL if last is None else min(int(last), _ALL)
        with self._lock:
            staging = self._staged(chunks, count)
            if status := self._c.jaxrt_push_last(self._handle, staging.given, staging.wanted, count):
                check(status)
            return self._results(staging)

    def flush(self) -> Any:
        """Ends the stream, and returns the output frames that are still owed."""
        with self._lock:
            staging = Staging((), self._rooms(0, _ALL))
            check(self._c.jaxrt_flush(self._handle, staging.wanted))
            return self._results(staging)

    def fork(self) -> "BundleSession":
        """A new session that carries on from here."""
        with self._lock:
            check(self._c.jaxrt_fork(self._handle, handle := ctypes.c_void_p()))
        return BundleSession(self.bundle, handle)

    def reset(self) -> None:
        """Goes back to the initial state."""
        with self._lock:
            check(self._c.jaxrt_reset(self._handle))

    def to_bytes(self) -> bytes:
        """The state, for `Bundle.from_bytes`, `Plan.from_bytes` or `jaxrt_restore_state`."""
        with self._lock:
            data = ctypes.create_string_buffer(self._c.jaxrt_state_bytes(self._handle))
            check(self._c.jaxrt_save_state(self._handle, data, len(data)))
        return data.raw

    def __reduce__(self) -> Any:
        raise Error("a bundle's session cannot be pickled or copied. Use to_bytes() or fork().")

    def _staged(self, inputs: Sequence[Any], last: int) -> Staging:
        bundle, dtypes = self.bundle, self._dtypes
        if not bundle._is_flat or len(inputs) != len(dtypes):
            inputs = list(flattened(inputs, bundle._takes))
        arrays = [
            x if type(x) is np.ndarray and x.dtype is dtypes[i] else self._conformed(x, i)
            for i, x in enumerate(inputs)
        ]
        key = (last, *[x if x is None else x.shape for x in arrays])
        if (staging := self._stagings.get(key)) is None:
            staging = Staging(arrays, self._rooms(self._length(arrays), last))
            if len(self._stagings) == _MOST_STAGINGS:
                self._stagings.clear()
            if staging.nbytes <= _MOST_STAGED:
                self._stagings[key] = staging
        for place, x in zip(staging.inputs, arrays, strict=False):
            if place is not None:
                place[...] = x
        return staging

    def _conformed(self, value: Any, index: int) -> Any:
        port = self.bundle.inputs()[index]
        is_as_before = value is None and self.bundle.pulse and port.time_axis is None
        return None if is_as_before else conformed(value, port.dtype, port.name)

    def _length(self, arrays: Sequence[Any]) -> int:
        """At least how far some inputs advance the time symbol."""
        pairs = zip(self.bundle.inputs(), arrays, strict=True)
        timed = (x.shape[p.time_axis] for p, x in pairs if p.time_axis is not None and x.ndim == len(p.shape))
        return int(min(timed, default=0))

    def _rooms(self, length: int, last: int) -> list[int]:
        def room(index: int, ports: Sequence[Port]) -> int:
            enough: int = self._c.jaxrt_output_bytes(self.bundle._handle, index, length)
            if (axis := ports[0].time_axis) is None:
                return enough
            return min(
                enough, last * max(math.prod(p.shape) // p.shape[axis] * p.dtype.itemsize for p in ports)
            )

        return [room(index, ports) for index, ports in enumerate(zip(*self.bundle._outputs, strict=True))]

    def _results(self, staging: Staging) -> Any:
        if self.bundle._gives == 0:
            return staging.outputs()[0].copy()
        return nested((y.copy() for y in staging.outputs()), self.bundle._gives)
