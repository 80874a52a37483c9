"""Lays the small weights of a region out in one derived weight, as its instructions read them."""

import hashlib
from collections.abc import Mapping, Sequence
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

_MOST_SHARED = 256
"""Words. In a bundle a larger part is a weight by itself, so that its programs share one copy."""


def pack_weights(
    editor: Rewriter, emitter: Emitter, dtypes: Mapping[str, Any]
) -> list[tuple[Value, dict[Buffer, int]]]:
    """Vectors with the words of each weight that the instructions read, and where each one starts.

    `dtypes` has the dtype in which they read each weight.
    """
    buffers = (view.buffer for instruction in emitter.instructions for view in instruction.operands)
    groups: dict[Buffer | None, list[Buffer]] = {}
    for buffer in dict.fromkeys(filter(emitter.weights.__contains__, buffers)):
        is_alone = editor.target.closed and buffer.size > _MOST_SHARED
        groups.setdefault(buffer if is_alone else None, []).append(buffer)
    return [_pack(editor, emitter, group, dtypes) for group in groups.values()]


def _pack(
    editor: Rewriter, emitter: Emitter, buffers: Sequence[Buffer], dtypes: Mapping[str, Any]
) -> tuple[Value, dict[Buffer, int]]:
    origins, words = emitter.weights, emitter.words
    offsets, size = {}, 0
    for buffer in buffers:
        offsets[buffer], size = size, size + aligned(buffer.size)
    size += ALIGNMENT

    def history(buffer: Buffer) -> tuple[str, tuple[View, ...]]:
        """The weight that a buffer comes from, and the views that are copied in turn to make it."""
        origin = origins[buffer]
        if isinstance(origin, str):
            return origin, ()
        name, views = history(origin.buffer)
        return name, (*views, origin)

    parts = [(offset, *history(buffer)) for buffer, offset in offsets.items()]
    sources = {name: dtypes[name] for _, name, _ in parts}
    make = partial(_packed, words, size, parts, sources)
    layout = repr(
        [(offset, name, sources[name].name, [view[1:] for view in views]) for offset, name, views in parts]
    )
    digest = hashlib.blake2b(layout.encode(), digest_size=10).hexdigest()
    like = jax.ShapeDtypeStruct((size,), words.whole)
    return editor.weight(f"{words.family}({parts[0][1]}#{digest})", Recipe((*sources,), make), like), offsets


def _packed(
    words: Words,
    size: int,
    parts: Sequence[tuple[int, str, tuple[View, ...]]],
    sources: Mapping[str, Any],
    *weights: Any,
) -> NDArray[Any]:
    arrays = map(np.asarray, weights, sources.values())
    originals = dict(zip(sources, map(words.of, arrays), strict=True))
    packed = np.zeros(size, words.whole)
    for offset, name, views in parts:
        part = originals[name]
        for view in views:
            part = view.read(part).ravel()
        packed[offset : offset + part.size] = part
    return packed
