"""From a new process to its first result. Each contender imports only what it needs, so imports are local."""

import os
import pickle
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen, check_output

import numpy as np

from .. import bundled, files, memory, peers
from ..harness import Disagreement, Options, agree, in_new_process
from ..results import LEVEL, Result

Start = Callable[[Path], peers.Call]
CAPACITY = 256
LAPS = 11
"""For the rows that have a target. One start can differ from the next by a fifth."""


def _first_result(
    start: Start, path: Path, x: np.ndarray, cache: str | None
) -> tuple[np.ndarray, float, int]:
    if cache is not None:
        import jaxrt

        jaxrt.cache_compilations(cache)
    return start(path)(x), time.monotonic(), memory.peak()


def _compare(
    model: str,
    x: np.ndarray,
    ours: tuple[Start, Path],
    others: dict[str, tuple[Start, Path]],
    tolerance: float = 1e-3,
    must: float | None = None,
    laps: int = 1,
) -> Iterator[Result]:
    outputs, peaks, again = {}, {}, "a second start"
    samples: dict[str, list[float]] = defaultdict(list)
    for _ in range(laps):
        with tempfile.TemporaryDirectory() as folder:
            for name, (start, path) in (others | {"jaxrt": ours, again: ours}).items():
                cache, launched = None if name in others else folder, time.monotonic()
                outputs[name], ended, peaks[name] = in_new_process(_first_result, start, path, x, cache)
                samples[name].append(ended - launched)
        agree(outputs, tolerance)
    times = {name: statistics.median(seconds) for name, seconds in samples.items()}
    yield Result.of(f"{model}, a live plan's first result", times, *others)
    yield Result(f"{model}, second start", times[again], peers={"the first": times["jaxrt"]}, must=must)
    yield Result.of(f"{model}, a live plan's peak memory", peaks, *others, unit="B")


def _launched(start: Start, path: Path, x: np.ndarray) -> tuple[np.ndarray, float, int]:
    """The first result of a bare interpreter, its seconds and its peak memory.

    `in_new_process` imports the benchmark too, which takes longer than opening a bundle does.
    """
    code = f"""
import pickle, sys, time
start, path, x = pickle.load(sys.stdin.buffer)
y, ended = start(path)(x), time.monotonic()
from {memory.__name__} import peak
pickle.dump((y, ended, peak()), sys.stdout.buffer)
"""
    environment, given = (
        os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        pickle.dumps((start, path, x)),
    )
    launched = time.monotonic()
    y, ended, peak = pickle.loads(check_output([sys.executable, "-c", code], input=given, env=environment))
    return y, ended - launched, peak


def _compare_bundle(
    model: str,
    x: np.ndarray,
    starts: dict[str, tuple[Start, Path]],
    tolerance: float,
    laps: int,
    **target: float,
) -> Iterator[Result]:
    outputs, samples = {}, defaultdict(list)
    for lap in range(laps):
        for name in np.roll(list(starts), -lap).tolist():
            outputs[name], elapsed, peak = _launched(*starts[name], x)
            samples[name].append((elapsed, peak))
        agree(outputs, tolerance)
    times, peaks = (
        {name: statistics.median(row[i] for row in samples[name]) for name in starts} for i in (0, 1)
    )
    yield Result.of(f"{model}'s bundle, first result", times, **target)
    yield Result.of(f"{model}'s bundle, peak memory", peaks, unit="B", must=LEVEL)


def start_gtcrn_bundle(options: Options) -> Iterator[Result]:
    from .. import subjects

    (checkpoint, streamed), x = files.gtcrn_files(options), files.noise(1, 1, 257, 2)
    with bundled.written(options, subjects.pulsed_gtcrn(checkpoint)) as path:
        starts = {
            "ONNX Runtime, 1 thread": (partial(peers.onnx_gtcrn, threads=1), streamed),
            "ONNX Runtime, all cores": (peers.onnx_gtcrn, streamed),
            "jaxrt": (bundled.pushing, path),
        }
        yield from _compare_bundle("GTCRN", x, starts, 1e-3, options.size(LAPS, 1), must=1 / 0.67, goal=2)


def start_smollm2_bundle(options: Options) -> Iterator[Result]:
    from .. import peer_files, subjects

    starts = {"llama.cpp BF16": (_llama_cpp, peer_files.smollm2_gguf(options, "BF16"))}
    folder, ids = files.model_folder(files.SMOLLM2), files.text_ids(files.SMOLLM2, 1, 20)
    with bundled.written(options, subjects.pulsed_language_model(folder, CAPACITY)) as path:
        starts["jaxrt"] = bundled.decoding, path
        yield from _compare_bundle("SmolLM2", ids, starts, 0.03, options.size(LAPS, 1), must=1, goal=1 / 0.67)


