"""Shifts, edges and changes of rate, in the many ways that people write them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.pulse.checks import catalogue, check_streams, convolve, weight

MODELS, model = catalogue()


def pad(x, before, after, **options):
    return jnp.pad(x, ((0, 0), (before, after), (0, 0)), **options)


@model()
def roll_then_overwrite(x):
    return jnp.roll(x, 1, axis=1).at[:, 0].set(0.5) + jnp.roll(x, 3, axis=1).at[:, :3].set(1.0)


@model()
def roll_then_mask(x):
    t = jnp.arange(x.shape[1])[None, :, None]
    return jnp.where(t >= 2, jnp.roll(x, 2, 1), 0.3) + jnp.roll(x, 1, 1) * (t > 0)


@model()
def roll_under_a_numpy_mask(x):
    keep = np.ones((1, x.shape[1], 1), np.float32)
    keep[:, :2] = 0
    return jnp.roll(x, 2, 1) * keep


@model()
def roll_under_an_updated_mask(x):
    return jnp.roll(x, 1, 1) * jnp.ones((1, x.shape[1], 1)).at[:, 0].set(0)


@model(delay=2)
def roll_back(x):
    return jnp.roll(x, -1, 1).at[:, -1].set(0.0) + jnp.roll(x, -2, 1).at[:, -2:].set(2.0)


@model(delay=1)
def roll_back_under_a_mask(x):
    return jnp.where(jnp.arange(x.shape[1])[None, :, None] < x.shape[1] - 1, jnp.roll(x, -1, 1), 0.0)


@model()
def written_into_zeros(x):
    return jnp.zeros_like(x).at[:, 2:].set(x[:, :-2]).at[:, 1:, :2].add(x[:, :-1, 2:])


@model(delay=1)
def written_up_to_the_end(x):
    return x.at[:, :-1].multiply(x[:, 1:]).at[:, -1, 0].add(x[:, -1, 1])


@model()
def half_the_channels_shifted(x):
    return x.at[:, :, :2].set(pad(x, 1, 0)[:, :-1, :2])


@model()
def updated_slice(x):
    wide = lax.dynamic_update_slice(jnp.ones((2, x.shape[1] + 2, 4)), x, (0, 2, 0))
    return lax.dynamic_slice_in_dim(wide, 1, x.shape[1], 1)


@model()
def negative_padding(x):
    return lax.pad(x, 0.5, ((0, 0, 0), (2, -2, 0), (1, -1, 0)))


@model()
def learned_first_frame(x):
    first = jnp.broadcast_to(weight(1, 1, 4), (2, 1, 4))
    return jnp.cumsum(jnp.concatenate([first, x], 1), 1)[:, :-1]


@model()
def first_frames_kept(x):
    return jnp.concatenate([x[:, :3], x[:, 3:] + x[:, :-3]], 1) - x[:, :1]


@model()
def differences(x):
    return jnp.diff(x, axis=1, prepend=x[:, :1]) + jnp.diff(x, n=2, axis=1, prepend=jnp.zeros((2, 2, 4)))


@model(delay=1)
def gradient(x):
    return jnp.gradient(x, axis=1)


@model(delay=4, lengths=(23, 1, 2))
def deltas_of_deltas(x):
    def delta(y):
        wide, length = pad(y, 2, 2, mode="edge"), y.shape[1]
        return (
            sum(k * (wide[:, 2 + k : 2 + k + length] - wide[:, 2 - k : 2 - k + length]) for k in (1, 2)) / 10
        )

    return jnp.concatenate([x, delta(x), delta(delta(x))], -1)


@model(delay=2, pulse=2, lengths=(22, 23))
def last_frame_repeated(x):
    return jnp.concatenate([x[:, 1:], x[:, -1:]], 1) - x


@model(delay=2)
def symmetric_pad(x):
    return convolve(pad(x, 2, 2, mode="symmetric"), 5, "VALID")


@model(delay=2, pulse=2, lengths=(22, 23))
def clipped_neighbours(x):
    t = jnp.arange(x.shape[1])
    around = jnp.take(x, jnp.clip(t[:, None] + jnp.arange(-2, 3), 0, x.shape[1] - 1), axis=1)
    return around.reshape(*x.shape[:2], -1)


@model(delay=2, pulse=2, lengths=(22, 23))
def clipped_in_numpy(x):
    t = np.arange(x.shape[1])
    return x[:, np.minimum(t + 2, len(t) - 1)] - x[:, np.maximum(t - 1, 0)]


@model(delay=1)
def left_to_the_gather(x):
    t = jnp.arange(x.shape[1])
    return jnp.take(x, t + 1, axis=1, mode="clip") + jnp.take(x, t + 1, axis=1, mode="fill", fill_value=2.0)


@model()
def wrapped_index_under_a_mask(x):
    t = jnp.arange(x.shape[1])
    return jnp.where((t >= 2)[None, :, None], x[:, t - 2], 0.0)


@model()
def delay_chosen_by_the_data(x):
    lag = jnp.clip((x * 3).astype(jnp.int32), 0, 5)
    return jnp.take_along_axis(x, jnp.maximum(jnp.arange(x.shape[1])[None, :, None] - lag, 0), axis=1)


@model()
def taps_under_vmap(x):
    wide = pad(x, 3, 0)
    taps = jax.vmap(lambda k: lax.dynamic_slice_in_dim(wide, k, x.shape[1], 1))(jnp.arange(4))
    return jnp.einsum("kbtc,kc->btc", taps, weight(4, 4))


@model()
def window_for_each_frame(x):
    wide = pad(x, 2, 0)
    return jax.vmap(lambda t: lax.dynamic_slice_in_dim(wide, t, 3, 1).max(1), out_axes=1)(
        jnp.arange(x.shape[1])
    )


@model(delay=3)
def sub_pixel(x):
    y = convolve(jnp.tile(x, (1, 1, 3)), 3, "SAME")
    return y.reshape(2, -1, 4, 3).swapaxes(2, 3).reshape(2, -1, 4)


@model()
def nearest_up(x):
    return jax.image.resize(x, (2, 3 * x.shape[1], 4), "nearest")


@model(pulse=2, lengths=(22,))
def nearest_down(x):
    return jax.image.resize(x, (2, x.shape[1] // 2, 4), "nearest")


@model(delay=2)
def linear_up(x):
    return jax.image.resize(x, (2, 2 * x.shape[1], 4), "linear")


@model()
def held_by_index(x):
    return x[:, jnp.arange(2 * x.shape[1]) // 2] + x[:, np.repeat(np.arange(x.shape[1]), 2)]


@model()
def interleaved(x):
    return jnp.zeros((2, 2 * x.shape[1], 4)).at[:, ::2].set(x).at[:, 1::2].set(-x)


@model(pulse=4, delay=3, lengths=(24, 21, 22))
def blocks_padded_only_if_needed(x):
    length = x.shape[1]
    if length % 4:
        x = pad(x, 0, -length % 4)
    blocks = x.reshape(2, -1, 4, 4)
    return (blocks - blocks.mean(2, keepdims=True)).reshape(2, -1, 4)[:, :length]


@model(pulse=3, lengths=(21, 22))
def blocks_completed_by_concatenation(x):
    x = jnp.concatenate([x, jnp.ones((2, -x.shape[1] % 3, 4))], 1)
    return x.reshape(2, -1, 3, 4).sum(2)


@model(pulse=3, lengths=(21, 23))
def blocks_cropped(x):
    return x[:, : x.shape[1] // 3 * 3].reshape(2, -1, 3, 4).max(2)


@model()
def moving_average_from_a_running_sum(x):
    total = jnp.cumsum(pad(x, 3, 0), 1)
    return (total[:, 3:] - total[:, :-3]) / jnp.minimum(jnp.arange(x.shape[1]) + 1, 3)[None, :, None]


@model()
def roll_into_padding(x):
    return jnp.roll(pad(x, 0, 2, constant_values=0.5), 2, 1)[:, :-2]


@model(capacity=32)
def last_loud_frame_held(x):
    latest = lax.cummax(jnp.where(x > 0.5, jnp.arange(x.shape[1])[None, :, None], 0), 1)
    return jnp.take_along_axis(x, latest, 1)


@model(pulse=2, delay=1, lengths=(22,))
def stretched_by_half(x):
    return jax.image.resize(x, (2, x.shape[1] * 3 // 2, 8), "nearest")


@model(delay=2)
def interpolated_by_hand(x):
    place = jnp.arange(2 * x.shape[1]) / 2
    below = jnp.floor(place).astype(jnp.int32)
    share = (place - below)[None, :, None]
    return x[:, below] * (1 - share) + x[:, jnp.minimum(below + 1, x.shape[1] - 1)] * share


@model()
def shifted_by_a_matrix(x):
    return jnp.einsum("ts,bsc->btc", jnp.eye(x.shape[1], k=-2), x)


@model(delay=1)
def ends_picked_by_index(x):
    t = jnp.arange(x.shape[1])
    last = lax.dynamic_slice_in_dim(x, x.shape[1] - 1, 1, 1) + x[:, [-1]]
    return jnp.concatenate([x[:, 1:], last], 1) + x[:, jnp.where(t >= 2, t - 2, 0)] + x[:, [0]]


@model(delay=1)
def window_of_any_function(x):
    return lax.reduce_window(x, 1.0, lax.mul, (1, 3, 1), (1, 1, 1), "SAME")


@model()
def nothing_written(x):
    return lax.dynamic_update_slice(x, jnp.ones((2, 0, 4)), (0, 1, 0))


@model(delay=1)
def keys_of_two_frames(x):
    keys, draw = jax.vmap(jax.random.key)((9 * x[0, :, 0]).astype(int)), jax.vmap(jax.random.uniform)
    return (draw(keys[1:]) - draw(keys[:-1]))[None]


@pytest.mark.parametrize("name", MODELS)
def test_streams_exactly(name):
    check_streams(MODELS[name])
