"""Cutting a signal into frames, adding them up again, and transposed convolutions in groups."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrt
from tests.pulse.checks import weight
from tests.pulse.flushes import Flusher
from tests.pulse.published.codec import anti_aliased, conv_transpose1d


def pad_end(x, count, axis=-1, **options):
    return jnp.pad(x, [(0, count if a == axis % x.ndim else 0) for a in range(x.ndim)], **options)


FRAMINGS = {
    "numpy": lambda x, count: x[:, np.arange(count)[:, None] * 4 + np.arange(10)],
    "take": lambda x, count: jnp.take(x, jnp.arange(0, 4 * count, 4)[:, None] + jnp.arange(10)[None], axis=1),
    "vmap": lambda x, count: jax.vmap(lambda i: lax.dynamic_slice_in_dim(x, i, 10, 1), out_axes=1)(
        4 * jnp.arange(count)
    ),
    "slices": lambda x, count: jnp.stack([x[:, i : i + 4 * count - 3 : 4] for i in range(10)], -1),
}


@pytest.mark.parametrize(
    ("name", "rounding"), [*((name, math.floor) for name in FRAMINGS), ("numpy", math.ceil)]
)
def test_padding_that_no_frame_reads_is_no_obstacle(name, rounding):
    def model(x):
        count = rounding((x.shape[1] - 1) / 4) + 1
        x = jnp.pad(x, ((0, 0), (9, 3 * (rounding is math.ceil) + -x.shape[1] % 10)), constant_values=0.5)
        return FRAMINGS[name](x, count)

    Flusher(model, 4).check([20, 22])


UNREAD = {
    "a pad, by nothing at one length": lambda x, count: pad_end(x, count),
    "an edge": lambda x, count: pad_end(x, count, mode="edge"),
    "NumPy's zeros": lambda x, count: jnp.concatenate([x, np.zeros((2, count), np.float32)], 1),
}


@pytest.mark.parametrize(("name", "x64"), [*((name, False) for name in UNREAD), (next(iter(UNREAD)), True)])
def test_unread_padding_may_be_of_any_kind_and_come_before_a_new_axis(name, x64):
    def model(x):
        x = jnp.pad(x, ((0, 0), (6, 0)))
        frames = np.arange((x.shape[1] - 7) // 3 + 1)[:, None] * 3 + np.arange(7)
        return UNREAD[name](x, -x.shape[1] % 7)[:, None][..., frames]

    with jax.enable_x64(x64):
        Flusher(model, 3).check([22, 30])


def test_uneven_padding_that_frames_do_read_is_refused():
    def model(x):
        x = pad_end(x, -x.shape[1] % 10)
        return FRAMINGS["numpy"](x, (x.shape[1] - 10) // 4 + 1)

    with pytest.raises(jaxrt.PulseError, match="A pulse of"):
        Flusher(model, 4)


def by_pieces(frames, hop, fill=0.0, spare=0):
    """As in tf.signal: the rows are the pieces of all frames that lie at the same hop."""
    *outer, count, window = frames.shape
    pieces = -(-window // hop)
    x = pad_end(pad_end(frames, pieces * hop - window), pieces + spare, -2, constant_values=fill)
    x = x.reshape(*outer, -1, pieces, hop).swapaxes(-2, -3).reshape(*outer, -1, hop)
    rows = count + pieces + spare - 1
    x = x[..., : pieces * rows, :].reshape(*outer, pieces, rows, hop).sum(-3)
    return x.reshape(*outer, -1)[..., : (count - 1) * hop + window]


def by_frames(frames, hop):
    """The rows are the frames, each padded to the whole length."""
    *outer, count, window = frames.shape
    length = (count - 1) * hop + window
    x = pad_end(frames, length + hop - window).reshape(*outer, -1)
    return x[..., : count * length].reshape(*outer, count, length).sum(-2)


def by_transposing_patches(frames, hop):
    """As torch's fold: the transpose of cutting patches."""
    *outer, count, window = frames.shape
    like = jax.ShapeDtypeStruct((math.prod(outer), 1, (count - 1) * hop + window), frames.dtype)
    add = jax.linear_transpose(
        lambda x: lax.conv_general_dilated_patches(x, (window,), (hop,), "VALID"), like
    )
    return add(frames.reshape(-1, count, window).swapaxes(1, 2))[0].reshape(*outer, -1)


