"""Lays the small weights of a region out in one derived weight, as its instructions read them."""

import hashlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrt.graph import Value
from jaxrt.kernels.machine import ALIGNMENT, Buffer, View, Words, aligned
from jaxrt.optimize.contract import Recipe
from jaxrt.optimize.machine.emitter import Emitter
from jaxrt.optimize.rewriter import Rewriter


def pack_weights(editor: Rewriter, emitter: Emitter) -> tuple[Value, dict[Buffer, int]] | None:
    """A vector with the words of each weight that the instructions read, and where each one starts."""
    origins, words = emitter.weights, emitter.words
    buffers = (view.buffer for instruction in emitter.instructions for view in instruction.operands)
    offsets, size = {}, 0
    for buffer in dict.fromkeys(filter(origins.__contains__, buffers)):
        offsets[buffer], size = size, size + aligned(buffer.size)
    if not offsets:
        return None
    size += ALIGNMENT

    def history(buffer: Buffer) -> tuple[str, tuple[View, ...]]:
        """The weight that a buffer comes from, and the views that are copied in turn to make it."""
        origin = origins[buffer]
        if isinstance(origin, str):
            return origin, ()
        name, views = history(origin.buffer)
        return name, (*views, origin)

    parts = [(offset, *history(buffer)) for buffer, offset in offsets.items()]
    sources = tuple(dict.fromkeys(name for _, name, _ in parts))
    make = partial(_packed, words, size, parts, sources)
    layout = repr([(offset, name, [view[1:] for view in views]) for offset, name, views in parts])
    digest = hashlib.blake2b(layout.encode(), digest_size=10).hexdigest()
    like = jax.ShapeDtypeStruct((size,), words.whole)
    return editor.weight(f"{words.family}({sources[0]}#{digest})", Recipe(sources, make), like), offsets


def _packed(
    words: Words,
    size: int,
    parts: Sequence[tuple[int, str, tuple[View, ...]]],
    sources: Sequence[str],
    *weights: Any,
) -> NDArray[Any]:
    arrays = (np.asarray(x, x.dtype if words.holds(x.dtype) else words.real) for x in weights)
    originals = dict(zip(sources, map(words.of, arrays), strict=True))
    packed = np.zeros(size, words.whole)
    for offset, name, views in parts:
        part = originals[name]
        for view in views:
            part = view.read(part).ravel()
        packed[offset : offset + part.size] = part
    return packed
