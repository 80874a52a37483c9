"""The two types of session state. Both are pytrees, and neither changes when its session runs on."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Self, TypeVar

import jax
import numpy as np

from jaxrt.errors import Error
from jaxrt.runtime.placement import to_host
from jaxrt.tensor.keys import is_key

T = TypeVar("T")
_FIELDS = ("inputs", "resolved_symbols", "tensors", "states", "turns")
_ALL = (*_FIELDS, "values")
_COUNTED = ("resolved_symbols", "states", "turns")


@dataclass(eq=False)
class SessionState:
    """Everything that a session carries from turn to turn. `SessionState()` is the empty state."""

    inputs: dict[int, Any] = field(default_factory=dict)
    """Data that was received and not yet consumed, by its position among the flattened inputs."""
    resolved_symbols: dict[str, Any] = field(default_factory=dict)
    """The size of each symbol at the last turn, and -1 before the first."""
    tensors: dict[str, Any] = field(default_factory=dict)
    """The model's own variables that the plan writes."""
    states: dict[str, Any] = field(default_factory=dict)
    """The state that jaxrt added: delay buffers, caches and positions."""
    turns: Any = 0
    scratch: Any = None
    """A cache that can be rebuilt. It is no pytree leaf, and a clone does not have it."""

    def clone(self) -> Self:
        """A copy that shares nothing that can be changed."""
        return _clone(self)

    @property
    def nbytes(self) -> int:
        return _nbytes(self)


@dataclass(frozen=True, eq=False, repr=False)
class FrozenSimpleState:
    """An immutable snapshot of a session, with the fields of `SessionState` but `scratch`."""

    inputs: Mapping[int, Any]
    resolved_symbols: Mapping[str, Any]
    tensors: Mapping[str, Any]
    states: Mapping[str, Any]
    turns: Any
    values: Mapping[int, Any]
    """The live intermediate results by tensor id, if it was frozen in the middle of a walk."""
    plan: Any = None
    """The plan that it came from, or `None` after pickling."""

    def __post_init__(self) -> None:
        for name in ("inputs", "resolved_symbols", "tensors", "states", "values"):
            if isinstance(leaves := getattr(self, name), Mapping):
                object.__setattr__(self, name, MappingProxyType(dict(leaves)))

    def unfreeze(self) -> Any:
        """A new session that carries on from here."""
        return self._plan().session(self)

    def save(self, path: str | os.PathLike[str], weights: bool = False) -> None:
        """Writes an Orbax checkpoint for `Plan.restore`; with `weights`, `jaxrt.load` reads it too."""
        self._plan()._save(self, path, weights)

    def to_bytes(self) -> bytes:
        """The state for `Plan.from_bytes`, or for a bundle of the plan, in Python or in C."""
        data: bytes = self._plan()._to_bytes(self)
        return data

    def clone(self) -> Self:
        """A copy that shares nothing that can be changed."""
        return _clone(self)

    @property
    def nbytes(self) -> int:
        return _nbytes(self)

    def _plan(self) -> Any:
        if self.plan is None:
            raise Error("this state has no plan, since it was pickled. Resume it with plan.session(state).")
        return self.plan

    def __reduce__(self) -> tuple[Any, ...]:
        children = tuple(child for _, child in _frozen_children(self)[0])
        return _unpickle, (_PICKLE_VERSION, jax.tree.map(_Pickled.of, children))

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self.clone()

    def __repr__(self) -> str:
        return (
            f"FrozenSimpleState(turns={self.turns}, tensors={list(self.tensors)}, states={list(self.states)})"
        )


def counter(number: int) -> Any:
    """A count as a leaf: an int32, as JAX would have it, for as long as that fits."""
    return np.int32(number) if number < 2**31 else np.int64(number)


def from_tree(tree: Mapping[str, Any]) -> SessionState | FrozenSimpleState | None:
    """The state that Orbax restored without a target, as nested dicts; `None` if this is no such tree."""
    if not {"tensors", "turns"} <= tree.keys() <= set(_ALL):
        return None
    inputs, values = ({int(key): x for key, x in tree.get(name, {}).items()} for name in ("inputs", "values"))
    fields = _fields([inputs, *(tree.get(name, {}) for name in _FIELDS[1:])])
    frozen: list[Any] = [*fields, values]
    return FrozenSimpleState(*frozen) if values else SessionState(*fields)


def _clone(state: T) -> T:
    copy: T = jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, state)
    return copy


def _nbytes(state: Any) -> int:
    return sum(int(getattr(leaf, "nbytes", 0)) for leaf in jax.tree.leaves(state))


def _children(state: Any, names: tuple[str, ...]) -> list[tuple[Any, Any]]:
    """Counts are NumPy scalars as attributes, and arrays as leaves, since Orbax takes no such scalars."""
    return [(jax.tree_util.GetAttrKey(name), _each(_as_array, getattr(state, name))) for name in names]


def _fields(children: Any) -> list[Any]:
    return [
        _each(_as_scalar, child) if name in _COUNTED else child
        for name, child in zip(_ALL, children, strict=False)
    ]


def _each(convert: Callable[[Any], Any], child: Any) -> Any:
    is_plain = type(child) in (dict, MappingProxyType)
    return {key: convert(leaf) for key, leaf in child.items()} if is_plain else convert(child)


def _as_array(leaf: Any) -> Any:
    return np.asarray(leaf) if isinstance(leaf, np.generic) else leaf


def _as_scalar(leaf: Any) -> Any:
    return leaf[()] if type(leaf) is np.ndarray and not leaf.ndim else leaf


def _frozen_children(state: FrozenSimpleState) -> tuple[list[tuple[Any, Any]], Any]:
    return _children(state, _ALL), state.plan


jax.tree_util.register_pytree_with_keys(
    SessionState,
    lambda state: (_children(state, _FIELDS), None),
    lambda _, children: SessionState(*_fields(children)),
)
jax.tree_util.register_pytree_with_keys(
    FrozenSimpleState, _frozen_children, lambda plan, children: FrozenSimpleState(*[*_fields(children), plan])
)

_PICKLE_VERSION = 1


@dataclass(frozen=True)
class _Pickled:
    """A leaf as plain data, which needs neither the devices nor the JAX version that it came from."""

    data: Any
    key_impl: str | None

    @classmethod
    def of(cls, leaf: Any) -> "_Pickled":
        if not isinstance(leaf, jax.Array):
            return cls(leaf, None)
        return cls(to_host(leaf), str(jax.random.key_impl(leaf)) if is_key(leaf) else None)

    def leaf(self) -> Any:
        return jax.random.wrap_key_data(self.data, impl=self.key_impl) if self.key_impl else self.data


def _unpickle(version: int, children: Any) -> FrozenSimpleState:
    if version > _PICKLE_VERSION:
        raise Error(
            f"this state was pickled in format {version}, by a newer jaxrt. Upgrade jaxrt to read it."
        )
    return FrozenSimpleState(*_fields(jax.tree.map(_Pickled.leaf, children)))
