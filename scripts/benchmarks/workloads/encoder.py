"""MiniLM, a sentence encoder."""

import time
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

import numpy as np

from .. import bundled, files, memory, peers, plain_jax, subjects
from ..harness import Options, agree, cores, in_new_process, race
from ..machine import has_bfloat16_products
from ..results import LEVEL, Result

BUCKETS = {"T": [16, 32, 64, 128]}
ONNX_RUNTIME = "ONNX Runtime f32"
TARGET = {"must": LEVEL, "goal": 1 / 0.85}


def _model() -> Any:
    return subjects.pretrained(files.model_folder(files.MINILM))


def _peers(ids: np.ndarray, precision: str = "f32") -> dict[str, peers.Call]:
    path = files.download(files.MINILM_ONNX, "onnx/model.onnx")
    openvino = peers.openvino_minilm(path, ids.shape, precision)
    return {ONNX_RUNTIME: peers.onnx_minilm(path), f"OpenVINO {precision}": openvino}


def _jitted(model: Any) -> peers.Call:
    call = plain_jax.jitted(model)
    return lambda ids: call(ids, np.ones_like(ids))


def _sentences(count: int) -> list[np.ndarray]:
    encoded = files.tokenize(files.MINILM, files.sentences())
    return list(islice(cycle(ids for ids in encoded if ids.size <= BUCKETS["T"][-1]), count))


def minilm(options: Options) -> Iterator[Result]:
    model = _model()
    under_jax = {"jax.jit": _jitted(model), "jaxrt": subjects.encoding(subjects.minilm(model))}
    for batch in (1, 16):
        ids = files.text_ids(files.MINILM, batch, 128)
        calls = (native := _peers(ids)) | under_jax
        agree({name: call(ids) for name, call in calls.items()})
        times, work = race(calls, options, ids), f"MiniLM, {batch}×128 tokens, f32"
        yield Result.of(work, times, *native, **TARGET)
        yield Result.of(work, times, "jax.jit", must=LEVEL)


def minilm_bf16(options: Options) -> Iterator[Result]:
    ours = subjects.encoding(subjects.minilm(_model(), compute_dtype="bfloat16"))
    precision, target = (
        ("bf16", {"must": 1 / 0.9, "goal": 1 / 0.75}) if has_bfloat16_products() else ("f32", TARGET)
    )
    for batch in (1, 16):
        ids = files.text_ids(files.MINILM, batch, 128)
        calls = _peers(ids, precision) | {"jaxrt": ours}
        agree({name: call(ids) for name, call in calls.items()}, 0.03)
        times, work = race(calls, options, ids), f"MiniLM, {batch}×128 tokens, bf16 products"
        yield Result.of(work, times, **target)
        if precision == "bf16":
            yield Result.of(work, times, ONNX_RUNTIME, must=1.3)


def minilm_bundle(options: Options) -> Iterator[Result]:
    calls = _peers(ids := files.text_ids(files.MINILM, 1, 128))
    with bundled.written(options, subjects.minilm(_model()), B=1, T=128) as path:
        calls["jaxrt"] = subjects.encoding(bundled.session(path, cores()))
        agree({name: call(ids) for name, call in calls.items()})
        yield Result.of("MiniLM, 1×128 tokens, f32, from a bundle", race(calls, options, ids), **TARGET)


def minilm_accuracy(options: Options) -> Iterator[Result]:
    model, sentences = _model(), _sentences(options.size(64, 8))
    ids = np.concatenate([np.pad(row, ((0, 0), (0, 128 - row.size))) for row in sentences])
    mask = (ids != 0).astype(np.int32)

    def embeddings(**modes: str) -> np.ndarray:
        hidden = np.asarray(subjects.minilm(model, **modes).run(ids, mask), np.float64)
        total = (hidden * mask[..., None]).sum(1)
        return total / np.linalg.norm(total, axis=-1, keepdims=True)

    exact = embeddings()
    for label, modes in (
        subjects.MODES | {'`weight_dtype="bfloat16"`': {"weight_dtype": "bfloat16"}}
    ).items():
        if modes:
            cosines = (embeddings(**modes) * exact).sum(-1)
            yield Result(
                f"1 − the worst cosine to the exact embedding, {label}", float(1 - cosines.min()), ""
            )


def minilm_sessions(options: Options) -> Iterator[Result]:
    plan, ids = subjects.minilm(_model()), files.text_ids(files.MINILM, 1, 32)

    def used_session() -> Any:
        session = plan.session()
        np.asarray(session.run(ids, np.ones_like(ids)))
        return session

    sessions = [used_session()]
    before = memory.resident()
    sessions += [used_session() for _ in range(99)]
    growth = memory.resident() - before
    weights = sum(array.nbytes for array in plan.weights.values())
    work = f"Growth from 1 session to {len(sessions)}, with {weights / 1e6:.0f} MB of weights"
    yield Result(work, growth, "B", limit=weights / 10)


def minilm_buckets(options: Options) -> Iterator[Result]:
    sentences = _sentences(options.size(1000, 20))
    plain, want, _ = in_new_process(_encode_from_cold, sentences, False)
    bucketed, got, compilations = in_new_process(_encode_from_cold, sentences, True)
    agree({"jax.jit": want, "jaxrt": got})
    lengths = len({ids.size for ids in sentences})
    work = f"{len(sentences):,} sentences of {lengths} lengths from a cold start, with buckets"
    yield Result(work, bucketed, peers={"jax.jit": plain}, must=3)
    yield Result(
        f"Programs compiled for {len(BUCKETS['T'])} buckets", compilations, "", limit=len(BUCKETS["T"])
    )


def _encode_from_cold(sentences: list[np.ndarray], buckets: bool) -> tuple[float, np.ndarray, int]:
    """The seconds from a loaded model to the last embedding, the embeddings, and the plan's compilations."""
    model, start = _model(), time.perf_counter()
    plan = subjects.minilm(model, buckets=BUCKETS) if buckets else None
    call = subjects.encoding(plan) if plan else _jitted(model)
    embeddings = np.concatenate([call(ids).mean(1) for ids in sentences])
    return time.perf_counter() - start, embeddings, plan.compilations if plan else 0
