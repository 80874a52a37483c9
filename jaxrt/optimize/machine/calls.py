"""Compiles one region into a call of the machine."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxrt.graph import Operation, Value, splice
from jaxrt.kernels.machine import Buffer, Bytecode, View, Words, assemble
from jaxrt.optimize.machine.emitter import Emitter, fresh
from jaxrt.optimize.machine.rules import MOST_COPIED, lower
from jaxrt.optimize.machine.tensors import Operand
from jaxrt.optimize.machine.weights import pack_weights
from jaxrt.optimize.rewriter import Rewriter


def compile_region(
    editor: Rewriter,
    words: Words,
    region: Sequence[Operation],
    wanted: Sequence[Value],
    packable: Mapping[Value, str],
) -> list[Operation]:
    """What stands for a region. Others read the `wanted` results. `packable` names the weights to pack."""
    # The kernel counts lanes by its first output.
    wanted = sorted(wanted, key=lambda value: not value.size)
    emitter = Emitter(words)
    tensors = {
        x: emitter.weight(packable[x], x.shape) if x in packable else fresh(x.shape) for x in _given(region)
    }
    outputs = _place(emitter, lower(emitter, region, tensors, wanted))

    arguments = {value: view.buffer for value, view in tensors.items() if value not in packable}
    parts = {}
    if pack := pack_weights(editor, emitter):
        arguments[pack[0]] = whole = Buffer(pack[0].size)
        parts = {part: (whole, offset) for part, offset in pack[1].items()}
    program = assemble(emitter.instructions, list(arguments.values()), outputs, parts, words)
    operations, results = splice(
        lambda *x: _run(program, words, x, wanted), *arguments, origin=region[0].origin
    )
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
    writes = (step for step in emitter.instructions if step.opcode not in ("seek", "when"))
    unclaimed = {step.operands[0].buffer.root for step in writes}
    outputs = []
    for x in results:
        if not (isinstance(x, View) and x.buffer in unclaimed and x.is_whole):
            x = emitter.write(fresh(x.shape), x)
        unclaimed.discard(x.buffer)
        outputs.append(x.buffer)
    return outputs


def _run(
    program: Bytecode, words: Words, arguments: Sequence[Any], wanted: Sequence[Value]
) -> list[jax.Array]:
    """What is narrower than a word, such as a boolean, crosses the call as a whole one."""
    structs = [jax.ShapeDtypeStruct(x.shape, words.widened(x.dtype)) for x in wanted]
    results = program.run(structs, *(_as(x, words.widened(x.dtype)) for x in arguments))
    return [_as(x, value.dtype) for x, value in zip(results, wanted, strict=True)]


def _as(x: jax.Array, dtype: Any) -> jax.Array:
    return x if x.dtype == dtype else x.astype(dtype)
