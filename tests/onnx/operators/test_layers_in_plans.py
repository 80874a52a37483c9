"""A layer streams, bundles, exports at symbolic sizes and has a gradient."""

import jax
import numpy as np
import pytest

import jaxrt
import jaxrt.native
from tests.onnx.peer import assert_same, ints, model, node, normal

pytestmark = pytest.mark.slow

BYTES = np.int8(40 * normal(4, 4, 3))
HEADS = {"q_num_heads": 2, "kv_num_heads": 2, "is_causal": 1}
LAYERS = {
    "conv": ("B,4,T", 2, [node("Conv", "x a", pads=[4, 0], dilations=[2], strides=[2])], [normal(4, 4, 3)]),
    "transposed": (
        "B,4,T",
        1,
        [node("ConvTranspose", "x a", strides=[2], group=2, auto_pad="SAME_UPPER")],
        [normal(4, 2, 4)],
    ),
    "causal": ("B,4,T", 1, [node("CausalConvWithState", "x a", "y s", domain="")], [normal(4, 1, 3)]),
    "max": ("B,4,T", 2, [node("MaxPool", "x", kernel_shape=[3], strides=[2], ceil_mode=1)], []),
    "average": ("B,4,T", 1, [node("AveragePool", "x", kernel_shape=[3], pads=[1, 1])], []),
    "repeat": ("B,4,T", 1, [node("Resize", "x _ a")], [np.float32([1, 1, 3])]),
    "linear": ("B,4,T", 1, [node("Resize", "x _ a", mode="linear")], [np.float32([1, 1, 3])]),
    "decimate": ("B,4,T", 2, [node("Resize", "x _ a", mode="linear")], [np.float32([1, 1, 0.5])]),
    "uneven": ("B,4,T", None, [node("Resize", "x _ a", mode="linear")], [np.float32([1, 1, 1.5])]),
    "group norm": ("B,4,T", None, [node("GroupNormalization", "x a b", num_groups=2)], normal(2, 4)),
    "layer norm": ("B,T,4", 1, [node("LayerNormalization", "x a b")], normal(2, 4)),
    "gru": ("T,B,4", 1, [node("GRU", "x a b", hidden_size=3)], [normal(1, 9, 4), normal(1, 9, 3)]),
    "lstm": ("T,B,4", 1, [node("LSTM", "x a b", hidden_size=3)], [normal(1, 12, 4), normal(1, 12, 3)]),
    "stft": ("B,T,1", 4, [node("STFT", "x a b")], [np.int64(4), normal(8)]),
    "attention": ("B,T,8", 1, [node("Attention", "x x x", **HEADS)], []),
    "masked": (
        "B,T,8",
        1,
        [
            node("ReduceMax", "x a", "m"),
            node("Transpose", "m", "n", perm=[0, 2, 1]),
            node("Unsqueeze", "n b", "o"),
            node("Attention", "x x x o", **HEADS),
        ],
        [ints(2), ints(1)],
    ),
    "fused": (
        "B,T,8",
        1,
        [node("Attention", "x a b", num_heads=2, unidirectional=1, domain="com.microsoft")],
        [normal(8, 24) / 3, normal(24)],
    ),
    "linear attention": (
        "B,T,8",
        1,
        [node("LinearAttention", "x x x", "y s", q_num_heads=2, kv_num_heads=2, update_rule="linear")],
        [],
    ),
    "quantized": (
        "B,4,T",
        1,
        [
            node("QuantizeLinear", "x a b", "q"),
            node("QLinearConv", "q a b c a b a b", "r", pads=[2, 0]),
            node("DequantizeLinear", "r a b"),
        ],
        [np.float32(0.013), np.int8(3), BYTES // 8],
    ),
}


def loaded(name):
    shape, pulse, nodes, weights = LAYERS[name]
    sizes = [int(size) if size.isdigit() else size for size in shape.split(",")]
    opset = 27 if name in ("causal", "linear attention") else 23
    proto = model(nodes, {"x": ("f4", sizes)}, stored=dict(zip("abc", weights, strict=False)), opset=opset)
    return (
        jaxrt.onnx.load(proto),
        normal(*[{"B": 2, "T": 21}.get(size, size) for size in sizes]),
        sizes.index("T"),
        pulse,
    )


@pytest.mark.parametrize("name", [name for name, (_, pulse, *_) in LAYERS.items() if pulse])
def test_a_layer_streams_from_a_bundle(name, tmp_path):
    layer, x, axis, pulse = loaded(name)
    want = jax.jit(lambda x: layer(x))(x)
    jaxrt.Plan(layer, *layer.inputs.values()).pulse("T", pulse, capacity=32).bundle(tmp_path / "b", B=2)
    bundle = jaxrt.native.load(tmp_path / "b")
    stream = bundle.session()
    pieces = [*map(stream.push, np.split(x, [3, 12], axis)), stream.flush()]
    assert_same(np.concatenate(pieces, bundle.outputs()[0].time_axis), np.asarray(want))


# JAX's own rule for a convolution with a stride cannot take a symbolic size.
@pytest.mark.parametrize("name", [name for name in LAYERS if name != "conv"])
def test_a_layer_has_a_gradient_at_symbolic_sizes(name):
    layer, x, *_ = loaded(name)

    def both(x):
        y, back = jax.vjp(lambda x: layer(x), x)
        return y, back(y)

    shape = jax.export.symbolic_shape(LAYERS[name][0], constraints=["T >= 8"])
    exported = jax.export.export(jax.jit(both))(jax.ShapeDtypeStruct(shape, x.dtype))
    assert_same(exported.call(x), jax.tree.map(np.asarray, jax.jit(both)(x)))
