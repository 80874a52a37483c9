"""The pass: replaces each run of small operations with one call of the machine."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrt import kernels
from jaxrt.graph import Graph, Operation, Value, prune, splice, substitute
from jaxrt.kernels.machine import FAMILY, Buffer, Program, View, assemble
from jaxrt.optimize.contract import Optimized, Target
from jaxrt.optimize.fuse import arithmetic, control, indexing, layout, products, reductions  # noqa: F401 (rules)
from jaxrt.optimize.fuse.builder import Builder, fresh
from jaxrt.optimize.fuse.regions import partition
from jaxrt.optimize.fuse.rules import MOST_COPIED, PRODUCTS, is_supported, lower
from jaxrt.optimize.fuse.tensors import Tensor
from jaxrt.optimize.fuse.weights import pack_weights

_MOST_WEIGHTS = 1 << 23
"""Bytes. One core streams no more than this from its caches as fast as several would from memory."""

_MOST_POOL_WEIGHTS = 1 << 20
"""Each lane of a pool reads the weights again, so there they must stay in a core's own cache."""

_MOST_WIDENED = 1 << 14
"""A narrow weight with more elements is better read as it is, by the kernel for products."""

_HEAVY = (*PRODUCTS, "scan", "filled", "reduce_window_sum", "reduce_window_max")


def is_fusable(operation: Operation, target: Target) -> bool:
    return _is_on(target) and is_supported(operation)


def is_small(graph: Graph, target: Target) -> bool:
    """Whether `fuse` will take all of a graph's heavy work, so that other kernels would only split it up."""
    if not _is_on(target) or target.weight_dtype or target.compute_dtype:
        return False
    weights = graph.weights.values()
    if any(_is_narrow(weight) and weight.size > _MOST_WIDENED for weight in weights):
        return False
    light = sum(weight.nbytes for weight in weights) <= (
        _MOST_POOL_WEIGHTS if target.lanes else _MOST_WEIGHTS
    )
    return light and all(is_supported(op) for op in graph.operations if op.kind in _HEAVY)


def fuse(program: Optimized, target: Target) -> Optimized:
    """The same program, with its small operations in native calls and their weights packed."""
    if not _is_on(target):
        return program
    graph, recipes = program.graph, dict(program.recipes)
    weights, readers, results = dict(graph.weights), graph.consumers(), set(graph.results)
    packable = _packable(graph)
    operations: list[Operation] = []
    replacements: dict[Value, Value] = {}
    for region in partition(graph):
        inside = set(region.operations)
        made = (value for operation in region.operations for value in operation.outputs)
        wanted = [
            value for value in made if value in results or not inside.issuperset(readers.get(value, ()))
        ]
        if not region.native or not any(value.size for value in wanted):
            operations += region.operations
            continue
        # The kernel counts lanes by its first output.
        wanted.sort(key=lambda value: not value.size)
        builder, arguments, outputs = _lower(region.operations, wanted, packable)
        parts = {}
        if pack := pack_weights(builder):
            value = weights.setdefault(pack.name, Value(jax.core.ShapedArray((pack.buffer.size,), np.int32)))
            arguments[value], recipes[pack.name] = pack.buffer, pack.recipe
            parts = {part: (pack.buffer, offset) for part, offset in pack.offsets.items()}
        code = assemble(builder.instructions, list(arguments.values()), outputs, parts)
        calls, news = _call(code, list(arguments), wanted, region.operations[0].origin)
        operations += calls
        replacements.update(zip(wanted, news, strict=True))
    graph = substitute(replace(graph, weights=weights, operations=tuple(operations)), replacements)
    return Optimized(prune(graph), recipes)


def _is_on(target: Target) -> bool:
    return target.native and kernels.available(FAMILY)


def _packable(graph: Graph) -> dict[Value, str]:
    """The values to copy into a pack, with the weight of each: small ones, and tiny narrow ones widened."""
    names = {value: name for name, value in graph.weights.items()}
    packable = {value: name for value, name in names.items() if value.size <= MOST_COPIED}
    for operation in graph.operations:
        if operation.kind == "convert_element_type" and operation.outputs[0].dtype == np.float32:
            (weight,) = operation.inputs
            if weight in names and _is_narrow(weight) and weight.size <= _MOST_WIDENED:
                packable[operation.outputs[0]] = names[weight]
    return packable


def _is_narrow(weight: Value) -> bool:
    return weight.dtype in (jnp.bfloat16, np.float16, np.int8)


def _lower(
    operations: Sequence[Operation], wanted: Sequence[Value], packable: Mapping[Value, str]
) -> tuple[Builder, dict[Value, Buffer], list[Buffer]]:
    """The instructions, the arguments that they read, and the buffers that they leave `wanted` in."""
    builder = Builder()
    made = {value for operation in operations for value in operation.outputs}
    read = dict.fromkeys(value for operation in operations for value in operation.inputs)
    given = [
        value for value in read if value not in made and (value.constant is None or value.size > MOST_COPIED)
    ]
    arguments = {value: fresh(value.shape) for value in given if value not in packable}
    tensors: dict[Value, Tensor] = {
        x: arguments.get(x) or builder.weight(packable[x], x.shape) for x in given
    }
    results = lower(builder, operations, tensors, wanted)

    # A result that fills a temporary buffer is computed straight into its output.
    unclaimed = {x.operands[0].buffer.root for x in builder.instructions if x.opcode not in ("seek", "when")}
    outputs = []
    for x in results:
        if not (isinstance(x, View) and x.buffer in unclaimed and x.is_whole):
            x = builder.write(fresh(x.shape), x)
        unclaimed.discard(x.buffer)
        outputs.append(x.buffer)
    return builder, {value: view.buffer for value, view in arguments.items()}, outputs


def _call(
    code: Program, arguments: Sequence[Value], wanted: Sequence[Value], origin: tuple[Any, ...]
) -> tuple[list[Operation], tuple[Value, ...]]:
    def held(dtype: Any) -> Any:
        return np.int32 if dtype.kind == "b" else dtype

    def call(*arrays: jax.Array) -> list[jax.Array]:
        structs = [jax.ShapeDtypeStruct(value.shape, held(value.dtype)) for value in wanted]
        results = code.run(structs, *(x.astype(np.int32) if x.dtype == bool else x for x in arrays))
        return [x != 0 if value.dtype == bool else x for x, value in zip(results, wanted, strict=True)]

    return splice(call, *arguments, origin=origin)
