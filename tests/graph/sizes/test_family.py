import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrt.graph import trace
from jaxrt.graph.sizes.family import Family, MismatchError
from jaxrt.pulse.idioms.normalize import normalize


def traced(fn, length):
    return trace(lambda _, __, xs: ({}, [fn(*xs)]), {}, {}, [jax.ShapeDtypeStruct((10, length), np.float32)])


def family(fn, lengths=(6, 8, 10)):
    return Family([traced(fn, length) for length in lengths])


def test_an_axis_follows_the_symbol_by_how_it_grows_and_not_by_its_size():
    found = family(lambda x: jnp.einsum("ai,aj->iaj", x[:, ::2], jnp.repeat(x, 3, 1)))
    assert found.growth(found.graph.inputs[0]) == {1: 2}
    assert found.growth(found.graph.outputs[0]) == {0: 1, 2: 6}


def test_axes_are_tracked_inside_loops():
    found = family(lambda x: jax.lax.scan(lambda total, row: (total + row, None), x[0], x)[0])
    (body,) = found.bodies(found.graph.operations[-1])
    assert found.growth(body.outputs[0]) == {0: 2}


def test_a_constant_that_follows_the_symbol_is_told_from_one_that_does_not():
    found = family(lambda x: x / x.shape[1] + 10)
    assert [found.varies(operation.inputs[1]) for operation in found.graph.operations] == [True, False]


@pytest.mark.parametrize(
    ("fn", "difference"),
    [
        (lambda x: x[:, ::4], "does not grow evenly"),
        (lambda x: jnp.sin(x) if x.shape[1] == 8 else jnp.cos(x), "at some sizes only"),
        (lambda x: x ** x.shape[1], "parameters differ"),
    ],
)
def test_traces_that_differ_in_more_than_size_do_not_match(fn, difference):
    with pytest.raises(MismatchError, match=difference):
        family(fn)


def test_a_further_trace_may_have_a_pad_and_a_crop_at_the_end():
    def evened(x):
        length = x.shape[1]
        return jnp.tanh(jnp.pad(x, ((0, 0), (0, 1))) if length % 2 else x)[:, :length]

    twin = family(evened).match(traced(evened, 13), 1, 2)
    assert [pad.outputs[0].shape for pad in twin.pads.values()] == [(10, 14)]


def test_a_further_trace_must_have_the_same_constants():
    def scaled(x):
        return x / max(x.shape[1], 12)

    with pytest.raises(MismatchError, match="a constant of it differs"):
        family(scaled).match(traced(scaled, 14), 2, 2)


@pytest.mark.parametrize("mode", ["edge", "symmetric", "reflect"])
def test_a_further_trace_may_extend_a_sequence_by_its_last_frames(mode):
    def evened(x):
        return jnp.tanh(jnp.pad(x, ((0, 0), (0, -x.shape[1] % 4)), mode))

    def plain(length):
        return normalize(traced(evened, length))

    twin = Family([plain(length) for length in (4, 8, 12)]).match(plain(13), 0, 1)
    assert [(found.mode, found.count) for found in twin.extensions.values()] == [(mode, 3)]
