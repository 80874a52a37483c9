"""Walks a model's layers and a file's scopes side by side, and finds a tensor for each leaf.

A walk costs no more than the smaller of the two trees, so every scope of a file can be tried.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxrt.weights import fused, norms
from jaxrt.weights.layers import Kind, Layer, Leaf
from jaxrt.weights.layouts import Choice, Layouts, named_rule
from jaxrt.weights.linen_layers import doubt, kernel_rules
from jaxrt.weights.rules import OTHER_NAMES, TORCH_NAMES, Array, Rule, Shape
from jaxrt.weights.scopes import Scope, Tensor, merged
from jaxrt.weights.tensors import derived, to_flax

Index = tuple[int, ...]

_INDEX = re.compile(r"0|[1-9][0-9]{0,9}")
_RECURRENT = (Kind.CELL, Kind.RNN, Kind.BIDIRECTIONAL)
# The levels that Flax has and PyTorch lacks.
EXTRA_LEVEL = {Kind.SEQUENTIAL: "layers", Kind.RNN: "cell", Kind.WRAPPER: "layer_instance"}


@dataclass(frozen=True)
class Fill:
    """A tensor in Flax's layout for `leaf[index]`. The index is empty but for stacked layers."""

    leaf: Leaf
    index: Index
    tensor: Tensor


def fills(layer: Layer, scope: Scope, layouts: Layouts, index: Index = ()) -> Iterator[Fill]:
    """What `scope` has for `layer` and the layers below it."""
    if layouts.default != "flax":
        scope = _adapted(layer, scope)
    stacked = list(_stack_fills(layer, scope, layouts, index)) if scope.children else []
    yield from stacked
    for key in _shared(layer.leaves, scope):
        yield from _leaf_fills(layer, key, scope, layouts, index)
    # The numbers in a stack of Sequentials count the stack first.
    if not (stacked and layer.kind is Kind.SEQUENTIAL):
        for child, below in _pairs(layer, scope):
            yield from fills(child, below, layouts, index)


def _stack_fills(layer: Layer, scope: Scope, layouts: Layouts, index: Index) -> Iterator[Fill]:
    """Takes each numbered scope for one slice of a layer that is stacked."""
    sizes = () if layer.is_list else (layer.stack or ())[len(index) :]
    items = scope.children["layers"] if scope.children.keys() == {"layers"} else scope
    for key, below in items.children.items() if sizes else ():
        if _INDEX.fullmatch(key) and int(key) < sizes[0]:
            yield from fills(layer, below, layouts, (*index, int(key)))


def _adapted(layer: Layer, scope: Scope) -> Scope:
    """`scope` with its tensors named and divided as `layer` has them."""
    if layer.path and scope.children.keys() == {"module"} and "module" not in layer.children:
        scope = merged([scope, scope.children["module"]], scope.path)
    if layer.children and (numbered := fused.recurrent_layers(scope)):
        if layer.kind in _RECURRENT and layer.stack == ():
            # A lone layer takes the first. Any others stay unused.
            scope = merged([scope, numbered.children[min(numbered.children, key=int)]], scope.path)
        else:
            scope = merged([scope, numbered, Scope("", children={"layers": numbered})], scope.path)
    if layer.gates:
        return fused.split_cell(layer, layer.gates, scope)
    if layer.kind is Kind.ATTENTION:
        return fused.split_attention(layer, scope)
    return scope


def _pairs(layer: Layer, scope: Scope) -> Iterator[tuple[Layer, Scope]]:
    """The children of `layer`, each with the scope that has its name."""
    lists = () if not layer.children else ((layer.groups, scope.children), (layer.children, scope.groups))
    for ours, theirs in ((layer.children, scope.children), *lists):
        for key in ours if len(ours) <= len(theirs) else theirs:
            if key in ours and key in theirs:
                yield ours[key], theirs[key]
    level = EXTRA_LEVEL.get(layer.kind, "")
    if level not in scope.children and (inner := layer.children.get(level) or layer.groups.get(level)):
        yield inner, scope
    if (adapter := layer.children.get("lora")) and adapter.kind is Kind.ADAPTER:
        yield adapter, scope
    if layer.kind is Kind.ADAPTER and "base_module" in layer.children:
        yield layer.children["base_module"], scope.children.get("base_layer", scope)


