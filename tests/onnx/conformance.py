"""Runs the `onnx` package's operator cases through the backend: `python -m tests.onnx.conformance [WORD]`.

A case must pass, unless `REFUSED` says why it cannot, and then it must be refused with an error of ours.
"""

import re
import sys
import warnings

import jax
import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import jaxrt
from jaxrt.onnx import backend

REFUSED = {
    "string|strnormalizer|regex|label_encoder_tensor": "text",
    "image_decoder|tfidfvectorizer": "preparing images and words",
    "training_dropout": "dropout while training",
    "dilations_large_count_include_pad_is_1_ceil_mode_is_True": "the case and ONNX Runtime disagree",
}
RANDOM = "bernoulli|random"


def value(x):
    if isinstance(x, list | tuple):
        return list(map(value, x))
    return (
        onnx.numpy_helper.to_array(x)
        if isinstance(x, onnx.TensorProto)
        else x
        if x is None
        else np.asarray(x)
    )


def compare(got, want, case):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), (a.shape, a.dtype, b.shape, b.dtype)
        if re.search(RANDOM, case.name):
            continue
        if "float" not in b.dtype.name:
            np.testing.assert_array_equal(a, b)
            continue
        # The cases state one tolerance for all dtypes, which is finer than a step of 16 bits.
        step = 2 * float(jax.numpy.finfo(b.dtype).eps) if b.dtype.itemsize == 2 else 1e-6
        a, b = a.astype(float), b.astype(float)
        scale = min(abs(b[np.isfinite(b)]).max(initial=1), 1e4)
        np.testing.assert_allclose(a, b, max(case.rtol, step), max(case.atol, step * scale))


def outcome(case):
    is_listed = any(re.search(pattern, case.name) for pattern in REFUSED)
    try:
        prepared = backend.prepare(case.model)
        for inputs, outputs in case.data_sets:
            compare(list(prepared.run(value(inputs))), value(outputs), case)
    except Exception as error:
        if is_listed and isinstance(error, jaxrt.Error):
            return "refused"
        print(f"{case.name}: {type(error).__name__}: {error}"[:600], flush=True)
        return "failed"
    return "passed"


def main(word=""):
    with warnings.catch_warnings(action="ignore"):
        outcomes = [outcome(case) for case in collect_testcases(None) if word in case.name]
    print(
        f"onnx {onnx.__version__}:",
        ", ".join(f"{outcomes.count(x):,} {x}" for x in ("passed", "refused", "failed")),
    )
    return "failed" in outcomes or not outcomes


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
