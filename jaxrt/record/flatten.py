"""From any model, optimizer or pytree to named leaves, and back."""

from typing import TypeVar

from jaxrt.errors import Error
from jaxrt.record.sink import StateSink, StateSource
from jaxrt.record.tree import split

T = TypeVar("T")


def flatten_state(tree: object) -> StateSink:
    """The leaves of an NNX object, a bound Linen module, an optax state or any pytree, by name.

    Names join attributes, keys and indices with dots. A tied variable appears once. A class can
    choose its own leaves by defining `flatten_state(self, prefix, sink)` and
    `unflatten_state(self, prefix, source)`; the second returns a new object or fills in `self`.
    """
    return split([("", tree)])[0].sink


def unflatten_state(like: T, source: StateSource) -> T:
    """A new object with the structure of `like`, which may be abstract, and the leaves of `source`."""
    record, build = split([("", like)])
    for name, wanted in record.sink.tensors:
        found = source.take(name) if name in source and name not in record.hooked else wanted
        if tuple(getattr(found, "shape", ())) != tuple(wanted.shape):
            raise Error(
                f"leaf {name!r} has shape {tuple(getattr(found, 'shape', ()))} in the source and "
                f"{tuple(wanted.shape)} in `like`. Pass a `like` that was built with the same sizes."
            )
    copy: T = build(source)[0]
    return copy
