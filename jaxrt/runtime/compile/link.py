"""Turns a graph that leaves nothing to XLA into a list of kernel calls, for a live plan or a bundle."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxrt.graph import Graph, Operation, Value
from jaxrt.graph.kinds import is_reshape
from jaxrt.kernels.loader import TARGET
from jaxrt.kernels.program import Held, KernelCall, Slab, copy


def is_kernel(operation: Operation) -> bool:
    return operation.kind == "ffi_call" and operation.params["target_name"] == TARGET


def keeps_bytes(operation: Operation) -> bool:
    if operation.kind == "bitcast_convert_type":
        return bool(operation.inputs[0].dtype.itemsize == operation.outputs[0].dtype.itemsize)
    return operation.kind == "filled" or is_reshape(operation)


def link(
    graph: Graph, given: Callable[[Value], Slab], wanted: Sequence[tuple[Value, Slab]]
) -> list[KernelCall]:
    """The calls that put each `wanted` value in its storage. `given` has that of an argument or a constant.

    A storage that is both given and wanted is written in place where a kernel can, and else at the end.
    """
    roots: dict[Value, Value] = {}
    last_read: dict[Value, int] = {}
    for position, operation in enumerate(graph.operations):
        if keeps_bytes(operation):
            roots[operation.outputs[0]] = roots.get(operation.inputs[0], operation.inputs[0])
        else:
            last_read.update((roots.get(x, x), position) for x in operation.inputs)
    last_read.update((roots.get(x, x), len(graph.operations)) for x, _ in wanted)

    made = {value for operation in graph.operations for value in operation.outputs}
    storages = {root: given(root) for root in last_read if root not in made}
    arguments, targets = set(storages.values()), {storage for _, storage in wanted}
    # What is wanted in a place of its own is made there.
    homes = {roots.get(x, x): storage for x, storage in wanted if storage not in arguments}
    calls: list[KernelCall] = []

    def held(value: Value) -> Held:
        return Held(storages[roots.get(value, value)], value.shape, value.dtype)

    for position, operation in enumerate(graph.operations):
        if keeps_bytes(operation):
            continue
        inputs = list(map(held, operation.inputs))
        storages.update((y, homes.get(y) or Slab(y.nbytes)) for y in operation.outputs)
        for index, result in operation.params["input_output_aliases"]:
            old, y = inputs[index].storage, operation.outputs[result]
            is_ours = old not in arguments or old in targets
            is_read = sum(x.storage is old for x in inputs) > 1
            if is_ours and not is_read and last_read[roots.get(x := operation.inputs[index], x)] == position:
                storages[y] = old
            else:
                calls.append(copy(old, storages[y]))
            inputs[index] = inputs[index]._replace(storage=storages[y])
        attributes = _attributes(operation.params["attributes"])
        calls.append(
            KernelCall(attributes.pop("kernel"), inputs, list(map(held, operation.outputs)), attributes)
        )

    moves = [(held(x).storage, target) for x, target in wanted if held(x).storage is not target]
    overwritten = {target for _, target in moves}
    spares = {source: Slab(source.nbytes) for source, _ in moves if source in overwritten}
    calls += (copy(source, spare) for source, spare in spares.items())
    return [*calls, *(copy(spares.get(source, source), target) for source, target in moves)]


def _attributes(frozen: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """JAX wraps an array so that it can be hashed."""
    attributes: Mapping[str, Any] = dict(frozen)
    return {name: getattr(x, "val", x) for name, x in attributes.items() if name != "instructions"}
