import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrt
from jaxrt.tensor import Signature


def solved(signature, *inputs):
    return signature.solve(signature.accept(inputs)[1])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 9), st.integers(0, 9), st.integers(0, 9), st.permutations(range(3)))
def test_symbols_are_solved_in_any_order(b, s, p, order):
    axes = [("B*(S+P)+1", b * (s + p) + 1), ("3*S+B", 3 * s + b), ("2*B-1", 2 * b - 1)]
    signature = Signature([f"f32[{axes[i][0]}]" for i in order])
    assert signature.solve(tuple((axes[i][1],) for i in order)) == {"B": b, "S": s, "P": p}


def test_specs_examples_and_pytrees_describe_inputs_alike():
    signature = Signature([{"a": "bf16[B, 2]", "b": np.ones(3)}, jax.ShapeDtypeStruct((), jnp.int32), None])
    assert str(signature) == "({a: bfloat16[B,2], b: float32[3]}, int32[], None)"
    assert solved(signature, {"a": jnp.ones((5, 2), jnp.bfloat16), "b": np.ones(3)}, 7, None) == {"B": 5}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("f32", "dtype and a shape"),
        ("f33[2]", "unknown dtype"),
        ("f32[T/2]", "cannot read the size"),
        ("f32[-1]", "negative"),
        ("f32[T*T]", "cannot be solved"),
        ("f32[S+P]", "cannot be solved"),
        (object(), "does not describe"),
    ],
)
def test_a_bad_spec_is_explained(spec, message):
    with pytest.raises(jaxrt.Error, match=message):
        Signature([spec])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (np.ones(4, np.int32), r"axis 0 of input 1.*needs 2\*T\+1 = 7.*input 0"),
        (np.ones((7, 1), np.int32), "input 1 has shape .* rank 2"),
        (np.ones(7), "input 1 is float64"),
        (np.full(7, 2**31), "input 1 holds 2147483648"),
        (jnp.ones(7, jnp.uint32), "input 1 is uint32"),
        ([1] * 7, "input 1 is a list"),
        (np.ma.masked_all(7, np.int32), "masked"),
    ],
)
def test_a_bad_input_is_named(second, message):
    with pytest.raises(jaxrt.InputError, match=message):
        solved(Signature(["f32[T]", "i32[2*T+1]"]), np.ones(3), second)


def test_numpy_data_is_copied_whatever_its_order():
    for array in (np.arange(4, dtype=np.float32), np.arange(8.0)[::2], np.arange(4, dtype=">f4")):
        (taken,), _ = Signature(["f32[4]"]).accept([array])
        assert taken.tolist() == array.tolist() and not np.shares_memory(taken, array)
