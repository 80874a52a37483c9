"""Wherever a call is interrupted, all of it has happened or none, and the work can go on."""

import gc
import itertools
import linecache
import signal
import sys
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrt
from jaxrt.runtime.streaming.variant import Variant

pytestmark = pytest.mark.slow

RUNTIME = str(Path(jaxrt.__file__).parent / "runtime")
STRIDE = 5
"""Set it to 1 to try every line."""
WIDE = 5000
"""A leaf of so many numbers is donated."""


def counting(width):
    def model(state, x):
        return (state[0] + 1, state[1].at[state[0]].set(x.sum())), state[1][0] + x

    return jaxrt.Plan(model, "f32[T]", carry=(0, jnp.zeros(width)))


def looking_ahead(x):
    """Its state is a running sum, one frame of delay, and a cache that is donated."""
    y = jnp.cumsum(x, 1)[..., None] * (jnp.arange(8.0) + 1)
    seen = jnp.tril(jnp.ones((x.shape[1],) * 2, bool))
    z = (jax.nn.softmax(jnp.where(seen, y @ y.mT / 1e4, -jnp.inf)) @ y).min(-1)
    return z + jnp.pad(z, ((0, 0), (0, 1)))[:, 1:]


def frames(count, batch=1):
    return np.ones((batch, count), np.float32)


@pytest.fixture(scope="module")
def plans():
    stream = jaxrt.Plan(looking_ahead, "f32[B,T]", sizes={"B": 1}).pulse("T", 1, capacity=1024)
    return {"small": counting(1), "large": counting(WIDE), "stream": stream}


def session(plan):
    subject = plan.session()
    subject.push(frames(1)) if hasattr(subject, "push") else subject.run(np.ones(1))
    return subject


def pool(plan):
    subject = plan.pool(4)
    lanes = subject.open(), subject.open()
    if hasattr(subject, "push"):
        subject.push(dict.fromkeys(lanes, frames(1)))
    return subject


def empty_pool(plan):
    subject = plan.pool(4)
    subject.open(), subject.open()
    return subject


def given(subject, *inputs):
    return dict(zip(subject.lanes, inputs, strict=False))


CASES = {
    "turn": ("small", session, lambda s: s.run(np.ones(1))),
    "turn in place": ("large", session, lambda s: s.run(np.ones(1))),
    "walk": ("large", session, lambda s: (s.state.inputs or s.walk(np.ones(1)), s.finish())),
    "push": ("stream", session, lambda s: s.push(frames(1))),
    "push of three steps": ("stream", session, lambda s: s.push(frames(18))),
    "flush": ("stream", session, lambda s: s.flush()),
    "two calls": ("small", pool, lambda p: p.run(given(p, np.ones(1), np.ones(2)))),
    "two calls in place": ("large", pool, lambda p: p.run(given(p, np.ones(1), np.ones(2)))),
    "open": ("large", pool, lambda p: p.open()),
    "fork a lane": ("stream", pool, lambda p: p.open(p.freeze(p.lanes[0]))),
    "push to lanes": ("stream", pool, lambda p: p.push(given(p, frames(1), frames(1)))),
    "ragged push": ("stream", pool, lambda p: p.push(given(p, frames(17), frames(2)))),
    "push of a new size": ("stream", empty_pool, lambda p: p.push(given(p, frames(1, batch=2)))),
    "close a lane": ("stream", pool, lambda p: p.close(p.lanes[0])),
}


def snapshot(subject):
    states = map(subject.freeze, subject.lanes) if hasattr(subject, "lanes") else [subject.freeze()]
    # A walk that is open has not yet changed anything.
    whole = [(s.tensors, s.states, s.turns, () if s.tensors else s.inputs) for s in states]
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(jax.tree.map(plain, whole))]


def plain(x):
    return dict(x) if hasattr(x, "items") else x


def interrupted(call, interrupt, at, wanted):
    """Calls `interrupt` at one of the lines that `wanted` picks. Returns whether there was such a line."""
    count, seen = itertools.count(), set()

    def trace(frame, event, _):
        if not wanted(frame.f_code):
            return None
        place = frame, frame.f_lineno
        # Only once a line: Python 3.13 skips handlers if a tracer raises on the way round a comprehension.
        if event == "line" and place not in seen and not guards_a_block(*place):
            seen.add(place)
            if next(count) == at:
                interrupt()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    assert next(count) <= at, "the interrupt was swallowed"
    return False


def guards_a_block(frame, line):
    """Python handles no signal on its way into a `try` or out of a `with`, though it traces those lines."""
    return linecache.getline(frame.f_code.co_filename, line).lstrip().startswith(("with ", "try:"))


def is_free(lock):
    free = lock.acquire(blocking=False)
    return free and not lock.release()