def by_loop(frames, hop):
    *outer, count, window = frames.shape
    y = np.zeros((*outer, (count - 1) * hop + window), np.float32)
    for index in range(count):
        y[..., index * hop : index * hop + window] += frames[..., index, :]
    return y


@pytest.mark.parametrize(("outer", "window", "hop"), [((), 8, 4), ((2, 3), 7, 3)])
@pytest.mark.parametrize("add", [by_pieces, by_frames, by_transposing_patches])
def test_overlap_add_streams_without_delay(add, outer, window, hop):
    stream = Flusher(lambda x: add(x.swapaxes(-1, -2), hop), 1, (*outer, window))
    assert stream.schedule.outputs[0].offset == 0
    stream.check([1, 2, 9], lambda x: by_loop(x.swapaxes(-1, -2), hop))


@pytest.mark.parametrize("options", [{"fill": 1.0}, {"spare": -2}])
def test_rows_that_run_into_each_other_are_no_overlap_add(options):
    with pytest.raises(jaxrt.PulseError, match="cannot stream"):
        Flusher(lambda x: by_pieces(x.swapaxes(-1, -2), 2, **options), 1, (6,))


TAPS = weight(4, 3, 6)


def in_groups(x, taps):
    return conv_transpose1d(x, taps, 3)


UPSAMPLERS = {
    "feature groups": lambda x: conv_transpose1d(x, TAPS, 3, padding=1, groups=2),
    "depthwise, trimmed": lambda x: conv_transpose1d(x, weight(4, 1, 4), 2, groups=4)[..., :-2],
    "split": lambda x: jnp.concatenate(list(map(in_groups, jnp.split(x, 2, 1), np.split(TAPS, 2))), 1),
    "vmap": lambda x: jax.vmap(in_groups, (1, 0), 1)(
        x.reshape(2, 2, 2, -1), TAPS.reshape(2, 2, 3, 6)
    ).reshape(2, 6, -1),
    "vmap of conv_transpose": lambda x: jax.vmap(
        lambda row, taps: lax.conv_transpose(row[..., None], taps, (2,), "SAME")[..., 0], (1, 0), 1
    )(x, weight(4, 4, 1, 1)),
    "two vmaps": lambda x: jax.vmap(
        jax.vmap(lambda row, taps: in_groups(row[None, None], taps)[0, 0]), (0, None)
    )(x, weight(4, 1, 1, 6)),
    "gradient": lambda x: jax.linear_transpose(
        lambda y: lax.conv_general_dilated(y, TAPS, (3,), "VALID", feature_group_count=2),
        jax.ShapeDtypeStruct((2, 6, 3 * x.shape[2] + 3), x.dtype),
    )(x)[0],
    "channels as batch": lambda x: conv_transpose1d(x.reshape(8, 1, -1), weight(1, 1, 4), 2).reshape(
        2, 4, -1
    ),
    "outer product": lambda x: by_pieces(x[..., None] * weight(1, 4, 1, 5), 2),
    "zeros between": lambda x: lax.conv_general_dilated(
        jnp.stack([x, jnp.zeros_like(x)], -1).reshape(2, 4, -1),
        weight(4, 1, 4),
        (1,),
        [(3, 2)],
        feature_group_count=4,
    ),
    "anti-aliased": anti_aliased,
}


@pytest.mark.parametrize("name", UPSAMPLERS)
def test_a_transposed_convolution_in_groups_streams(name):
    Flusher(UPSAMPLERS[name], 1, (2, 4)).check([9])
