"""Reading and converting checkpoints."""

import contextlib
import functools
import io
import json
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np
import safetensors.flax
import safetensors.numpy

import jaxrt
import jaxrt.cli

from .. import files, memory
from ..harness import Disagreement, Options, Skip, in_new_process, race, seconds
from ..results import LEVEL, Result

TENSOR = (2048, 4096)
TENSOR_BYTES = 4 * TENSOR[0] * TENSOR[1]


def _abstract(path: Path) -> dict[str, jax.ShapeDtypeStruct]:
    with jaxrt.open_checkpoint(path) as checkpoint:
        dtypes = {
            raw.dtype: getattr(ml_dtypes, raw.dtype.value, raw.dtype.value) for raw in checkpoint.values()
        }
        return {name: jax.ShapeDtypeStruct(raw.shape, dtypes[raw.dtype]) for name, raw in checkpoint.items()}


def _load(path: Path, like: Any) -> Any:
    return jax.block_until_ready(jaxrt.load(path, like))


def _require_same_bits(got: dict[str, Any], want: dict[str, Any]) -> None:
    for name, array in want.items():
        if np.asarray(got[name]).tobytes() != np.asarray(array).tobytes():
            raise Disagreement(f"jaxrt and safetensors read different values for {name}")


def read(options: Options) -> Iterator[Result]:
    """The peer is several times faster in some processes than in others, so the race is run in many."""
    path = files.download(files.SMOLLM2, "model.safetensors")
    runs = [in_new_process(_race_readers, path, options) for _ in range(options.size(9, 2))]
    fastest, *_, slowest = sorted(runs, key=lambda times: times["safetensors.flax"])
    work = f"Read SmolLM2's {path.stat().st_size / 1e6:.0f} MB, in the peer's"
    yield Result.of(f"{work} fastest of {len(runs)} runs", fastest, must=LEVEL, goal=2)
    yield Result.of(f"{work} slowest", slowest)


def _race_readers(path: Path, options: Options) -> dict[str, float]:
    readers = {
        "safetensors.flax": lambda: jax.block_until_ready(safetensors.flax.load_file(path)),
        "jaxrt": functools.partial(_load, path, _abstract(path)),
    }
    _require_same_bits(readers["jaxrt"](), readers["safetensors.flax"]())
    return race(readers, options)


def large_checkpoint(options: Options) -> Iterator[Result]:
    count = options.size(90, 12)
    size = count * TENSOR_BYTES
    options.cache.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(options.cache).free < 2.1 * size:
        raise Skip(f"it needs {2.1 * size / 1e9:.1f} GB free in the --cache folder")
    with tempfile.TemporaryDirectory(dir=options.cache) as folder:
        path, label = Path(folder, "large.safetensors"), f"a checkpoint of {size / 1e9:.1f} GB"
        _write_large(path, count)
        opening, loading = in_new_process(_open_and_load, path)
        yield Result(f"Memory to open {label}", opening, "B", limit=100e6)
        yield Result("Peak memory to load it, over the model's size", loading / size, "x", limit=1.3)
        for suffix in ("safetensors", "gguf"):
            growth = in_new_process(_convert, path, Path(folder, f"converted.{suffix}"))
            work = f"Peak memory to convert it to f16 {suffix}, over one tensor's size"
            yield Result(work, growth / TENSOR_BYTES, "x", limit=8)


def _write_large(path: Path, count: int) -> None:
    """Writes a safetensors file a tensor at a time, which the format's own library cannot."""
    spans = {f"layers.{i}.w": [i * TENSOR_BYTES, (i + 1) * TENSOR_BYTES] for i in range(count)}
    entries = {name: {"dtype": "F32", "shape": TENSOR, "data_offsets": span} for name, span in spans.items()}
    header, data = json.dumps(entries).encode(), files.noise(*TENSOR)
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.writelines([data.data] * count)


def _open_and_load(path: Path) -> tuple[int, int]:
    """How far memory rises above the imports for each."""
    _ = jaxrt.open_checkpoint, jaxrt.load, jax.devices()
    opening = memory.peak_growth(lambda: _abstract(path))
    return opening, memory.peak_growth(lambda: _load(path, _abstract(path)))


def _convert(source: Path, target: Path) -> int:
    def convert(source: Path) -> None:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
            try:
                jaxrt.cli.main(["convert", str(source), str(target), "--dtype", "f16"])
            except SystemExit as stop:
                if stop.code:
                    raise RuntimeError(errors.getvalue()) from None
        target.unlink()

    tiny = source.with_name("tiny.safetensors")
    safetensors.numpy.save_file({"w": files.noise(32, 32)}, tiny)
    convert(tiny)  # so that imports are not counted
    return memory.peak_growth(lambda: convert(source))


def many_tensors(options: Options) -> Iterator[Result]:
    few, many = options.size((5_000, 50_000), (500, 5_000))
    with tempfile.TemporaryDirectory() as folder:
        times = {}
        for count in (few, many):
            path = Path(folder, f"{count}.safetensors")
            tensors = {f"layers.{i}.w": row for i, row in enumerate(files.noise(count, 16))}
            safetensors.numpy.save_file(tensors, path)
            load = functools.partial(_load, path, _abstract(path))
            _require_same_bits(load(), tensors)
            times[count] = statistics.median(seconds(load) for _ in range(3))
    yield Result(f"Load {few:,} tensors", times[few])
    # Linear growth gives 10 and quadratic growth 100. The allowance is for the processor's caches.
    yield Result(f"Load {many:,} tensors, over the time for {few:,}", times[many] / times[few], "x", limit=15)
