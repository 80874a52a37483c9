"""The two ends of a flat, named record of state."""

from typing import Any

from jaxrt.errors import Error, nearest

Scalar = bool | int | float


def join(*parts: object) -> str:
    """A leaf's name from its parts: joined with dots, without the empty ones."""
    return ".".join(text for text in map(str, parts) if text)


class StateSink:
    """Collects named leaves: arrays in `tensors`, and Python numbers in `scalars`."""

    def __init__(self) -> None:
        self.tensors: list[tuple[str, Any]] = []
        self.scalars: list[tuple[str, Scalar]] = []
        self._names: set[str] = set()

    def push_tensor(self, prefix: str, leaf: str, tensor: Any) -> None:
        """Adds an array named `prefix.leaf`."""
        if not (hasattr(tensor, "shape") and hasattr(tensor, "dtype")):
            raise Error(
                f"{join(prefix, leaf)!r} is a {type(tensor).__name__}, not an array. "
                "Use push_scalar for Python numbers."
            )
        self.tensors.append((self._claim(prefix, leaf), tensor))

    def push_scalar(self, prefix: str, leaf: str, scalar: Scalar) -> None:
        """Adds a Python bool, int or float named `prefix.leaf`."""
        if not isinstance(scalar, Scalar):
            raise Error(
                f"{join(prefix, leaf)!r} is a {type(scalar).__name__}, not a bool, int or float. "
                "Use push_tensor for arrays."
            )
        self.scalars.append((self._claim(prefix, leaf), scalar))

    def _claim(self, prefix: str, leaf: str) -> str:
        name = join(prefix, leaf)
        if name in self._names:
            raise Error(f"two leaves are both named {name!r}. Rename a key so that their names differ.")
        self._names.add(name)
        return name


class StateSource:
    """Hands out the leaves of a sink by name, and leaves the sink as it is."""

    def __init__(self, sink: StateSink) -> None:
        self._tensors = dict(sink.tensors)
        self._scalars = dict(sink.scalars)

    def take_tensor(self, prefix: str, leaf: str) -> Any:
        """The array named `prefix.leaf`."""
        return _take(self._tensors, join(prefix, leaf), "tensor")

    def take_scalar(self, prefix: str, leaf: str) -> Scalar:
        """The Python number named `prefix.leaf`."""
        scalar: Scalar = _take(self._scalars, join(prefix, leaf), "scalar")
        return scalar

    def __contains__(self, name: str) -> bool:
        return name in self._tensors or name in self._scalars

    def take(self, name: str) -> Any:
        """The leaf of that name, of either kind."""
        return self._scalars[name] if name in self._scalars else _take(self._tensors, name, "leaf")


def _take(leaves: dict[str, Any], name: str, kind: str) -> Any:
    if name not in leaves:
        raise Error(f"the state has no {kind} named {name!r}.{nearest(name, leaves)}")
    return leaves[name]
