"""Training data whose order depends only on the step, so that a resumed run sees the same batches."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrt.cli.config import TrainSection
from jaxrt.errors import InputError, require
from jaxrt.runtime.placement import find_device

_MOST_HELD_OUT = 512


class Data:
    """Rows of inputs and labels, visited once an epoch in a seeded order."""

    def __init__(self, rows: tuple[Any, Any], held_out: tuple[Any, Any], size: int, seed: int) -> None:
        self._rows, self._size, self._seed = rows, size, seed
        self.held_out = _typed(*held_out)
        self.identity = f"{hashlib.sha256(np.ascontiguousarray(rows[0]).data).hexdigest()[:16]}, batch {size}"

    def batch(self, step: int) -> tuple[Any, Any]:
        """The inputs and labels for a step, counted from 0."""
        inputs, labels = self._rows
        epochs, places = np.divmod(step * self._size + np.arange(self._size), len(inputs))
        rows = [_order(self._seed, epoch, len(inputs))[at] for epoch, at in zip(epochs, places, strict=True)]
        return _typed(inputs[rows], labels[rows])


def load_data(section: TrainSection, seed: int) -> Data:
    """The digits or the text that a config names."""
    rows, held_out = _text(section.text, section.context) if section.text else _digits()
    return Data(rows, held_out, section.batch, seed)


def split_rows(batch: Sequence[Any], device: str | None) -> list[jax.ShapeDtypeStruct]:
    """Input specs that spread a batch's rows over every device of `device`'s kind."""
    mesh = Mesh(np.array(jax.devices(find_device(device).platform)), ("data",))
    rows = NamedSharding(mesh, PartitionSpec("data"))
    return [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=rows) for x in batch]


def _typed(inputs: Any, labels: Any) -> tuple[Any, Any]:
    """Text is held as bytes, and widened a batch at a time."""
    return inputs.astype(np.int32) if inputs.dtype == np.uint8 else inputs, labels.astype(np.int32)


def _digits() -> Any:
    """The 8×8 handwritten digits of the UCI repository, as scikit-learn ships them. A fifth is held out."""
    images, labels = require("sklearn.datasets", "train", "The digits").load_digits(return_X_y=True)
    images, held = (images / 16).astype(np.float32), np.arange(len(labels)) % 5 == 0
    return (images[~held], labels[~held]), (images[held], labels[held])


def _text(path: Path, context: int) -> Any:
    """Windows of bytes, each labelled with the bytes that follow. The last tenth is held out."""
    try:
        data = np.frombuffer(path.read_bytes(), np.uint8)
    except OSError as error:
        raise InputError(f"cannot read the text {path}: {error.strerror}.") from None
    count = (len(data) - 1) // context
    if count < 2:
        raise InputError(f"{path} has {len(data)} bytes, and a context of {context} needs {2 * context + 1}.")
    inputs, labels = (data[shift : shift + count * context].reshape(count, context) for shift in (0, 1))
    split = count - min(max(count // 10, 1), _MOST_HELD_OUT)
    return (inputs[:split], labels[:split]), (inputs[split:], labels[split:])


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> Any:
    return np.random.default_rng([seed, epoch]).permutation(count)
