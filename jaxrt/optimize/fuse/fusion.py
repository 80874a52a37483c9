"""The pass: replaces each run of small operations with one call of the machine."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jaxrt import kernels
from jaxrt.graph import Graph, Operation, Value, prune, substitute
from jaxrt.kernels.machine import FAMILY
from jaxrt.optimize.contract import Optimized, Target
from jaxrt.optimize.fuse import arithmetic, control, indexing, layout, products, reductions  # noqa: F401 (rules)
from jaxrt.optimize.fuse.calls import compile_region
from jaxrt.optimize.fuse.regions import partition
from jaxrt.optimize.fuse.rules import MOST_COPIED, PRODUCTS, is_supported

_MOST_WEIGHTS = 1 << 23
"""Bytes. More than this outgrows the caches, and is better read by several threads."""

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
    most = _MOST_POOL_WEIGHTS if target.lanes else _MOST_WEIGHTS
    light = sum(weight.nbytes for weight in weights) <= most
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
        wanted = [x for x in made if x in results or not inside.issuperset(readers.get(x, ()))]
        if not region.native or not any(value.size for value in wanted):
            operations += region.operations
            continue
        call = compile_region(region.operations, wanted, packable)
        operations += call.operations
        replacements.update(call.results)
        if pack := call.pack:
            recipes[pack.name] = pack.recipe
            # Regions that read the same weights in the same way share them.
            if weights.setdefault(pack.name, pack.value) is not pack.value:
                replacements[pack.value] = weights[pack.name]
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
