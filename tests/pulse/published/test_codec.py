"""Codecs and vocoders stream exactly, and end at every length."""

import jax
import numpy as np
import pytest

import jaxrt
from tests.pulse.checks import assert_close
from tests.pulse.flushes import Flusher
from tests.pulse.published.codec import Codec, vocoder

pytestmark = pytest.mark.slow


def lengths_of(rows):
    return [(row.outputs, row.tried) for row in rows]


def test_a_causal_codec_ends_at_every_remainder_of_a_long_pulse():
    stream = Flusher(Codec((2, 4, 5, 8), causal=True, mode="reflect"), 320, (1, 1))
    lengths = range(stream.schedule.regular, stream.schedule.regular + 640)
    assert lengths_of(map(stream.row, lengths)) == [((n, -(-n // 320), -(-n // 320)), False) for n in lengths]
    assert len(stream.traced) < 20
    stream.check([2777])


def test_a_centred_codec_ends_at_every_length():
    stream = Flusher(Codec((4,), causal=False, mode="reflect"), 4, (1, 1))
    rows = stream.table()
    assert lengths_of(rows) == [((n, -(-n // 4), -(-n // 4)), False) for n in range(len(rows))]
    stream.check([2, 9])


def test_a_codec_that_repeats_its_edges_has_no_delay():
    model, audio = (
        Codec((2, 3), causal=True, mode="edge"),
        np.random.default_rng(0).standard_normal((1, 1, 25), np.float32),
    )
    plan = jaxrt.Plan(model, "f32[1,1,T]").pulse("T", 6)
    stream = plan.session()
    pieces = [stream.push(audio[..., :10]), stream.push(audio[..., 10:18]), stream.push(audio[..., 18:])]
    assert jax.tree.leaves(plan.delay) == [0, 0, 0]
    joined = jax.tree.map(lambda *parts: np.concatenate(parts, 2), *pieces, stream.flush())
    jax.tree.map(assert_close, joined, jax.jit(model)(audio))


def test_a_vocoder_ends_at_every_length():
    stream = Flusher(vocoder, 1, (1, 5))
    assert [row.outputs for row in stream.table()[1:]] == [
        (12 * n,) for n in range(1, stream.schedule.regular + 2)
    ]
    stream.check([1, 11])
