import jax
import numpy as np
import pytest

import jaxrt
from jaxrt import InputError
from tests.models import tiny


@pytest.mark.parametrize("build", [tiny.llama, tiny.gpt2])
def test_an_id_out_of_range_raises_eagerly_and_is_nan_when_compiled(build):
    model = build(depth=1)
    for bad in (-1, 64):
        with pytest.raises(InputError, match=f"id {bad} is outside 0 to 63"):
            model(np.array([[3, bad]]))
    logits = jax.jit(model.__call__)(np.array([[3, -1], [3, 64], [3, 63]]))
    assert np.isnan(logits[:2, 1]).all()
    assert np.isfinite(logits[2]).all()


def test_ids_must_be_a_batch_of_integers():
    for ids in (np.zeros(3, int), np.zeros((1, 3))):
        with pytest.raises(InputError, match=r"integers of shape \[B, T\]"):
            tiny.llama()(ids)


def test_a_mask_must_have_the_shape_of_the_ids():
    with pytest.raises(InputError, match=r"the mask has shape \(1, 1\)"):
        tiny.bert()(np.zeros((1, 3), int), np.ones((1, 1)))


def test_a_length_past_the_position_table_raises_or_is_nan_when_symbolic():
    model, ids = tiny.gpt2(context=4, depth=1), np.zeros((1, 5), np.int32)
    with pytest.raises(InputError, match="has 4 positions, and the input has 5 tokens"):
        jax.jit(model.__call__)(ids)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1,T"), np.int32)
    assert np.isnan(jax.export.export(jax.jit(model.__call__))(spec).call(ids)[0, 4]).all()


def test_a_traced_function_may_close_over_a_model():
    model = tiny.llama()
    plan = jaxrt.Plan(lambda ids: model(ids)[:, -1], "i32[1,T]")
    assert len(plan.weights) == len(jaxrt.flatten_state(model).tensors)
