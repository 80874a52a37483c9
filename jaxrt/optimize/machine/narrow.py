"""Dtypes that are narrower than a word. A word holds their value, as a float or an integer of its own."""

from typing import Any

import numpy as np

from jaxrt.kernels.machine import kind_of
from jaxrt.optimize.machine.emitter import Emitter
from jaxrt.optimize.machine.tensors import Operand


def wrapped(emitter: Emitter, x: Operand, dtype: np.dtype[Any]) -> Operand:
    """A result as its dtype has it: in a wider word, a number does not overflow or round by itself."""
    if dtype.kind == "b" or not emitter.words.spare(dtype):
        return x
    return decoded(emitter, encoded(emitter, x, dtype) if kind_of(dtype) == "f" else x, dtype)


def encoded(emitter: Emitter, x: Operand, dtype: np.dtype[Any]) -> Operand:
    """Words whose low bits are those that `dtype` has for `x`. A float is rounded."""
    is_real = kind_of(dtype) == "f" and emitter.words.spare(dtype)
    return emitter.map(f"encode.{dtype.name}", x) if is_real else x


def decoded(emitter: Emitter, bits: Operand, dtype: np.dtype[Any]) -> Operand:
    """The values that the low bits of some words have in `dtype`."""
    spare, kind = emitter.words.spare(dtype), kind_of(dtype)
    if not spare or kind == "b":
        return bits
    if kind == "f":
        return emitter.map(f"decode.{dtype.name}", bits)
    if kind == "u":
        return emitter.map("integers.both", bits, emitter.constant(np.iinfo(dtype).max, dtype))
    if dtype == np.int32:
        return emitter.map("integers.wrap", bits)
    places = emitter.constant(spare, np.int32)
    return emitter.map("integers.shift_right", emitter.map("integers.shift_left", bits, places), places)


def as_integers(emitter: Emitter, x: Operand, dtype: np.dtype[Any], kind: str) -> Operand:
    """The bits of integers of `dtype`, read as signed ones if `kind` is `i` and as unsigned ones if `u`."""
    return x if dtype.kind == kind else decoded(emitter, x, np.dtype(f"{kind}{dtype.itemsize}"))
