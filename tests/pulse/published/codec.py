"""Small codecs and a vocoder, from the papers on EnCodec, Mimi, HiFi-GAN and BigVGAN. Channels come first."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.pulse.checks import weight


def conv1d(x, channels, kernel, stride=1, padding=0, dilation=1, groups=1):
    taps = weight(channels, x.shape[1] // groups, kernel) / math.sqrt(kernel * x.shape[1] / groups / 4)
    y = lax.conv_general_dilated(
        x, taps, (stride,), [(padding, padding)], rhs_dilation=(dilation,), feature_group_count=groups
    )
    return y + weight(1, channels, 1)


def conv_transpose1d(x, taps, stride, padding=0, groups=1):
    """`taps` is `[in, out / groups, kernel]`."""
    kernel = taps.shape[-1]
    taps = taps.reshape(groups, -1, *taps.shape[1:]).swapaxes(1, 2).reshape(-1, len(taps) // groups, kernel)
    sides = [(kernel - 1 - padding,) * 2]
    return lax.conv_general_dilated(x, taps[..., ::-1], (1,), sides, (stride,), feature_group_count=groups)


def pad1d(x, left, right, mode):
    """A sequence too short to reflect first gets zeros at its end, and as many frames are then cut off."""
    missing = max(max(left, right) - x.shape[-1] + 1, 0) if mode == "reflect" else 0
    if missing:
        x = jnp.pad(x, ((0, 0), (0, 0), (0, missing)))
    x = jnp.pad(x, ((0, 0), (0, 0), (left, right)), mode)
    return x[..., : x.shape[-1] - missing]


def lstm(x):
    width = x.shape[1]

    def step(carry, frame):
        hidden, cell = carry
        gates = jnp.concatenate([frame, hidden], -1) @ weight(2 * width, 4 * width) + weight(1, 4 * width)
        i, f, g, o = jnp.split(gates, 4, -1)
        cell = jax.nn.sigmoid(f) * cell + jax.nn.sigmoid(i) * jnp.tanh(g)
        hidden = jax.nn.sigmoid(o) * jnp.tanh(cell)
        return (hidden, cell), hidden

    frames = x.transpose(2, 0, 1)
    return (lax.scan(step, (jnp.zeros((len(x), width)),) * 2, frames)[1] + frames).transpose(1, 2, 0)


def quantize(x, books=2):
    """Residual vector quantization: the sum of the nearest entries, and their indices."""
    rest, total, codes = x.swapaxes(1, 2), 0, []
    for seed in range(books):
        book = jnp.asarray(weight(8, x.shape[1], seed=seed))
        flat = rest.reshape(-1, x.shape[1])
        distances = (flat**2).sum(1, keepdims=True) - 2 * flat @ book.T + (book**2).sum(1)[None]
        codes.append(distances.argmin(-1).reshape(rest.shape[:2]))
        rest, total = rest - book[codes[-1]], total + book[codes[-1]]
    return total.swapaxes(1, 2), jnp.stack(codes, 1)


@dataclass(frozen=True)
class Codec:
    """SEANet, an LSTM and residual quantization. It returns audio, the latent frames and their codes."""

    strides: tuple[int, ...]
    causal: bool
    mode: str
    width: int = 4

    def __call__(self, audio):
        latent = self.encode(audio)
        quantized, codes = quantize(latent)
        return self.decode(quantized)[..., : audio.shape[-1]], latent, codes

    def encode(self, x):
        x = self.conv(x, self.width, 7)
        for stride in self.strides:
            x = self.conv(jax.nn.elu(self.residual(x)), self.width, 2 * stride, stride)
        return self.conv(jax.nn.elu(lstm(x)), self.width, 7)

    def decode(self, x):
        x = lstm(self.conv(x, self.width, 7))
        for stride in reversed(self.strides):
            x = conv_transpose1d(jax.nn.elu(x), weight(self.width, self.width, 2 * stride), stride)
            right = stride if self.causal else stride // 2
            x = self.residual(x[..., stride - right : x.shape[-1] - right])
        return self.conv(jax.nn.elu(x), 1, 7)

    def residual(self, x):
        return x + self.conv(jax.nn.elu(self.conv(jax.nn.elu(x), self.width // 2, 3)), self.width, 1)

    def conv(self, x, channels, kernel, stride=1):
        total = kernel - stride
        frames = math.ceil((x.shape[-1] - kernel + total) / stride + 1)
        extra = (frames - 1) * stride + kernel - total - x.shape[-1]
        right = 0 if self.causal else total // 2
        return conv1d(pad1d(x, total - right, right + extra, self.mode), channels, kernel, stride)


def anti_aliased(x, taps=6):
    """A snake at twice the rate, between two low-pass filters that each channel has to itself."""
    channels, sinc = x.shape[1], np.sinc((np.arange(taps) - (taps - 1) / 2) / 2) * np.kaiser(taps, 4)
    low_pass = jnp.broadcast_to((sinc / sinc.sum()).astype(np.float32), (channels, 1, taps))
    edge = taps // 2 - 1
    x = 2 * conv_transpose1d(pad1d(x, edge, edge, "edge"), low_pass, 2, groups=channels)
    x = x[..., 2 * edge + (taps - 2) // 2 : -(2 * edge + (taps - 1) // 2)]
    x = pad1d(x + jnp.sin(x) ** 2, taps // 2 - 1, taps // 2, "edge")
    return lax.conv_general_dilated(x, low_pass, (2,), "VALID", feature_group_count=channels)


def vocoder(mel):
    """Transposed convolutions, each followed by the mean of residual blocks with different kernels."""
    x = conv1d(mel, 8, 7, padding=3)
    for stride, kernel in ((4, 8), (3, 7)):
        taps = weight(x.shape[1], x.shape[1] // 2, kernel)
        x = conv_transpose1d(jax.nn.leaky_relu(x), taps, stride, padding=(kernel - stride) // 2)
        x = sum(_block(x, size) for size in (3, 5)) / 2
    return jnp.tanh(conv1d(jax.nn.leaky_relu(x), 1, 7, padding=3))


def _block(x, kernel):
    for dilation in (1, 3):
        y = conv1d(
            jax.nn.leaky_relu(x), x.shape[1], kernel, padding=dilation * (kernel // 2), dilation=dilation
        )
        x = x + conv1d(jax.nn.leaky_relu(y), x.shape[1], kernel, padding=kernel // 2)
    return x