def check_everywhere(plan, start, call, interrupt, wanted):
    before = snapshot(start(plan))
    call(subject := start(plan))
    after, outcomes = snapshot(subject), Counter()
    handler = signal.getsignal(signal.SIGINT)
    with ThreadPoolExecutor(1) as other:
        for at in itertools.count(0, STRIDE):
            subject = start(plan)
            if not interrupted(lambda s=subject: call(s), interrupt, at, wanted):
                return outcomes
            assert other.submit(is_free, subject._lock).result()
            assert gc.isenabled() and signal.getsignal(signal.SIGINT) is handler
            found = snapshot(subject)
            outcomes["before" if found == before else "after"] += 1
            if found == before:
                call(subject)
                found = snapshot(subject)
            assert found == after, at


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("case", CASES)
def test_an_exception_on_the_way_leaves_the_state_before_or_after(plans, case):
    def wanted(code):
        return code.co_filename.startswith(RUNTIME)

    name, start, call = CASES[case]
    outcomes = check_everywhere(plans[name], start, call, raise_interrupt, wanted)
    assert outcomes["before"]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
# Python drops an interrupt that lands in a finalizer, or in JAX's hook in the garbage collector.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("case", ["turn in place", "push", "push of three steps", "two calls in place"])
def test_a_real_signal_at_any_time_loses_no_state_that_was_donated(plans, case):
    name, start, call = CASES[case]
    before = snapshot(start(plans[name]))
    call(subject := start(plans[name]))
    after, interrupts, donations = snapshot(subject), 0, 0

    def interrupt(_, frame):  # A signal that comes late must not stop the whole run of tests.
        if any(caller.f_code is call.__code__ for caller, _ in traceback.walk_stack(frame)):
            raise KeyboardInterrupt

    handler = signal.signal(signal.SIGALRM, interrupt)
    try:
        for delay in (*np.geomspace(2e-6, 1e-3, 150), 10):  # On a busy machine only the last may finish.
            subject = start(plans[name])
            old = subject._rows.buffers if hasattr(subject, "lanes") else subject._moment.buffers
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                call(subject)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
            donations += any(buffer.is_deleted() for buffer in old)
            assert snapshot(subject) in (before, after)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    assert interrupts and donations


@pytest.mark.parametrize("lanes", [None, 2])
@pytest.mark.parametrize("broken", ["program", "trace"])
def test_a_failed_compilation_loses_no_frame_and_can_be_tried_again(monkeypatch, lanes, broken):
    def model(x):  # The second output is still empty after six frames.
        return looking_ahead(x), jnp.pad(x, ((0, 0), (0, 8)))[:, 8:]

    def fail(*_):
        raise RuntimeError("cannot compile")

    plan, x = jaxrt.Plan(model, "f32[1,T]").pulse("T", 1, capacity=1024), np.arange(9, dtype=np.float32)[None]
    subject = plan.pool(lanes) if lanes else plan.session()
    lane = subject.open() if lanes else None

    def push(chunk):
        return subject.push({lane: chunk})[lane] if lanes else subject.push(chunk)

    pieces = [push(x[:, :4])]
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="cannot compile"):
        if broken == "program":  # The step of four frames is compiled, and that of one is not.
            patch.setattr("jaxrt.runtime.engine.program", fail)
        else:
            patch.setattr(Variant, "nothing", property(fail))
        push(x[:, 4:] if broken == "program" else x[:, 4:8])
    pieces += push(x[:, 4:]), subject.close(lane) if lanes else subject.flush()
    for parts, want in zip(zip(*pieces, strict=True), model(x), strict=True):
        np.testing.assert_allclose(np.concatenate(parts, 1), want, rtol=1e-5)


@pytest.mark.parametrize("width", [1, WIDE])
def test_after_a_callback_has_raised_for_one_lane_none_has_advanced_or_the_pool_says_so(width):
    def check(x):
        if (x < 0).any():
            raise ValueError("negative")
        return x

    def model(total, x):
        total = total.at[0].add(jax.pure_callback(check, x, x, vmap_method="sequential").sum())
        return total, total[0]

    subject = jaxrt.Plan(model, "f32[T]", carry=jnp.zeros(width)).pool(2)
    a, b = subject.open(), subject.open()
    with pytest.raises(jaxrt.Error, match="(?s)as it was.*negative" if width == 1 else "Make a new pool"):
        subject.run({a: np.ones(1), b: -np.ones(2)})
    if width == 1:
        assert subject.run({a: np.ones(1), b: np.ones(2)}) == {a: 1, b: 2}
        return
    for call in (lambda: subject.run({a: np.ones(1)}), lambda: subject.freeze(a)):
        with pytest.raises(jaxrt.Error, match="Make a new pool"):
            call()
