"""The survey against a trace at every remainder, on chains of layers that are only arithmetic."""

import math

import numpy as np
import pytest

from jaxrt.pulse.emit.remainders import Failure, Survey


def chain(layers, length):
    """The lengths after layers of `(stride, shift, how)`, or why the chain has none."""
    lengths, period = [length], 1
    for index, (stride, shift, how) in enumerate(layers):
        period *= stride
        left = (lengths[-1] - lengths_at_whole_pulses(layers[:index])) % stride
        if how == "exact" and left:
            return Failure(None, None)
        if how == "same" and -left % stride > 1:
            return Failure(index, period)
        count = (lengths[-1] + shift) // stride
        lengths += [count * stride, count]
    return tuple(lengths)


def lengths_at_whole_pulses(layers):
    length = 0
    for stride, shift, _ in layers:
        length = (length + shift) // stride
    return length


def surveyed(size, periods, trace):
    traced = []
    rates = tuple(np.subtract(trace(size), trace(0)).tolist())
    rows = Survey(size, rates, periods, lambda rest: traced.append(rest) or trace(rest)).run()
    truth = [None if isinstance(row, Failure) else row for row in map(trace, range(size))]
    assert [None if isinstance(row, int) else row for row in rows] == truth
    assert all(truth[row] is None for row in rows if isinstance(row, int))
    return len(traced)


@pytest.mark.parametrize("seed", range(24))
def test_it_finds_every_row_of_a_random_chain(seed):
    rng = np.random.default_rng(seed)
    strides = rng.permutation([(2, 4, 5, 8), (160, 2), (4, 5, 6, 8), (3, 7, 16)][seed % 4]).tolist()
    ways = ["any", "any", "same", "exact"][: (1, 3, 4)[seed % 3]]
    layers = [(stride, int(rng.integers(stride)), rng.choice(ways)) for stride in strides]
    size = math.prod(strides)
    assert surveyed(size, {1, *np.cumprod(strides).tolist()}, lambda rest: chain(layers, rest)) < size / 4


def test_a_codec_takes_about_as_many_traces_as_its_longest_stride():
    layers = [(stride, stride - 1, "any") for stride in (4, 5, 6, 8)]
    assert surveyed(960, {1, 4, 20, 120, 960}, lambda rest: chain(layers, rest)) <= 14


def test_a_length_that_is_no_staircase_is_traced_everywhere():
    assert surveyed(40, {1, 40}, lambda rest: (rest, rest // 40 * 40 + min(rest % 40 * 2, 40))) == 40
