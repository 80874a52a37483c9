"""How long a stream may grow: its capacity, its tables, and the lengths at which the model is the same."""

from jaxrt.pulse.build.builder import Builder
from jaxrt.pulse.build.traces import Difference, Rejection
from jaxrt.pulse.emit.derivation import Derivation
from jaxrt.pulse.proofs.band import largest
from jaxrt.pulse.signals.signal import place


def limit(model: Derivation, builder: Builder) -> None:
    """Ends the stream where it must, and checks the model up to there."""
    for operation, length in builder.limits.items():
        model.end_at(
            length, f"the table that is sliced{place(operation)} has no more rows. Start a new stream."
        )
    if (capacity := builder.reach.capacity) is not None:
        reason = (
            f"its capacity is {capacity}. Freeze it, and resume that in a plan with a larger capacity, "
            "or start a new stream."
        )
        model.end_at(int(builder.reach.longest.limit), reason)
    _check_longer(model, builder)


def _check_longer(model: Derivation, builder: Builder) -> None:
    """Comparing neighbouring lengths misses a branch such as `if T > 200`, which these traces find."""
    reference, size = builder.reference, builder.size
    # NumPy makes a table in full, so the longest trace is shorter for a model that has one.
    length = (2**24, 2**17, 2**11)[builder.reach.degree]
    if any(v.dtype.kind == "f" for v in builder.readers):
        length = min(length, 2**17)  # A float32 cannot spell a much longer one exactly.
    top = (model.schedule.limit - reference.residue) // size
    most = builder.reach.affordable if builder.capacity else max(length // size, 4 * reference.pulses) + 1
    farthest = int(min(most, top))

    def accepted(pulses: int) -> bool:
        try:
            return pulses <= reference.pulses or model.endings.witness(reference.length(pulses), run=False)
        except Rejection:
            return False
        except Difference:
            # JAX leaves out a slice that takes all of a table.
            if reference.length(pulses) not in builder.limits.values():
                raise
            return accepted(pulses - 1)

    if farthest > 1024 // size > reference.pulses:
        accepted(1024 // size)
    pulses = largest(accepted, farthest, farthest) or 0
    if pulses < farthest:
        model.end_at(reference.length(pulses), "the model itself accepts no more. Start a new stream.")
