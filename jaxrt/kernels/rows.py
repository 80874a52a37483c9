"""The work on single rows that lies between a transformer's products."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrt.kernels import loader
from jaxrt.kernels.primitive import define, floats


def normalize(x: Any, affine: Any, *, centred: bool, epsilon: float) -> jax.Array:
    """A layer norm of the last axis, or an RMS norm unless `centred`. `affine` stacks the scale and the bias."""
    result: jax.Array = _normalize.bind(x, affine, centred=centred, epsilon=epsilon)[0]
    return result


def _run_normalize(x: Any, affine: Any, *, centred: bool, epsilon: float) -> Any:
    return loader.call(
        "rows", "normalize", [floats(x.shape)], x, affine, centred=centred, epsilon=np.float32(epsilon)
    )


def _batched_normalize(lanes: int, mapped: Sequence[bool], x: Any, affine: Any, **params: Any) -> Any:
    if mapped[1]:
        raise NotImplementedError("Every lane must have the same scale and bias.")
    return _normalize.bind(x, affine, **params)


def _same_shape(x: Any, *_: Any, **__: Any) -> list[tuple[int, ...]]:
    return [x.shape]


_normalize = define("native_normalize", _same_shape, _run_normalize, _batched_normalize)
