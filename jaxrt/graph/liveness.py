"""When each value of a graph is last needed. This decides statuses, donation and what a walk frees."""

from jaxrt.graph.ir import Graph, Value


class Liveness:
    """`ids` numbers the values: arguments first, and then the others as they appear."""

    def __init__(self, graph: Graph) -> None:
        self.ids = {value: number for number, value in enumerate(graph.arguments)}
        last: dict[Value, int] = {}
        owned = {graph.state[name] for name in graph.updates}
        for index, operation in enumerate(graph.operations):
            owned.update(operation.outputs)
            for value in (*operation.inputs, *operation.outputs):
                self.ids.setdefault(value, len(self.ids))
                last[value] = index
        owned.difference_update(graph.results)
        self.reusable = {name for name, value in graph.state.items() if value in owned}
        """The state leaves whose old buffer ends its life within the turn."""
        self.dying: list[list[Value]] = [[] for _ in graph.operations]
        """For each operation, the buffers of the plan's own that nothing needs after it."""
        for value, index in last.items():
            if value in owned:
                self.dying[index].append(value)
