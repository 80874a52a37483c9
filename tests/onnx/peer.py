"""Small ONNX models, and their comparison with ONNX Runtime."""

import jax
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import jaxrt


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def node(kind, inputs, outputs="y", **attributes):
    """Names are split at spaces, and `_` is an input or an output that is left out."""
    inputs, outputs = (["" if name == "_" else name for name in names.split()] for names in (inputs, outputs))
    return helper.make_node(kind, inputs, outputs, **attributes)


def graph(nodes, inputs, outputs="y", stored=None):
    """`inputs` maps names to example arrays, to `(dtype, shape)`, or to `None` for no type."""

    def declared(name, x):
        if x is None:
            return onnx.ValueInfoProto(name=name)
        dtype, shape = x if isinstance(x, tuple) else (x.dtype, x.shape)
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    outputs = outputs if isinstance(outputs, dict) else dict.fromkeys(outputs.split())
    ends = ([declared(*item) for item in group.items()] for group in (inputs, outputs))
    tensors = [numpy_helper.from_array(np.asarray(x), name) for name, x in (stored or {}).items()]
    return helper.make_graph(nodes, "graph", *ends, tensors)


def model(nodes, inputs, outputs="y", stored=None, *, opset=21, functions=()):
    domains = {"": opset} | {n.domain: 1 for n in nodes if n.domain}
    imports = [helper.make_opsetid(*item) for item in domains.items()]
    made = graph(nodes, inputs, outputs, stored)
    return helper.make_model(made, opset_imports=imports, ir_version=10, functions=functions)


def peer(proto, inputs):
    """ONNX Runtime's outputs, for inputs by name."""
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, inputs)


def assert_same(got, want, tolerance=1e-5):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, jax.dtypes.canonicalize_dtype(b.dtype))
        np.testing.assert_allclose(np.asarray(a, "d"), np.asarray(b, "d"), tolerance, tolerance)


def check(proto, inputs, *, tolerance=1e-5, eager=False):
    """Compares a model, under `jax.jit` unless it is `eager`, with ONNX Runtime."""
    loaded = jaxrt.onnx.load(proto)
    run = loaded if eager else jax.jit(lambda *xs: loaded(*xs))
    assert_same(run(*inputs.values()), peer(proto, inputs), tolerance)


def one_node(kind, *inputs, fed=1, outputs=1, opset=21, **attributes):
    """A model and its inputs. The first `fed` arrays are inputs, others are stored, and `None` is absent."""
    arrays = {f"x{index}": np.asarray(x) for index, x in enumerate(inputs) if x is not None}
    names = " ".join("_" if x is None else f"x{index}" for index, x in enumerate(inputs))
    feed = {name: x for name, x in arrays.items() if int(name[1:]) < fed}
    stored = {name: x for name, x in arrays.items() if name not in feed}
    results = " ".join(f"y{index}" for index in range(outputs))
    return model([node(kind, names, results, **attributes)], feed, results, stored, opset=opset), feed


def check_node(kind, *inputs, tolerance=1e-5, eager=False, **options):
    """`check_node("Conv", x, w, pads=[1, 1], opset=11)`. It takes `domain=`, and `one_node`'s options."""
    check(*one_node(kind, *inputs, **options), tolerance=tolerance, eager=eager)
