"""A graph as plain data, for people and tools to read."""

from dataclasses import dataclass

from jaxrt.graph.describe.cost import flops, live_bytes
from jaxrt.graph.describe.layers import locate
from jaxrt.graph.ir import Graph, Value
from jaxrt.graph.liveness import Liveness
from jaxrt.tensor import TensorDescription, TensorStatus


@dataclass(frozen=True)
class OperationDescription:
    """One operation of the model as written. Literal numbers are not among its `inputs`."""

    name: str
    primitive: str
    inputs: tuple[TensorDescription, ...]
    outputs: tuple[TensorDescription, ...]
    flops: int
    source: str
    """The line of the model's code, as `encoder.py:41 (Encoder.__call__)`."""
    layer: str
    """The innermost part of the model that it ran in and that has leaves, by their path."""
    live_bytes: int
    """An estimate of all the memory that is held while it runs."""


@dataclass(frozen=True)
class Description:
    """A turn at some sizes. `peak_bytes` is an estimate, and includes weights, state and inputs."""

    operations: tuple[OperationDescription, ...]
    flops: int
    peak_bytes: int


def describe(graph: Graph) -> Description:
    liveness, held = Liveness(graph), live_bytes(graph)
    places = locate(graph)

    def use(value: Value, status: TensorStatus) -> TensorDescription:
        return TensorDescription(liveness.ids[value], value.shape, status, value.dtype)

    operations = []
    for index, operation in enumerate(graph.operations):
        inputs = [value for value in operation.inputs if value.constant is None or value.ndim]
        ends = {position for value, position in _positions(inputs).items() if value in liveness.dying[index]}
        statuses = (
            TensorStatus.READ_WRITE if n in ends else TensorStatus.READ_ONLY for n in range(len(inputs))
        )
        operations.append(
            OperationDescription(
                name=f"{operation.kind}_{index}",
                primitive=operation.kind,
                inputs=tuple(map(use, inputs, statuses)),
                outputs=tuple(use(value, TensorStatus.NOT_INIT) for value in operation.outputs),
                flops=flops(operation),
                source=places[operation].source,
                layer=places[operation].layer,
                live_bytes=held[index],
            )
        )
    peak = max(held, default=sum(value.nbytes for value in graph.arguments))
    return Description(tuple(operations), sum(operation.flops for operation in operations), peak)


def _positions(values: list[Value]) -> dict[Value, int]:
    """Where each value appears last."""
    return {value: position for position, value in enumerate(values)}
