"""Bundles, behind the same calls as the peers. It is timed with a launch, so it imports little."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .harness import Options, cores
from .peers import Call


@contextlib.contextmanager
def written(options: Options, plan: Any, **arguments: Any) -> Iterator[Path]:
    """The plan's bundle, in a folder of its own. It is never cached, as it changes with jaxrt."""
    import tempfile

    options.cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.cache) as folder:
        plan.bundle(path := Path(folder, "model.jaxrt"), **arguments)
        yield path


def session(path: Path, threads: int) -> Any:
    import jaxrt.native

    return jaxrt.native.load(path).session(threads)


def pushing(path: Path) -> Call:
    """A small stream, on one thread."""
    return session(path, 1).push


def decoding(path: Path) -> Call:
    """Ids [1, T] → the last one's logits."""
    push = partial(session(path, cores()).push, last=1)
    return lambda ids: push(ids)[0, 0]


class Decoder:
    """A language model's stream. A bundle cannot truncate, so it goes back to a fork of its first push."""

    def __init__(self, path: Path) -> None:
        self._stream, self._prompted = session(path, cores()), None

    def push(self, ids: np.ndarray) -> np.ndarray:
        logits = self._stream.push(ids, last=1)[0, 0]
        self._prompted = self._prompted or self._stream.fork()
        return logits

    def truncate(self, length: int) -> None:
        assert self._prompted and self._prompted.frames == length
        self._stream = self._prompted.fork()
