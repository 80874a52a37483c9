"""Digests what the state of a stream means, so that a saved one is never read as something else."""

from jaxrt.graph.kinds import RESHAPES
from jaxrt.pulse.emit.circuit import Circuit
from jaxrt.pulse.pulsed import Meaning, digest
from jaxrt.pulse.signals.signal import Signal


def meanings(circuit: Circuit) -> tuple[Meaning, ...]:
    """Each leaf's name, type and timing, and the operations and weights that lead to it."""
    lineage: dict[Signal, str] = {}
    weights: dict[Signal, frozenset[str]] = {}
    for x in circuit.signals:
        kind, inputs = x.operation.kind if x.operation else None, x.inputs[: len(x.inputs) - x.aids]
        if not x.live:
            # How a constant is spelled varies too much between versions, so only its weights count.
            weights[x] = frozenset([x.weight] if x.weight else ()).union(*(weights[y] for y in x.inputs))
            lineage[x] = digest(sorted(weights[x]))
        elif len(inputs) == 1 and (kind is None or kind in RESHAPES):
            # JAX adds and drops these from one version to the next, and they change no entry.
            lineage[x] = lineage[inputs[0]]
        else:
            order = x.operation.params.get("permutation", ()) if x.operation else ()
            lineage[x] = digest(kind, [int(axis) for axis in order], [lineage[y] for y in inputs])
    return tuple(
        Meaning(
            circuit.names[leaf],
            leaf.initial.shape,
            str(leaf.initial.dtype),
            int(x.clock.rate),
            int(x.clock.ready),
            lineage[x],
            int(x.clock.axis),
        )
        for leaf, x in circuit.owners.items()
        if not leaf.optional
    )