def _first_token(folder: Path, cache: str) -> tuple[float, bytes]:
    """The seconds until `jaxrt generate` prints something, and all that it prints."""
    command = [sys.executable, "-m", "jaxrt.cli", "generate", str(folder), "What is JAX?", "--max-tokens=8"]
    launched = time.monotonic()
    with Popen(
        command, stdout=PIPE, stderr=PIPE, bufsize=0, env=os.environ | {"JAXRT_CACHE": cache}
    ) as process:
        first, elapsed = process.stdout.read(1), time.monotonic() - launched
        rest, errors = process.communicate()
    if process.returncode:
        raise RuntimeError(errors.decode())
    return elapsed, first + rest


def start_generate(options: Options) -> Iterator[Result]:
    for name in ("tokenizer.json", "tokenizer_config.json"):
        files.download(files.SMOLLM2, name)
    folder, laps = files.model_folder(files.SMOLLM2), []
    for _ in range(options.size(LAPS, 1)):
        with tempfile.TemporaryDirectory() as cache:
            (first, said), (second, again) = _first_token(folder, cache), _first_token(folder, cache)
        if said != again:
            raise Disagreement(f"the first start wrote {said!r} and the second {again!r}")
        laps.append((first, second))
    first, second = map(statistics.median, zip(*laps, strict=True))
    yield Result("`jaxrt generate` with SmolLM2, second start", second, peers={"the first": first}, must=2)


def start_tcn(options: Options) -> Iterator[Result]:
    from .. import peer_files, subjects

    path = peer_files.tcn_onnx(options, subjects.TCN().layers())
    x = files.noise(1, 1, subjects.CHANNELS)
    return _compare("TCN", x, (_tcn, path), {"tract": (peers.tract_stream, path)})


def start_gtcrn(options: Options) -> Iterator[Result]:
    checkpoint, streamed = files.gtcrn_files(options)
    others = {"ONNX Runtime": (peers.onnx_gtcrn, streamed)}
    return _compare("GTCRN", files.noise(1, 1, 257, 2), (_gtcrn, checkpoint), others)


def start_smollm2(options: Options) -> Iterator[Result]:
    from .. import peer_files

    others = {"llama.cpp BF16": (_llama_cpp, peer_files.smollm2_gguf(options, "BF16"))}
    ours = _smollm2, files.model_folder(files.SMOLLM2)
    return _compare(
        "SmolLM2",
        files.text_ids(files.SMOLLM2, 1, 20),
        ours,
        others,
        0.03,
        must=2,
        laps=options.size(LAPS, 1),
    )


def start_minilm(options: Options) -> Iterator[Result]:
    others = {"ONNX Runtime": (peers.onnx_minilm, files.download(files.MINILM_ONNX, "onnx/model.onnx"))}
    ours = _minilm, files.model_folder(files.MINILM)
    return _compare("MiniLM", files.text_ids(files.MINILM, 1, 128), ours, others)


def start_resnet18(options: Options) -> Iterator[Result]:
    from .. import peer_files

    others = {"ONNX Runtime": (_onnx_resnet, peer_files.resnet18_onnx(options))}
    ours = _resnet, files.model_folder(files.RESNET18)
    return _compare("ResNet-18", files.noise(1, 224, 224, 3), ours, others)


_llama_cpp = partial(peers.llama_cpp_push, capacity=CAPACITY)


def _onnx_resnet(path: Path) -> peers.Call:
    call = peers.onnx_resnet(path)
    return lambda images: call(images.transpose(0, 3, 1, 2))


def _tcn(_: Path) -> peers.Call:
    from .. import subjects

    return subjects.pushing(subjects.pulsed_tcn())


def _gtcrn(checkpoint: Path) -> peers.Call:
    from .. import subjects

    return subjects.pushing(subjects.pulsed_gtcrn(checkpoint))


def _smollm2(folder: Path) -> peers.Call:
    from .. import subjects

    return subjects.Decoder(subjects.pulsed_language_model(folder, CAPACITY)).push


def _minilm(folder: Path) -> peers.Call:
    from .. import subjects

    return subjects.encoding(subjects.minilm(subjects.pretrained(folder)))


def _resnet(folder: Path) -> peers.Call:
    from .. import subjects

    return subjects.running(subjects.resnet(subjects.pretrained(folder)))
