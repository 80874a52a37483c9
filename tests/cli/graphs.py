"""Small ONNX files for the commands to take, and what ONNX Runtime makes of them."""

import numpy as np
import onnx
import pytest


def write_onnx(path, text, **weights):
    """`text` is a graph in ONNX's own syntax. A weight that is given as a shape is seeded."""
    model, rng = (
        onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]>\n{text}'),
        np.random.default_rng(0),
    )
    for name, weight in weights.items():
        array = (
            0.3 * rng.standard_normal(weight, np.float32) if isinstance(weight, tuple) else np.array(weight)
        )
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for node in model.graph.node:
        node.name = f"/make/{node.output[0]}"
    onnx.save(model, path, format="protobuf")
    return path


def reference(path, **inputs):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    return dict(
        zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True)
    )


def write_filter(path, time="frames"):
    """Three taps, which look one frame ahead. Its outputs are not in the order of their names."""
    text = f"""filter (float[batch,2,{time}] x)
        => (float[batch,3,{time}] smooth, float[batch,3,{time}] file) {{
        mixed = Conv <pads = [1, 1]> (x, taps, bias)
        bent = Tanh (mixed)
        smooth = Add (bent, mixed)
        file = Neg (bent)
    }}"""
    return write_onnx(path, text, taps=(3, 2, 3), bias=(3,))


def write_cell(path):
    """A recurrent cell that was streamed by hand, whose sizes are left open."""
    text = """cell (float[?,4] x, float[?,4] h, int64 rate) => (float[?,4] y, float[?,4] h_out) {
        gain = Cast <to = 1> (rate)
        scaled = Mul (x, gain)
        kept = MatMul (h, w)
        y = Add (scaled, kept)
        h_out = Tanh (y)
    }"""
    return write_onnx(path, text, w=(4, 4))
