"""Walks that find the operation at which a result first goes wrong."""

from typing import Any, NamedTuple

import numpy as np

from jaxrt.cli.io.outputs import Named
from jaxrt.errors import printable
from jaxrt.graph.describe import OperationDescription
from jaxrt.runtime import Plan
from jaxrt.runtime.placement import to_host
from jaxrt.tensor import TensorStatus


class _Origin(NamedTuple):
    order: int
    kind: str
    place: str


def widened(array: Any) -> Any:
    array = to_host(array)
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def is_finite(array: Any) -> bool:
    return bool(np.isfinite(widened(array)).all())


def are_close(got: Any, want: Any, tolerance: float) -> bool:
    """Integers and booleans must be equal."""
    got, want = to_host(got), to_host(want)
    if got.shape != want.shape:
        return False
    if got.dtype.kind in "biu" and want.dtype.kind in "biu":
        return bool(np.array_equal(got, want))
    return bool(np.allclose(widened(got), widened(want), rtol=tolerance, atol=tolerance, equal_nan=True))


def differences(other: str, got: Named, want: Named, tolerance: float) -> list[str]:
    """Prints the outputs that agree, and returns a line for each of the rest."""
    problems = []
    for name, array in got.items():
        if array.shape != want[name].shape:
            problems.append(f"{name} has shape {array.shape}, and {want[name].shape} in {other}")
            continue
        ours, theirs = widened(array), widened(want[name])
        unequal = ours != theirs  # Equal infinities cannot be subtracted.
        largest = np.abs(ours[unequal] - theirs[unequal]).max(initial=0)
        line = f"against {other}, {name} differs by at most {largest:.3g}"
        if are_close(array, want[name], tolerance):
            print(printable(line))
        else:
            problems.append(f"{line}, which is over the tolerance of {tolerance:g}")
    return problems


def first_not_finite(plan: Plan, arguments: Any) -> str:
    """Where the NaN or infinity that reaches the results comes from.

    One that the model gets rid of again, as a softmax does with the -inf of its mask, is not blamed.
    """
    trails: dict[int, tuple[_Origin, ...]] = {}
    for index, (operation, outputs) in enumerate(plan.session().walk(*arguments)):
        inherited = _worst([trails[tensor.id] for tensor in operation.inputs if tensor.id in trails])
        for tensor in operation.inputs:
            if tensor.status is TensorStatus.READ_WRITE:
                trails.pop(tensor.id, None)
        for tensor, output in zip(operation.outputs, outputs, strict=True):
            if not is_finite(output):
                kind = "NaN" if np.isnan(widened(output)).any() else "infinity"
                is_new = all(origin.kind != kind for origin in inherited)
                trails[tensor.id] = (
                    (*inherited, _Origin(index, kind, _place(operation))) if is_new else inherited
                )
    found = [f"the first {origin.kind} comes from {origin.place}" for origin in _worst(list(trails.values()))]
    return "\n".join(found) or "no operation of a walk makes them so: suspect an input or a lossy mode"


def first_difference(plan: Plan, other: Plan, arguments: Any, tolerance: float) -> str:
    walks = (side.session().walk(*arguments) for side in (plan, other))
    for (operation, ours), (_, theirs) in zip(*walks, strict=True):
        if not all(are_close(a, b, tolerance) for a, b in zip(ours, theirs, strict=True)):
            return f"the first operation that differs is {_place(operation)}"
    return "walks on the two devices agree, so the difference comes from how the plan is compiled"


def _worst(trails: list[tuple[_Origin, ...]]) -> tuple[_Origin, ...]:
    """The trail of the earliest NaN, or else of the earliest infinity."""
    return min(trails, key=lambda trail: (trail[-1].kind != "NaN", trail[-1].order), default=())


def _place(operation: OperationDescription) -> str:
    layer = f" in {operation.layer}" if operation.layer else ""
    return f"`{operation.name}`{layer}, at {operation.source or 'an unknown line'}"
