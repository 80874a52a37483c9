"""Audio and video: transforms, filters, layouts and recurrences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

from tests.pulse.checks import catalogue, check_streams, convolve, weight

MODELS, model = catalogue()
AUDIO = "f32[2,T]"
HANN = np.hanning(9)[None, None, :8].astype(np.float32)


def enhanced(frames):
    spectrum = jnp.fft.rfft(frames * HANN)
    return jnp.fft.irfft(spectrum * jax.nn.sigmoid(jnp.abs(spectrum))) * HANN


@model(AUDIO, pulse=2, delay=6, lengths=(40, 41))
def overlap_add_by_scatter(x):
    count = (x.shape[1] - 8) // 2 + 1
    index = 2 * jnp.arange(count)[:, None] + jnp.arange(8)[None]
    return jnp.zeros((2, 2 * count + 6)).at[:, index].add(enhanced(x[:, index]))


@model(AUDIO, pulse=4, delay=8, lengths=(40, 43))
def overlap_add_normalised_in_numpy(x):
    wide = jnp.pad(x, ((0, 0), (4, 4)), mode="reflect")
    index = np.arange(0, wide.shape[1] - 7, 4)[:, None] + np.arange(8)
    energy = np.zeros(index.max() + 1, np.float32)
    np.add.at(energy, index, HANN[0] ** 2 * np.ones(index.shape, np.float32))
    y = jnp.zeros((2, len(energy))).at[:, index.ravel()].add(enhanced(wide[:, index]).reshape(2, -1))
    return (y / np.maximum(energy, 0.1)[None])[:, 4:-4]


@model(AUDIO, pulse=4, delay=4, lengths=(40,))
def overlap_add_by_segments(x):
    index = jnp.arange(x.shape[1] // 4 - 1)[:, None] * 4 + jnp.arange(8)[None]
    add = jax.vmap(lambda frames: jax.ops.segment_sum(frames.ravel(), index.ravel(), x.shape[1]))
    return add(enhanced(jnp.take(x, index, axis=1)))


@model(AUDIO, pulse=4, delay=4, lengths=(40, 42))
def patches_and_a_transposed_convolution(x):
    frames = lax.conv_general_dilated_patches(x[:, None], (8,), (4,), "VALID").swapaxes(1, 2)
    return lax.conv_transpose(enhanced(frames), np.eye(8, dtype=np.float32)[::-1, :, None], (4,), "VALID")[
        ..., 0
    ]


@model(AUDIO, pulse=4, lengths=(40, 42), axis=2)
def scipy_stft(x):
    return jnp.abs(jax.scipy.signal.stft(x, nperseg=8)[2])


@model(AUDIO, pulse=4, delay=4, lengths=(40,))
def scipy_round_trip(x):
    spectrum = jax.scipy.signal.stft(x, nperseg=8)[2]
    return jax.scipy.signal.istft(spectrum * jnp.tanh(jnp.abs(spectrum)), nperseg=8)[1]


@model(AUDIO, delay=2)
def filters_under_vmap(x):
    causal = jax.vmap(lambda row: jnp.convolve(row, weight(4))[: len(row)])(x)
    return jax.vmap(lambda row: jnp.correlate(row, weight(5), "same"))(causal)


@model(AUDIO, lengths=(130, 23))
def long_filter(x):
    return jax.vmap(lambda row: jnp.convolve(row, weight(101) / 10)[: len(row)])(x)


@model("f32[T]", axis=0)
def pre_emphasis(x):
    return jnp.append(x[0], x[1:] - 0.97 * x[:-1])


@model("f32[2,4,T]", axis=2, delay=1)
def channels_first(x):
    y = lax.conv_general_dilated(x, weight(8, 2, 3), (1,), [(3, 1)], rhs_dilation=(2,), feature_group_count=2)
    return jnp.tanh(y[:, :4]) * jax.nn.sigmoid(y[:, 4:])


@model("f32[1,T,4,4,2]", pulse=2, lengths=(14, 15))
def video(x):
    numbers = ("NDHWC", "DHWIO", "NDHWC")
    y = lax.conv_general_dilated(
        x, weight(3, 3, 3, 2, 3), (1, 1, 1), [(2, 0), (1, 1), (1, 1)], dimension_numbers=numbers
    )
    return nnx.max_pool(y, (2, 2, 2), (2, 2, 2)).mean((2, 3))


@model("f32[2,T,4,4,2]")
def video_frame_by_frame(x):
    images = x.reshape(-1, 4, 4, 2)
    y = lax.conv_general_dilated(
        images, weight(3, 3, 2, 3), (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    y = jax.image.resize(jnp.pad(y, ((0, 0), (1, 0), (0, 1), (0, 0))), (len(y), 3, 3, 3), "linear")
    return jnp.cumsum(y.reshape(2, -1, 27), 1)


@model("f32[T,2,4]", axis=0)
def biquad(x):
    def step(state, sample):
        y = 0.3 * sample + state[0]
        return (0.2 * sample + 0.5 * y + state[1], 0.1 * sample - 0.3 * y), y

    return lax.scan(step, (jnp.zeros((2, 4)),) * 2, x, unroll=2)[1]


@model(delay=1)
def smoother_that_starts_on_the_first_frame(x):
    energy = convolve(x, 3, "SAME").swapaxes(0, 1) ** 2
    smooth = lax.scan(lambda mean, e: (0.9 * mean + 0.1 * e,) * 2, energy[0], energy)[1]
    return (energy / (1 + smooth)).swapaxes(0, 1)


@model()
def smoother_over_the_rest(x):
    rows = x.swapaxes(0, 1)
    rest = lax.scan(lambda mean, row: (0.5 * (mean + row),) * 2, rows[0], rows[1:])[1]
    return jnp.concatenate([rows[:1], rest]).swapaxes(0, 1)


@model()
def selective_state_space(x):
    delta = jax.nn.softplus(convolve(x, 4, [(3, 0)]))
    decay = jnp.exp(jnp.einsum("btd,dn->btdn", delta, -jnp.exp(weight(4, 3))))
    drive = jnp.einsum("btd,btn->btdn", delta * x, x @ weight(4, 3))

    def one(decay, drive):
        return lax.scan(lambda h, pair: (pair[0] * h + pair[1],) * 2, jnp.zeros((4, 3)), (decay, drive))[1]

    return jnp.einsum("btdn,btn->btd", jax.vmap(one)(decay, drive), x @ weight(4, 3, seed=1))


@model(lengths=(23, 1, 2))
def complex_parallel_scan(x):
    def one(u):
        poles = jnp.repeat(jnp.exp(-0.2 + 1j * weight(1, 3)), len(u), axis=0)
        pairs = (poles, (u @ weight(4, 3)).astype(jnp.complex64))
        combine = jax.vmap(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]))
        return lax.associative_scan(combine, pairs)[1].real

    return jax.vmap(one)(x)


@model()
def parallel_scan_of_matrices(x):
    turns = jnp.eye(2)[None, None] + 0.1 * x.reshape(2, -1, 2, 2)
    return lax.associative_scan(jnp.matmul, turns, axis=1)


@model()
def linear_attention(x):
    q, k = jax.nn.elu(x @ weight(4, 3)) + 1, jax.nn.elu(x @ weight(4, 3, seed=1)) + 1
    memory = jnp.cumsum(k[..., None] * x[:, :, None], 1)
    return jnp.einsum("btk,btkv->btv", q, memory) / (q * k.cumsum(1)).sum(-1, keepdims=True)


@model(delay=1)
def running_statistics(x):
    x = convolve(x, 3, "SAME")
    gate = jnp.cumprod(jax.nn.sigmoid(x + 3), 1)
    return lax.cumlogsumexp(x, 1) + gate * lax.cummin(x, 1) + jnp.cumsum(x > 0, 1)


@model()
def loop_that_indexes_its_input(x):
    def step(h, t):
        h = jnp.tanh(h @ weight(4, 4) + x[:, t])
        return h, h

    return lax.scan(step, jnp.zeros((2, 4)), jnp.arange(x.shape[1]))[1].swapaxes(0, 1)


@model()
def loop_that_writes_its_output(x):
    def step(t, carry):
        h, y = carry
        h = 0.5 * h + x[:, t]
        return h, y.at[:, t].set(h)

    return lax.fori_loop(0, x.shape[1], step, (jnp.ones((2, 4)), jnp.zeros_like(x)))[1]


@model()
def oscillator_and_noise(x):
    def step(carry, _):
        phase, key = carry
        key, draw = jax.random.split(key)
        return (phase + 0.3, key), jnp.sin(phase) + jax.random.uniform(draw)

    return x * lax.scan(step, (0.0, jax.random.key(0)), length=x.shape[1])[1][None, :, None]


@model(pulse=4, lengths=(24,))
def chunks_through_a_loop(x):
    def step(memory, chunk):
        return memory + chunk.mean(1, keepdims=True), chunk.cumsum(1) + memory

    chunks = x.reshape(2, -1, 4, 4).swapaxes(0, 1)
    return lax.scan(step, jnp.zeros((2, 1, 4)), chunks)[1].swapaxes(0, 1).reshape(x.shape)


@model()
def layers_in_loops(x):
    x = lax.fori_loop(0, 3, lambda i, h: jnp.tanh(h @ jnp.asarray(weight(3, 4, 4))[i]), x)
    x, skips = lax.scan(lambda h, gain: (convolve(h, 2, [(1, 0)]) * gain, h), x, weight(3), reverse=True)
    return x + skips.sum(0)


@model("f32[2,T,4]", "f32[2,4]")
def conditioned_on_a_speaker(x, speaker):
    x = jnp.concatenate([x, jnp.tile(speaker[:, None], (1, x.shape[1], 1))], -1) @ weight(8, 4)
    x = lax.cond(speaker.sum() > 0, lambda y: y.cumsum(1), lambda y: convolve(y, 3, [(2, 0)]), x)
    return lax.scan(lambda h, row: (jnp.tanh(h + row),) * 2, speaker, x.swapaxes(0, 1))[1].swapaxes(0, 1)


@model()
def experts_by_top_k(x):
    gates, chosen = lax.top_k(x @ weight(4, 5), 2)
    every = jnp.einsum("btd,edf->btef", x, weight(5, 4, 4))
    picked = jnp.take_along_axis(every, chosen[..., None], axis=2)
    dense = jnp.einsum("btke,btef->btkf", jax.nn.one_hot(chosen, 5), every)
    return ((picked + dense) * jax.nn.softmax(gates)[..., None]).sum(2)


@model()
def experts_over_flat_tokens(x):
    tokens = x.reshape(-1, 4)
    logits, rows = tokens @ weight(4, 5), jnp.arange(len(tokens))
    best = logits.argmax(-1)
    gates = jnp.zeros_like(logits).at[rows, best].set(jax.nn.softmax(logits)[rows, best])
    y = jnp.einsum("nd,ndf->nf", tokens, jnp.asarray(weight(5, 4, 4))[best])
    return (y * gates.sum(-1, keepdims=True)).reshape(x.shape)


@model()
def experts_by_open_indices(x):
    logits = x @ weight(4, 5)
    order = jnp.argsort(-logits, -1)[..., :2]
    b, t = jnp.arange(2)[:, None, None], jnp.arange(x.shape[1])[None, :, None]
    gates = jnp.zeros_like(logits).at[b, t, order].set(logits[b, t, order])
    return jnp.put_along_axis(gates, order[..., :1], 1.0, -1, inplace=False)


@model(delay=1)
def median_filter_and_codebook(x):
    wide = jnp.pad(x, ((0, 0), (1, 1), (0, 0)), mode="edge")
    y = jnp.median(jnp.stack([wide[:, :-2], wide[:, 1:-1], wide[:, 2:]]), axis=0)
    codes = jnp.linalg.norm(y[:, :, None] - weight(1, 1, 6, 4), axis=-1).argmin(-1)
    return {
        "codes": codes,
        "bins": jnp.searchsorted(jnp.arange(-1.0, 2.0), y),
        "y": jnp.asarray(weight(6, 4))[codes],
    }


@model()
def solved_in_each_frame(x):
    return jnp.linalg.solve(jnp.eye(2)[None, None] * 5 + x.reshape(2, -1, 2, 2), x[..., :2, None])


@model(delay=2)
def a_filter_for_each_channel_under_two_vmaps(x):
    channels = jax.vmap(lambda row, taps: jnp.convolve(row, taps, "same"), (1, 0), 1)
    return jax.vmap(channels, (0, None))(x, weight(4, 5))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_streams_exactly(name):
    check_streams(MODELS[name])
