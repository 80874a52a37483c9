"""Seeded choices of attributes."""

import numpy as np


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def one(self, *options):
        return options[self.rng.integers(len(options))]

    def sizes(self, count, least, most):
        return self.rng.integers(least, most + 1, count).tolist()

    def normal(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def scales(self, *shape):
        return np.asarray(self.rng.uniform(0.02, 0.1, shape), np.float32)

    def codes(self, dtype, *shape, most=255):
        least = max(np.iinfo(dtype).min, -most)
        return np.asarray(self.rng.integers(least, min(np.iinfo(dtype).max, most) + 1, shape), dtype)

    def maybe(self, value):
        return self.one(value, None)

    def window(self, rank, dilated=True):
        """The attributes of a convolution or a pooling. ONNX Runtime does not dilate with `SAME`."""
        kernel, mode = (
            self.sizes(rank, 2, 4),
            self.one("NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
        )
        window = {
            "kernel_shape": kernel,
            "auto_pad": mode,
            "strides": [self.one(1, 2, taps) for taps in kernel],
        }
        if mode == "NOTSET":
            window["pads"] = [int(self.rng.integers(taps)) for taps in kernel * 2]
        if dilated and "SAME" not in mode:
            window["dilations"] = self.sizes(rank, 1, 2)
        return window
