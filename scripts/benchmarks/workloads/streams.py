"""Pulsed plans, a frame at a time: a small causal TCN, and GTCRN."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxrt

from .. import bundled, files, memory, peer_files, peers, plain_jax
from ..harness import Options, agree, race
from ..results import LEVEL, Result
from ..subjects import CHANNELS, TCN, pulsed_gtcrn, pulsed_tcn, pushing


def _joined(push: peers.Call, x: np.ndarray) -> np.ndarray:
    return np.concatenate([push(x[:, t : t + 1]) for t in range(x.shape[1])], 1)


def tcn_pushes(options: Options, pulsed: Any) -> dict[str, peers.Call]:
    """A stream of each contender, once they have been seen to agree."""
    model, x = TCN(), files.noise(1, 300, CHANNELS)
    pushes = {
        "tract": peers.tract_stream(peer_files.tcn_onnx(options, model.layers())),
        "hand-streamed jax.jit": plain_jax.tcn_streams(model.layers(), 1)[0],
        "jaxrt": pushing(pulsed),
    }
    agree(
        {"the whole sequence": plain_jax.jitted(model)(x)}
        | {name: _joined(push, x) for name, push in pushes.items()}
    )
    return pushes


def tcn(options: Options) -> Iterator[Result]:
    times = race(tcn_pushes(options, pulsed_tcn()), options, files.noise(1, 1, CHANNELS))
    yield Result.of("TCN, one frame", times, "tract", must=1 / 0.6, goal=1 / 0.33)
    yield Result.of("TCN, one frame", times, "hand-streamed jax.jit", must=LEVEL)


def tcn_bundle(options: Options) -> Iterator[Result]:
    model, x = TCN(), files.noise(1, 300, CHANNELS)
    tract = peers.tract_stream(peer_files.tcn_onnx(options, model.layers()))
    with bundled.written(options, pulsed_tcn()) as path:
        pushes = {"tract": tract, "jaxrt": bundled.pushing(path)}
        whole = {"the whole sequence": plain_jax.jitted(model)(x)}
        agree(whole | {name: _joined(push, x) for name, push in pushes.items()})
        times = race(pushes, options, x[:, :1].copy())
    yield Result.of("TCN, one frame, from a bundle", times, must=1 / 0.25, goal=1 / 0.15)


def gtcrn_pushes(options: Options, pulsed: Any) -> dict[str, peers.Call]:
    _, streamed = files.gtcrn_files(options)
    pushes = {
        "ONNX Runtime, 1 thread": peers.onnx_gtcrn(streamed, 1),
        "ONNX Runtime, all cores": peers.onnx_gtcrn(streamed),
        "jaxrt": pushing(pulsed),
    }
    x = files.noise(1, 48, 257, 2)
    agree({name: _joined(push, x) for name, push in pushes.items()}, 1e-3)
    return pushes


def gtcrn(options: Options) -> Iterator[Result]:
    pushes = gtcrn_pushes(options, pulsed_gtcrn(files.gtcrn_files(options)[0]))
    yield Result.of("GTCRN, one frame", race(pushes, options, files.noise(1, 1, 257, 2)), must=LEVEL, goal=3)


def tcn_pool(options: Options) -> Iterator[Result]:
    count = 64
    pool, by_hand = pulsed_tcn().pool(count), plain_jax.tcn_streams(TCN().layers(), count)
    lanes = [pool.open() for _ in range(count)]

    def pooled(frames: list[np.ndarray]) -> list[np.ndarray]:
        outputs = pool.push(dict(zip(lanes, frames, strict=True)))
        return [np.asarray(outputs[lane]) for lane in lanes]

    def in_turn(frames: list[np.ndarray]) -> list[np.ndarray]:
        return [push(frame) for push, frame in zip(by_hand, frames, strict=True)]

    ticks = {"hand-streamed jax.jit, in turn": in_turn, "jaxrt": pooled}
    inputs = [list(frames) for frames in files.noise(70, count, 1, 1, CHANNELS)]
    agree({name: [tick(frames) for frames in inputs] for name, tick in ticks.items()})
    yield Result.of(f"A pool of {count} TCN streams, one frame each", race(ticks, options, inputs[0]), must=5)


def tcn_long(options: Options) -> Iterator[Result]:
    plan, frame, count = pulsed_tcn(), files.noise(1, 1, CHANNELS), options.size(1_000_000, 20_000)
    old, new = pushing(plan), pushing(plan)
    growth = memory.growth_over(functools.partial(old, frame), count)
    yield Result(f"Growth of the process over {count:,} TCN frames", growth, "B", limit=memory.FLAT)
    x = files.noise(1, 300, CHANNELS)
    # Past the model's reach, nothing that came earlier shows in a frame.
    agree({"a new stream": _joined(new, x)[:, -40:], "the old stream": _joined(old, x)[:, -40:]})
    times = race({"a new stream": new, "jaxrt": old}, options, frame)
    yield Result.of(f"One frame after those {count:,}", times, must=LEVEL)


def tcn_export(options: Options) -> Iterator[Result]:
    plan, x = pulsed_tcn(), files.noise(1, 100, CHANNELS)
    with tempfile.TemporaryDirectory() as folder:
        plan.export(Path(folder, "plan"))
        pushes = {"the live plan": pushing(plan), "jaxrt": pushing(jaxrt.Plan.load(Path(folder, "plan")))}
        agree({name: _joined(push, x) for name, push in pushes.items()})
        yield Result.of("An exported TCN, one frame", race(pushes, options, x[:, :1]))