def _shared(leaves: dict[str, Leaf], scope: Scope) -> list[str]:
    """The leaves that are worth looking for in `scope`."""
    if len(leaves) <= 16 + len(scope.tensors) + len(scope.children):
        return list(leaves)
    names = dict.fromkeys([*scope.tensors, *scope.children, *TORCH_NAMES, *OTHER_NAMES])
    return [key for key in names if key in leaves]


def _leaf_fills(layer: Layer, key: str, scope: Scope, layouts: Layouts, index: Index) -> Iterator[Fill]:
    leaf = layer.leaves[key]
    tensor = _lookup(layer, key, scope)
    if tensor is None or (index and leaf.is_random):
        return
    exception = layouts.exception(leaf.name, *tensor.names)
    shape = leaf.shape[len(index) :]
    if callable(exception):
        yield Fill(leaf, index, derived(_checked(exception), tensor, shape=shape))
        return
    choice = exception or layouts.default
    if choice == "auto":
        # A bias has one name in both, and its rule leaves Flax's layout as it is.
        choice = tensor.layout or ("flax" if key != "bias" and scope.get(key) else "torch")
    if exception is None and layer.kind is Kind.CUSTOM and key == "kernel" and not scope.get(key):
        # Nothing says how a bare `kernel` is laid out, so `weight` is not assumed to be the same.
        return
    rule = None if choice == "flax" else _rule(layer, key, choice, shape, tensor)
    if rule is None or rule.rank > len(shape):
        yield Fill(leaf, index, tensor)
        return
    if layer.kind is Kind.DOUBTFUL_KERNEL and choice == "torch":
        tensor = _doubted(tensor, layer, shape)
    tensor = to_flax(tensor, rule, shape)
    if key == "kernel" and layer.norms:
        for role, part in norms.wrapped(layer, scope, tensor, rule).items():
            yield Fill(layer.norms.get(role, leaf), index, part)
    else:
        yield Fill(leaf, index, tensor)


def _lookup(layer: Layer, key: str, scope: Scope) -> Tensor | None:
    if tensor := scope.get(key):
        return tensor
    name = TORCH_NAMES.get(key, key)
    for other in (name, OTHER_NAMES.get(key), name.replace(".", ".default.")):
        if other and other not in layer.leaves and (tensor := scope.get(other)):
            return tensor
    return norms.folded(scope, name, layer)


def _rule(layer: Layer, key: str, choice: Choice, shape: Shape, tensor: Tensor) -> Rule | None:
    if named := named_rule(choice, key, shape):
        return named
    if layer.kind not in (Kind.KERNEL, Kind.DOUBTFUL_KERNEL):
        rule = layer.rules.get(key)
        # A bias or a slope that has the leaf's shape already is in order.
        return None if rule and len(rule.axes) == 1 and tensor.shape == shape else rule
    if key == "bias":
        is_flat = tensor.shape != shape and len(tensor.shape) == 1
        return Rule((tuple(range(-len(shape), 0)),)) if is_flat else None
    candidates = kernel_rules(layer, shape, tensor.shape)
    fitting = [rule for rule in candidates if rule.torch_shape(shape) == tensor.shape]
    return next(iter(fitting or candidates), None)


def _doubted(tensor: Tensor, layer: Layer, shape: Shape) -> Tensor:
    if len(tensor.shape) < 3 or len(shape) < 3 or shape[-1] != shape[-2]:
        return tensor
    return replace(tensor, problem=doubt(layer))


def _checked(function: Callable[[Array], Any]) -> Callable[[Array], Array]:
    # The function gets its own copy, so that it may work in place.
    return lambda array: np.asarray(function(np.array(array)))
