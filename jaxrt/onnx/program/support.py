"""Finds each node's operator, and everything about a graph that is not implemented."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import onnx

from jaxrt.errors import printable
from jaxrt.onnx import operators as _families  # noqa: F401
from jaxrt.onnx.program.nodes import Body, OnnxNode
from jaxrt.onnx.table import SUPPLIED, Operator, find
from jaxrt.onnx.values import OperatorError

OLDEST_OPSET, NEWEST_OPSET = 7, 29
_SHOWN = 3


def operator_of(node: OnnxNode) -> Operator | None:
    """`None` for an operator that only the standard's own function defines."""
    return find(node.domain, node.kind, node.opset)


@functools.lru_cache(4096)
def schema_of(domain: str, kind: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(kind, min(opset, 2**31 - 1), domain)
    except onnx.defs.SchemaError:
        return None


def draws(node: OnnxNode) -> bool:
    return bool((meaning := operator_of(node)) and "key" in meaning.parameters)


def is_random(body: Body) -> bool:
    return any(map(draws, body.walk()))


def check_support(body: Body) -> None:
    """Raises one error that lists every fault, with its nodes."""
    faults: dict[str, list[str]] = defaultdict(list)
    for node in body.walk():
        kind = f"{node.domain}.{node.kind}".lstrip(".")
        for fault in _faults(node):
            faults[f"{kind}: {fault}"].append(repr(node.name))
        if node.bodies and node.kind != "If" and any(map(is_random, node.bodies)):
            faults[f"{kind}: random numbers in its body are not implemented"].append(repr(node.name))
    if faults:
        lines = [f"  {printable(fault)}, in {_listed(names)}" for fault, names in faults.items()]
        advice = "Export the model without these, or end the graph before them with `outputs=`."
        raise OperatorError("\n".join(["it needs what is not implemented.", *lines, advice]))


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return f"node{'s' * (len(names) > 1)} {', '.join(names[:_SHOWN])}{more}"


def _faults(node: OnnxNode) -> Iterator[str]:
    schema, meaning = schema_of(node.domain, node.kind, node.opset), operator_of(node)
    newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    if not node.opset:
        yield "the operator is of a domain that the model does not import"
    elif not node.domain and node.opset > newest:
        yield f"opset {node.opset} is newer than {newest}, the last that jaxrt and the `onnx` package know"
    elif (node.domain, node.kind) == ("", "Constant"):  # Any other has become a stored tensor.
        yield "only one value, of numbers, is implemented"
    elif not node.domain and _has_old_meaning(node):
        yield f"its meaning in opset {node.opset} is older than that of opset {OLDEST_OPSET}"
    elif not (meaning or _is_function(schema)):
        yield f"the operator is unknown at opset {node.opset}"
    else:
        yield from _misfits(node, schema) if schema else ()
        yield from _gaps(node, meaning, is_standard=schema is not None) if meaning else ()


def _has_old_meaning(node: OnnxNode) -> bool:
    if node.opset >= OLDEST_OPSET:
        return False
    then, since = (schema_of("", node.kind, opset) for opset in (node.opset, OLDEST_OPSET))
    return bool(then and since and then.since_version != since.since_version)


def _is_function(schema: Any) -> bool:
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def _misfits(node: OnnxNode, schema: onnx.defs.OpSchema) -> Iterator[str]:
    """What the standard does not allow."""
    declared = schema.attributes
    for name in node.attributes:
        if name not in declared:
            yield f"the attribute {name!r} is unknown at opset {node.opset}"
    for name, attribute in declared.items():
        if attribute.required and name not in node.attributes:
            yield f"the attribute {name!r} is missing"
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        yield f"it cannot take {len(node.inputs)} inputs at opset {node.opset}"
    if len(node.outputs) > schema.max_output:
        yield f"it cannot give {len(node.outputs)} outputs at opset {node.opset}"


def _gaps(node: OnnxNode, meaning: Operator, is_standard: bool) -> Iterator[str]:
    """What the function does not take."""
    schema = schema_of(node.domain, node.kind, node.opset)
    for name, value in node.attributes.items():
        if schema and name not in schema.attributes:
            continue
        if name not in meaning.parameters or name in SUPPLIED or (name in meaning.roles and not is_standard):
            yield f"the attribute {name!r} is not implemented"
        elif (choices := meaning.choices(name)) and value not in choices:
            yield f"{name}={value!r} is not implemented, only {' or '.join(map(repr, choices))}"
    if node.inputs and not meaning.input_at(len(node.inputs) - 1):
        yield f"input {len(node.inputs) - 1} is not implemented"
    for name, parameter in meaning.parameters.items() if not is_standard else ():
        is_needed = parameter.kind == parameter.KEYWORD_ONLY and parameter.default is inspect.Parameter.empty
        if is_needed and name not in (*node.attributes, *SUPPLIED):
            yield f"the attribute {name!r} is missing"
