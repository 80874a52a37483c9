"""Compiles one region into a call of the machine."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrt.graph import Operation, Value, splice
from jaxrt.kernels.machine import Buffer, Program, View, assemble
from jaxrt.optimize.fuse.builder import Builder, fresh
from jaxrt.optimize.fuse.rules import MOST_COPIED, lower
from jaxrt.optimize.fuse.tensors import Tensor
from jaxrt.optimize.fuse.weights import Pack, pack_weights


class Call(NamedTuple):
    """The operations that stand for a region, and the new value for each of its results."""

    operations: list[Operation]
    results: dict[Value, Value]
    pack: Pack | None


def compile_region(
    region: Sequence[Operation], wanted: Sequence[Value], packable: Mapping[Value, str]
) -> Call:
    """`wanted` are the results that others read, not all empty. `packable` names the weights to pack."""
    # The kernel counts lanes by its first output.
    wanted = sorted(wanted, key=lambda value: not value.size)
    builder = Builder()
    tensors = {
        x: builder.weight(packable[x], x.shape) if x in packable else fresh(x.shape) for x in _given(region)
    }
    outputs = _place(builder, lower(builder, region, tensors, wanted))

    arguments = {value: view.buffer for value, view in tensors.items() if value not in packable}
    parts = {}
    if pack := pack_weights(builder):
        arguments[pack.value] = whole = Buffer(pack.value.size)
        parts = {part: (whole, offset) for part, offset in pack.offsets.items()}
    program = assemble(builder.instructions, list(arguments.values()), outputs, parts)
    operations, results = splice(lambda *x: _run(program, x, wanted), *arguments, origin=region[0].origin)
    return Call(operations, dict(zip(wanted, results, strict=True)), pack)


def _given(region: Sequence[Operation]) -> list[Value]:
    """What a region reads from outside, but for the constants that fit inside its program."""
    made = {value for operation in region for value in operation.outputs}
    read = dict.fromkeys(value for operation in region for value in operation.inputs)
    return [x for x in read if x not in made and (x.constant is None or x.size > MOST_COPIED)]


def _place(builder: Builder, results: Sequence[Tensor]) -> list[Buffer]:
    """A buffer of its own for each result. One that fills a temporary buffer takes that, with no copy."""
    writes = (step for step in builder.instructions if step.opcode not in ("seek", "when"))
    unclaimed = {step.operands[0].buffer.root for step in writes}
    outputs = []
    for x in results:
        if not (isinstance(x, View) and x.buffer in unclaimed and x.is_whole):
            x = builder.write(fresh(x.shape), x)
        unclaimed.discard(x.buffer)
        outputs.append(x.buffer)
    return outputs


def _run(program: Program, arguments: Sequence[Any], wanted: Sequence[Value]) -> list[jax.Array]:
    """Booleans cross the call as integers."""
    structs = [jax.ShapeDtypeStruct(x.shape, np.int32 if x.dtype == bool else x.dtype) for x in wanted]
    results = program.run(structs, *(x.astype(np.int32) if x.dtype == bool else x for x in arguments))
    return [x != 0 if value.dtype == bool else x for x, value in zip(results, wanted, strict=True)]
