"""What a live system sees of a stream: its slowest pushes, and its first ones."""

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import jaxrt
import jaxrt.models

from .. import files, plain_jax
from ..harness import Options, agree, every_call, seconds, settle
from ..peers import Call
from ..results import WARM, Result
from ..subjects import CHANNELS, TCN, pulsed_gtcrn, pulsed_tcn
from .streams import gtcrn_pushes, tcn_pushes

BACKLOGS = 3, 17, 700
LANES = 4
SLOWER, FLOOR = 10, 2e-3
"""A first call may take so many times what it takes warm, or so many seconds if that is more."""

Timed = Callable[[str, Callable[[], Any]], Any]
"""Makes a call, and notes its time under a name."""


def tcn_tail(options: Options) -> Iterator[Result]:
    pushes = tcn_pushes(options, pulsed_tcn().compile())
    yield from _tail("TCN", pushes, files.noise(1000, 1, 1, CHANNELS), options)


def gtcrn_tail(options: Options) -> Iterator[Result]:
    pushes = gtcrn_pushes(options, pulsed_gtcrn(files.gtcrn_files(options)[0]).compile())
    yield from _tail("GTCRN", pushes, files.noise(1000, 1, 1, 257, 2), options)


def _tail(model: str, pushes: Mapping[str, Call], frames: np.ndarray, options: Options) -> Iterator[Result]:
    count = options.size(100_000, 2_000)
    times = every_call(pushes, frames, count)
    for figure, percentile, must in (("median", 50, None), ("99th percentile", 99, 1), ("worst", 100, None)):
        figures = {name: float(np.percentile(each, percentile)) for name, each in times.items()}
        yield Result.of(f"{model}, the {figure} of {count:,} pushes", figures, must=must)


def tcn_first(options: Options) -> Iterator[Result]:
    x = files.noise(1, 1 + sum(BACKLOGS), CHANNELS)
    yield from _firsts("TCN", pulsed_tcn(), x, lambda: plain_jax.jitted(TCN())(x), options)


def gtcrn_first(options: Options) -> Iterator[Result]:
    """From samples, so that the stream has a delay, and its flush has work to do."""
    model = jaxrt.models.GTCRN.from_checkpoint(files.gtcrn_files(options)[0])
    pulsed = jaxrt.Plan(model.enhance, "f32[1,N]", sizes={"N": 16384}).pulse("N", 256)
    x = files.noise(1, 256 * (1 + sum(BACKLOGS))) / 8
    yield from _firsts("GTCRN", pulsed, x, lambda: model.enhance(x), options)


def _firsts(
    model: str, pulsed: Any, x: np.ndarray, whole: Callable[[], Any], options: Options
) -> Iterator[Result]:
    chunks = np.split(x, pulsed.schedule.pulse * np.cumsum([1, *BACKLOGS[:-1]]), axis=1)
    names = ["push", *(f"backlog of {frames} frames" for frames in BACKLOGS)]
    pushes = dict(zip(names, chunks, strict=True))
    lives = {
        "a stream": lambda: functools.partial(_stream, pulsed.compile()),
        f"a pool of {LANES}": lambda: functools.partial(_pool, pulsed.pool(LANES).compile()),
    }
    outputs = {}
    for kind, compiled in lives.items():
        outputs[kind], times = _repeated(functools.partial(compiled(), pushes), options.size(21, 6))
        for call, (first, *later) in times.items():
            warm = statistics.median(later)
            work, limit = f"{model}, {kind}: the first {call}", max(SLOWER * warm, FLOOR)
            yield Result(work, first, peers={WARM: warm}, limit=limit)
    # Last, so that it has warmed nothing.
    agree({"the whole sequence": whole()} | outputs, 1e-3)


def _repeated(live: Callable[[Timed], list[Any]], count: int) -> tuple[np.ndarray, dict[str, list[float]]]:
    """The outputs of a first life, and the time of each call in that and in the later ones."""
    times: dict[str, list[float]] = {}

    def timed(name: str, call: Callable[[], Any]) -> Any:
        results = []
        times.setdefault(name, []).append(seconds(lambda: results.append(call())))
        return results[0]

    settle()
    first, *_ = (np.concatenate(live(timed), axis=1) for _ in range(count))
    return first, times


def _stream(pulsed: Any, pushes: Mapping[str, np.ndarray], timed: Timed) -> list[Any]:
    stream = pulsed.session()
    pieces = [timed(name, lambda x=x: np.asarray(stream.push(x))) for name, x in pushes.items()]
    return [*pieces, timed("flush", lambda: np.asarray(stream.flush()))]


def _pool(pool: Any, pushes: Mapping[str, np.ndarray], timed: Timed) -> list[Any]:
    """One lane falls behind, while another keeps time."""
    other = timed("open", pool.open)
    lane, frame = timed("open beside another lane", pool.open), pushes["push"]
    pieces = [timed(name, lambda x=x: pool.push({lane: x, other: frame})[lane]) for name, x in pushes.items()]
    pieces.append(timed("close", lambda: pool.close(lane)))
    pool.close(other, flush=False)
    return pieces
