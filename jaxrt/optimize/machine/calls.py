"""Compiles one region into a call of the machine."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxrt.graph import Operation, Value, splice
from jaxrt.kernels import moves
from jaxrt.kernels.machine import Buffer, Bytecode, View, Words, assemble
from jaxrt.optimize.machine.emitter import Emitter, fresh
from jaxrt.optimize.machine.narrow import decoded, encoded
from jaxrt.optimize.machine.rules import MOST_COPIED, lower
from jaxrt.optimize.machine.tensors import Operand
from jaxrt.optimize.machine.weights import pack_weights
from jaxrt.optimize.rewriter import Rewriter

_MOST_UNROLLED = 64
"""Where sizes have no limit, so many instructions become a loop, which keeps a program short."""


def compile_region(
    editor: Rewriter,
    words: Words,
    region: Sequence[Operation],
    wanted: Sequence[Value],
    packable: Mapping[Value, str],
    closed: bool = False,
) -> list[Operation]:
    """What stands for a region. Others read the `wanted` results. `packable` names the weights to pack.

    If it is `closed`, the region may have any size and dtype, and kernels do the casts around its call.
    """
    # The kernel counts lanes by its first output.
    wanted = sorted(wanted, key=lambda value: not value.size)
    given = _given(region)
    emitter = Emitter(words, _MOST_UNROLLED) if closed else Emitter(words)
    crossing = {x: fresh(x.shape) for x in given if x not in packable}
    tensors: dict[Value, Operand] = {x: emitter.weight(packable[x], x.shape) for x in given if x in packable}
    tensors |= {x: decoded(emitter, view, x.dtype) if closed else view for x, view in crossing.items()}
    made = zip(lower(emitter, region, tensors, wanted), wanted, strict=True)
    outputs = _place(emitter, [encoded(emitter, x, value.dtype) for x, value in made])

    arguments = {value: view.buffer for value, view in crossing.items()}
    parts: dict[Buffer, tuple[Buffer, int]] = {}
    for pack, offsets in pack_weights(
        editor, emitter, {packable[x]: x.dtype for x in given if x in packable}
    ):
        whole = arguments.setdefault(pack, Buffer(pack.size))
        parts |= {part: (whole, offset) for part, offset in offsets.items()}
    program = assemble(emitter.instructions, list(arguments.values()), outputs, parts, words)
    run = partial(_run, program, words, wanted, moves.resize if closed else jnp.astype)
    operations, results = splice(run, *arguments, origin=region[0].origin)
    for old, new in zip(wanted, results, strict=True):
        editor.alias(old, new)
    return operations


def _given(region: Sequence[Operation]) -> list[Value]:
    """What a region reads from outside, but for the constants that fit inside its program."""
    made = {value for operation in region for value in operation.outputs}
    read = dict.fromkeys(value for operation in region for value in operation.inputs)
    return [x for x in read if x not in made and (x.constant is None or x.size > MOST_COPIED)]


def _place(emitter: Emitter, results: Sequence[Operand]) -> list[Buffer]:
    """A buffer of its own for each result. One that fills a temporary buffer takes that, with no copy."""
    writes = (step for step in emitter.instructions if step.opcode not in ("seek", "when", "while"))
    unclaimed = {step.operands[0].buffer.root for step in writes}
    outputs = []
    for x in results:
        if not (isinstance(x, View) and x.buffer in unclaimed and x.is_whole):
            x = emitter.write(fresh(x.shape), x)
        unclaimed.discard(x.buffer)
        outputs.append(x.buffer)
    return outputs


def _run(
    program: Bytecode, words: Words, wanted: Sequence[Value], cast: Callable[..., Any], *arguments: Any
) -> list[jax.Array]:
    """What is narrower than a word, such as a boolean, is `cast` to cross the call as a whole one."""

    def as_dtype(x: jax.Array, dtype: Any) -> jax.Array:
        return x if x.dtype == dtype else cast(x, dtype)

    structs = [jax.ShapeDtypeStruct(x.shape, words.widened(x.dtype)) for x in wanted]
    results = program.run(structs, *(as_dtype(x, words.widened(x.dtype)) for x in arguments))
    return [as_dtype(x, value.dtype) for x, value in zip(results, wanted, strict=True)]
