"""PyTorch's layers as its documentation defines them, in float64 NumPy, channels first."""

import numpy as np


class Layers:
    """Runs layers by name, and invents each one's weights when it first runs. They gather in `tensors`."""

    def __init__(self, seed=0):
        self.tensors, self._rng = {}, np.random.default_rng(seed)

    def weight(self, name, shape, scale=0.2, centre=0.0):
        if name not in self.tensors:
            values = self._rng.random(shape, np.float32) * 2 - 1
            self.tensors[name] = values * np.float32(scale) + np.float32(centre)
        return self.tensors[name].astype(np.float64)

    def linear(self, name, x, outputs, bias=True):
        y = x @ self.weight(f"{name}.weight", (outputs, x.shape[-1]), x.shape[-1] ** -0.5).T
        return y + self.weight(f"{name}.bias", outputs) if bias else y

    def conv(
        self, name, x, outputs, size, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1, bias=True
    ):
        shape = (outputs, x.shape[1] // groups, *size)
        kernel = self.weight(f"{name}.weight", shape, 2 * np.prod(shape[1:]) ** -0.5)
        parts = zip(
            np.split(windows(x, size, stride, padding, dilation), groups, 1),
            np.split(kernel, groups),
            strict=True,
        )
        y = np.concatenate([np.tensordot(p, k, ((1, 4, 5), (1, 2, 3))) for p, k in parts], -1)
        return (y + self.weight(f"{name}.bias", outputs) if bias else y).transpose(0, 3, 1, 2)

    def conv_transpose(
        self, name, x, outputs, size, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1
    ):
        """Each input adds a copy of the kernel to the output."""
        kernel = self.weight(f"{name}.weight", (x.shape[1], outputs // groups, *size))
        spans = [(n - 1) * s + 1 for n, s in zip(x.shape[2:], stride, strict=True)]
        y = np.zeros(
            (len(x), outputs, *(n + d * (k - 1) for n, d, k in zip(spans, dilation, size, strict=True)))
        )
        for i, j in np.ndindex(*size):
            parts = zip(np.split(x, groups, 1), np.split(kernel[..., i, j], groups), strict=True)
            shifted = y[:, :, i * dilation[0] :, j * dilation[1] :]
            shifted[:, :, : spans[0] : stride[0], : spans[1] : stride[1]] += np.concatenate(
                [np.einsum("bihw,io->bohw", p, k) for p, k in parts], 1
            )
        y = y[:, :, padding[0] : y.shape[2] - padding[0], padding[1] : y.shape[3] - padding[1]]
        return y + self.weight(f"{name}.bias", outputs)[:, None, None]

    def batch_norm(self, name, x):
        centres = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
        scale, bias, mean, variance = (
            self.weight(f"{name}.{key}", x.shape[1], centre=centre)[:, None, None]
            for key, centre in centres.items()
        )
        self.tensors[f"{name}.num_batches_tracked"] = np.array(7)
        return (x - mean) / np.sqrt(variance + 1e-5) * scale + bias

    def prelu(self, name, x):
        return np.where(x > 0, x, x * self.weight(f"{name}.weight", 1, centre=0.3))

    def gru(self, name, x, width, suffix=""):
        """Along the last axis but one. With the suffix `_reverse`, it runs backwards."""
        w_in = self.weight(f"{name}.weight_ih_l0{suffix}", (3 * width, x.shape[-1]), 0.5)
        w_state = self.weight(f"{name}.weight_hh_l0{suffix}", (3 * width, width), 0.5)
        b_in, b_state = (self.weight(f"{name}.bias_{kind}_l0{suffix}", 3 * width) for kind in ("ih", "hh"))
        y, h = np.zeros((*x.shape[:-1], width)), np.zeros((*x.shape[:-2], width))
        for t in range(x.shape[-2])[:: -1 if suffix else 1]:
            a, b = np.split(x[..., t, :] @ w_in.T + b_in, 3, -1), np.split(h @ w_state.T + b_state, 3, -1)
            r, z = sigmoid(a[0] + b[0]), sigmoid(a[1] + b[1])
            y[..., t, :] = h = (1 - z) * np.tanh(a[2] + r * b[2]) + z * h
        return y


def windows(x, size, stride=(1, 1), padding=(0, 0), dilation=(1, 1), fill=0.0):
    """`[B, C, H, W]` as `[B, C, H', W', *size]`."""
    x = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)], constant_values=fill)
    spans = [d * (k - 1) + 1 for d, k in zip(dilation, size, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(x, spans, (2, 3))
    return view[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))
