"""`jaxrt describe`: a plan's operations and their costs."""

import dataclasses
import enum
import json
from typing import Annotated, Any

from typer import Option

from jaxrt.cli.io.terminal import print_table, readable_size
from jaxrt.cli.plans.flags import ModelFlags, takes_model
from jaxrt.cli.plans.layers import Depth, by_layer
from jaxrt.cli.plans.options import SizeFlags, Unexported, parse_sizes
from jaxrt.cli.plans.subject import open_subject, sizes_for
from jaxrt.errors import InputError, printable
from jaxrt.graph.describe import OperationDescription
from jaxrt.tensor import format_sizes


class Grouping(enum.StrEnum):
    LAYER = "layer"
    OPERATION = "operation"


@takes_model
def describe(
    flags: ModelFlags,
    source: Unexported,
    size: SizeFlags = None,
    by: Annotated[Grouping, Option(help="What a row stands for.")] = Grouping.LAYER,
    depth: Depth = None,
    pulse: Annotated[bool, Option("--pulse", help="Describe one step of the stream.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print every operation as JSON.")] = False,
) -> None:
    """Show the operations of one turn, as the model was written, with FLOPs and memory."""
    given = parse_sizes(size)
    subject = open_subject(source, flags, sizes=given, trained=False)
    if subject.is_exported:
        raise InputError(
            f"{source} is exported, which hides its operations. Describe the config that it came from."
        )
    plan = subject.pulsed() if pulse or flags.stream else subject.plan
    sizes = sizes_for(plan, given)
    description = plan.describe(**sizes)
    if as_json:
        print(json.dumps({"sizes": sizes, **dataclasses.asdict(description)}, default=_plain))
        return
    if by is Grouping.OPERATION:
        rows = [(op.name, op.layer, shapes(op), op.source, f"{op.flops:,}") for op in description.operations]
        print_table(["operation", "layer", "outputs", "source", "FLOPs"], rows, numbers=1)
    else:
        layers = {
            name: [description.operations[position] for position in positions]
            for name, positions in by_layer(description.operations, depth).items()
        }
        totals = [
            (name, shapes(ops[-1]), len(ops), f"{sum(op.flops for op in ops):,}")
            for name, ops in layers.items()
        ]
        print_table(["layer", "last output", "operations", "FLOPs"], totals, numbers=2)
    if subject.outputs:
        inputs = (f"{name} {spec}" for name, spec in zip(subject.names, plan.signature.specs, strict=True))
        print(printable(f"inputs: {', '.join(inputs)}"))
        print(printable(f"outputs: {', '.join(subject.outputs)}"))
    print(
        f"at {format_sizes(sizes) or 'its fixed sizes'}: {len(description.operations)} operations, "
        f"{description.flops:,} FLOPs, about {readable_size(description.peak_bytes)} at the peak"
    )


def shapes(operation: OperationDescription) -> str:
    return " ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in operation.outputs)


def _plain(value: Any) -> str:
    return str(value.value if isinstance(value, enum.Enum) else value)
