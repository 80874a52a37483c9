"""How long a stream may grow: its capacity, its tables, and the lengths at which the model is the same."""

from collections.abc import Callable

from jaxrt.graph.sizes.family import Twin
from jaxrt.pulse.build.builder import Builder
from jaxrt.pulse.build.traces import Reference, Rejection
from jaxrt.pulse.emit.derivation import Derivation
from jaxrt.pulse.proofs.band import largest
from jaxrt.pulse.signals.signal import place


def at_capacity(reference: Reference, capacity: int | None) -> tuple[int, Twin]:
    """The capacity, less a part of a pulse if the model cannot end on that, and the trace there."""
    assert capacity is not None
    if capacity % reference.size != reference.residue and (twin := reference.twin_or_none(capacity)):
        return capacity, twin
    length = reference.length(max((capacity - reference.residue) // reference.size, 1))
    try:
        return length, reference.twin(max(length, reference.length(reference.pulses)))
    except Rejection as rejection:
        reason = f"{rejection.reason.rstrip('.')}. Pass a smaller capacity."
        raise Rejection(None, reason) from rejection.__cause__


def limit(
    model: Derivation, builder: Builder, capacity: int | None, longest: Callable[[], tuple[int, Twin]]
) -> None:
    """Ends the stream where it must, and checks the model up to there."""
    for operation, length in builder.limits.items():
        model.end_at(
            length, f"the table that is sliced{place(operation)} has no more rows. Start a new stream."
        )
    if capacity is not None:
        reason = (
            f"its capacity is {capacity}. Freeze it, and resume that in a plan with a larger capacity, "
            "or start a new stream."
        )
        model.end_at(min(longest()[0], capacity), reason)
    _check_longer(model, builder.reference, builder)


def _check_longer(model: Derivation, reference: Reference, builder: Builder) -> None:
    """Comparing neighbouring lengths misses a branch such as `if T > 200`, which these traces find."""
    family, size = reference.family, reference.size
    tables = [
        len(family.growth(v)) for op in family.operations() for v in op.inputs if v.constant is not None
    ]
    # NumPy makes a table in full, so the longest trace is shorter for a model that has one.
    length = (2**24, 2**17, 2**11)[min(max(tables, default=0), 2)]
    if any(v.dtype.kind == "f" for v in builder.readers):
        length = min(length, 2**17)  # A float32 cannot spell a much longer one exactly.
    top = (model.schedule.limit - reference.residue) // size
    farthest = min(max(length // size, 4 * reference.pulses) + 1, top) if builder.capacity is None else top

    def accepted(pulses: int) -> bool:
        try:
            return pulses <= reference.pulses or model.endings.witness(reference.length(pulses), run=False)
        except Rejection:
            return False

    if farthest > 1024 // size > reference.pulses:
        accepted(1024 // size)
    pulses = largest(accepted, farthest, farthest) or 0
    if pulses < farthest:
        model.end_at(reference.length(pulses), "the model itself accepts no more. Start a new stream.")
