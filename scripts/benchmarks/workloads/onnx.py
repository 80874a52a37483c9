"""Imported ONNX files: beside ONNX Runtime, tract and the same model in Flax, and the cost of loading one."""

import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxrt
import jaxrt.onnx

from .. import files, memory, peer_files, peers, subjects
from ..harness import Options, Skip, agree, in_new_process, race, seconds
from ..results import LEVEL, Result

ONNX_RUNTIME = "ONNX Runtime"
DENOISER = "deepfilternet3/enc.onnx"

Case = dict[str, Any]
Feed = dict[str, np.ndarray]
Turn = Callable[[], list[np.ndarray]]


def _feed(case: Case) -> Feed:
    rng = np.random.default_rng(0)
    return {
        name: (rng.normal(0, 0.3, shape) if "float" in dtype else rng.integers(0, 200, shape)).astype(dtype)
        for name, (dtype, shape) in case["inputs"].items()
    }


def _load(path: Path, case: Case, time: dict[str, int], **options: Any) -> Any:
    """The model at the case's sizes, but for a symbol along each axis of `time`."""

    def sizes(name: str, shape: list[int]) -> str:
        return ",".join("T" if time.get(name) == axis else str(size) for axis, size in enumerate(shape))

    specs = {name: f"{dtype}[{sizes(name, shape)}]" for name, (dtype, shape) in case["inputs"].items()}
    return jaxrt.onnx.load(path, inputs=specs, constants=case.get("constants"), **options)


def _on_host(results: Any) -> list[np.ndarray]:
    return list(map(np.asarray, results)) if isinstance(results, tuple) else [np.asarray(results)]


def _ours(path: Path, case: Case, feed: Feed, state: dict[str, str]) -> Turn:
    model = _load(path, case, {}, state=state)
    plan, inputs = jaxrt.Plan(model, *model.inputs.values()), [feed[name] for name in model.inputs]
    run = plan.session().run if state else plan.run
    return lambda: _on_host(run(*inputs))


def _theirs(path: Path, case: Case, feed: Feed, state: dict[str, str]) -> Turn:
    session = peers.onnx_session(path)
    feed = feed | {name: np.array(value) for name, value in case.get("constants", {}).items()}
    if not state:
        return lambda: session.run(None, feed)
    feed |= {name: np.zeros_like(feed[name]) for name in state}
    names = [*state.values(), *(y.name for y in session.get_outputs() if y.name not in state.values())]

    def turn() -> list[np.ndarray]:
        results: list[np.ndarray] = session.run(names, feed)
        feed.update(zip(state, results, strict=False))
        return results[len(state) :]

    return turn


def _flat(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.ravel() for array in arrays])


def onnx_files(options: Options) -> Iterator[Result]:
    ratios = []
    for path, case in files.onnx_cases(options).items():
        for state in ({}, case["state"]) if "state" in case else ({},):
            given = path, case, _feed(case), state
            turns = {ONNX_RUNTIME: _theirs(*given), "jaxrt": _ours(*given)}
            agree({name: [_flat(turn()) for _ in range(3)] for name, turn in turns.items()}, 1e-3)
            times = race(turns, options)
            ratios.append(times["jaxrt"] / times[ONNX_RUNTIME])
            work = f"`{path.parent.name}/{path.name}`{', as a session' * bool(state)}"
            yield Result.of(work, times, limit=1.1 * times[ONNX_RUNTIME] + 25e-6)
    work = f"The geometric mean of those {len(ratios)} times over ONNX Runtime's"
    yield Result(work, statistics.geometric_mean(ratios), "x", limit=0.67)


def onnx_frame(options: Options) -> Iterator[Result]:
    found = [pair for pair in files.onnx_cases(options).items() if pair[0].match(DENOISER)]
    if not found:
        raise Skip(f"the --onnx folder has no {DENOISER}")
    ((path, case),), count = found, 12
    model, feed = _load(path, case, case["time"]), _feed(case)
    stream = jaxrt.Plan(model, *model.inputs.values()).pulse("T", 1).session()
    pushes = {
        "tract": peers.tract_frames(path, case["inputs"], case["time"]),
        "jaxrt": lambda *frames: _on_host(stream.push(*frames)),
    }
    frames = [[x.take([t], case["time"][name]) for name, x in feed.items()] for t in range(count)]
    agree({name: [_flat(push(*frame)) for frame in frames] for name, push in pushes.items()}, 1e-3)
    yield Result.of("DeepFilterNet3's encoder, one frame", race(pushes, options, *frames[0]), must=2)


def onnx_minilm(options: Options) -> Iterator[Result]:
    path = files.download(files.MINILM_ONNX, "onnx/model.onnx")
    model = jaxrt.onnx.load(path)
    plan = jaxrt.Plan(model, *model.inputs.values())
    calls = {
        "from Flax": subjects.encoding(
            subjects.minilm(subjects.pretrained(files.model_folder(files.MINILM)))
        ),
        "jaxrt": lambda ids: np.asarray(plan.run(ids, np.ones_like(ids), np.zeros_like(ids))),
    }
    for batch in (1, 16):
        ids = files.text_ids(files.MINILM, batch, 128)
        agree({name: call(ids) for name, call in calls.items()})
        yield Result.of(f"MiniLM from ONNX, {batch}×128 tokens", race(calls, options, ids), must=LEVEL)


def onnx_load(options: Options) -> Iterator[Result]:
    few, many = options.size((1_000, 10_000), (100, 1_000))
    times = {}
    with tempfile.TemporaryDirectory() as folder:
        for count in (few, many):
            peer_files.write_perceptron(path := Path(folder, f"{count}.onnx"), count // 2, 16)
            times[count] = statistics.median(seconds(lambda: jaxrt.onnx.load(path)) for _ in range(3))
        yield Result(f"Load {few:,} nodes", times[few])
        # Linear growth gives 10 and quadratic growth 100. The allowance is for the processor's caches.
        yield Result(
            f"Load {many:,} nodes, over the time for {few:,}", times[many] / times[few], "x", limit=15
        )

        layers, width = options.size(24, 8), 2048
        peer_files.write_perceptron(large := Path(folder, "large.onnx"), layers, width)
        size, growth = 4 * layers * width**2, in_new_process(_peak_of_loading, path, large)
    yield Result(
        f"Peak memory to load {size / 1e6:.0f} MB of weights, over their size", growth / size, "x", limit=1.5
    )


def _peak_of_loading(small: Path, large: Path) -> int:
    def load(path: Path) -> None:
        model = jaxrt.onnx.load(path)
        jax.block_until_ready(jax.live_arrays())
        del model

    load(small)  # so that imports are not counted
    return memory.peak_growth(lambda: load(large))
