"""Takes up a saved stream, which may come from an earlier release or from a plan with another capacity."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxrt.errors import CheckpointError
from jaxrt.graph.axes import changed
from jaxrt.pulse.pulsed import LAPS, POSITION, UNKEPT, Meaning, Schedule, fingerprint
from jaxrt.runtime.leaves import check_state
from jaxrt.runtime.moment import ALL, Moment
from jaxrt.runtime.placement import to_host
from jaxrt.runtime.pure import ADDED
from jaxrt.runtime.state import FrozenSimpleState, SessionState
from jaxrt.runtime.streaming.job import Progress, received
from jaxrt.runtime.streaming.timeless import holding
from jaxrt.runtime.streaming.variant import Variant, fingerprint_leaf

_Pairs = list[tuple[Meaning, Meaning]]
"""Each leaf as the saved stream had it, and as the plan has it."""


def resumed(
    variant: Variant, state: SessionState | FrozenSimpleState, sizes: Mapping[str, int], origin: str
) -> Moment:
    schedule, states = variant.schedule, dict(state.states)
    ended, saved = states.pop("ended", None), states.pop("fingerprint", None)
    states = variant.pulsed.completed(states)
    laps = states[LAPS] if schedule.lap else states.pop(LAPS, 0)
    pairs = list(_paired(schedule, states))
    is_resized = any(old != new for old, new in pairs) and _is(saved, schedule, pairs)
    wanted = {
        name: x for name, x in variant.packing.leaves.items() if name[len(ADDED) :] not in variant.pulsed.held
    }
    for _, new in pairs if is_resized else ():
        del wanted[ADDED + new.name]
    moved = {old.name: states.pop(old.name) for old, _ in pairs if is_resized}
    leaves = {**state.tensors, **{ADDED + name: leaf for name, leaf in states.items()}}
    check_state(leaves, wanted, origin)
    if ended is None or saved is None or not (is_resized or int(saved) == variant.fingerprint):
        raise CheckpointError(
            f"{origin} is from a stream whose buffers mean something else: its model or pulse "
            "differs, or a JAX upgrade changed how the model is traced. Resume it with the plan and "
            "the versions that made it, or push its frames into a new stream."
        )
    pulses = int(states[POSITION]) + int(laps) * schedule.lap
    inputs = _inputs(variant, state.inputs, origin)
    moment = Moment(
        variant.packing,
        (),
        ALL,
        int(state.turns),
        sizes,
        inputs,
        stream=Progress(variant, pulses, bool(ended), pulses + int(states.get(UNKEPT, 0))),
    )
    if (int(laps) and not schedule.lap) or (not ended and received(moment) > schedule.limit):
        length = "more" if laps and not schedule.lap else received(moment)
        raise CheckpointError(
            f"{origin} has {length} frames, and this plan takes {schedule.limit}: {schedule.limit_reason}"
        )
    if is_resized and any(_lacks_frames(old, new, pulses) for old, new in pairs):
        raise CheckpointError(
            f"{origin} has kept only a window of its frames, and this plan's attention needs all of them. "
            "Resume it with the model that made it, or push its frames into a new stream."
        )
    leaves |= {ADDED + name: np.int32(count) for name, count in schedule.counters(pulses).items()}
    leaves |= {
        ADDED + new.name: _moved(moved[old.name], old, new, pulses) for old, new in pairs if is_resized
    }
    return holding(moment._replace(buffers=variant.packing.pack(variant.initial(leaves))))


def _inputs(variant: Variant, saved: Mapping[int, Any], origin: str) -> dict[int, Any]:
    timeless = {index: x for index, x in enumerate(variant.frames(0)) if index not in variant.fed}
    if found := {index: x for index, x in saved.items() if index not in variant.fed}:
        theirs, ours = ({f"input {index}": x for index, x in own.items()} for own in (found, timeless))
        check_state(theirs, ours, origin)
    put = variant.engine.placement.put
    return {
        index: np.array(x) if isinstance(x, np.ndarray) or index in variant.fed else put(x)
        for index, x in saved.items()
    }


def _paired(schedule: Schedule, states: Mapping[str, Any]) -> Iterator[tuple[Meaning, Meaning]]:
    """Guesses which saved leaf each of the plan's was. The fingerprint then tells whether it is so.

    A cache may have been of another length. Where attention has a window that only one of the capacities
    exceeds, one plan has a history in the place of the other's cache.
    """
    counts = {"delay": 0, "cache": 0}
    for new in schedule.meanings:
        own = new.name.partition(".")[0]
        for kind in sorted(counts, key=lambda kind: kind != own) if own in counts else ():
            name = f"{kind}.{counts[kind]}"
            shape = tuple(getattr(states.get(name), "shape", ()))
            fits = len(shape) == len(new.shape) and changed(shape, new.axis, new.shape[new.axis]) == new.shape
            if (
                fits
                and str(states[name].dtype) == new.dtype
                and (shape == new.shape or "cache" in (kind, own))
            ):
                counts[kind] += 1
                yield new._replace(name=name, shape=shape), new
                break


def _is(saved: Any, schedule: Schedule, pairs: _Pairs) -> bool:
    olds = {new: old for old, new in pairs}
    theirs = fingerprint(schedule.pulse, [olds.get(meaning, meaning) for meaning in schedule.meanings])
    return saved is not None and int(saved) == fingerprint_leaf(schedule.pulse, theirs)


def _lacks_frames(old: Meaning, new: Meaning, pulses: int) -> bool:
    """Whether a saved history has dropped frames that the plan's cache would read again."""
    is_forgetful = old.name.startswith("delay") and new.name.startswith("cache")
    return is_forgetful and pulses * new.rate + min(new.ready, 0) > old.shape[old.axis]


def _moved(leaf: Any, old: Meaning, new: Meaning, pulses: int) -> Any:
    """The frames of a saved leaf, each in its place in the plan's."""
    if (old.shape, old.name[:5]) == (new.shape, new.name[:5]):
        return leaf
    end = pulses * new.rate + min(new.ready, 0)
    theirs, ours = (0 if x.name.startswith("cache") else end - x.shape[x.axis] for x in (old, new))
    start, stop = max(theirs, ours, 0), min(end, theirs + old.shape[old.axis], ours + new.shape[new.axis])
    result = np.zeros(new.shape, leaf.dtype)
    if stop > start:
        frames = np.moveaxis(to_host(leaf), old.axis, 0)[start - theirs : stop - theirs]
        np.moveaxis(result, new.axis, 0)[start - ours : stop - ours] = frames
    return result
