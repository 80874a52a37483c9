"""An imported model does all that a Flax model does."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxrt
import jaxrt.native
from tests.onnx.peer import assert_same, ints, model, node, normal, peer

STORED = {"w": normal(6, 4, 3) / 3, "i": normal(1, 15, 6) / 3, "r": normal(1, 15, 5) / 3}
STORED |= {"zero": np.int64(0), "first": ints(0), "rest": ints(-1, 5), "one": ints(1)}
NODES = [
    node("Conv", "x w", "c", pads=[2, 0]),
    node("Transpose", "c", "t", perm=[2, 0, 1]),
    node("GRU", "t i r", "g", hidden_size=5, linear_before_reset=1, name="/rnn/GRU"),
    node("Transpose", "g", "u", perm=[2, 0, 1, 3]),
    # The batch's size, as exporters find it.
    node("Shape", "x", "s"),
    node("Gather", "s zero", "b"),
    node("Unsqueeze", "b first", "v"),
    node("Concat", "v rest", "shape", axis=0),
    node("Reshape", "u shape"),
]
SEQUENCES = model(NODES, {"x": ("f4", ["B", 4, "T"])}, stored=STORED, opset=13)
COUNTER = model(
    [node("Add", "x total", "next"), node("Tanh", "next")], {"x": normal(3), "total": normal(3)}, "y next"
)


def planned(proto=SEQUENCES, **options):
    loaded = jaxrt.onnx.load(proto)
    return jaxrt.Plan(loaded, *loaded.inputs.values(), **options)


def test_buckets_serve_every_length_with_one_program():
    plan = planned(buckets={"T": [16]})
    for x in (normal(2, 4, 5), normal(2, 4, 11)):
        assert_same(plan.run(x), peer(SEQUENCES, {"x": x}))
    assert plan.compilations == 1


def test_an_export_keeps_its_symbols(tmp_path):
    planned().export(tmp_path / "plan")
    plan = jaxrt.Plan.load(tmp_path / "plan")
    for x in (normal(1, 4, 5), normal(3, 4, 9)):
        assert_same(plan.run(x), peer(SEQUENCES, {"x": x}))


def test_a_length_that_was_fixed_at_export_is_overridden_and_streams(tmp_path):
    fixed, x = model(NODES, {"x": ("f4", [1, 4, 7])}, stored=STORED, opset=13), normal(1, 4, 12)
    loaded = jaxrt.onnx.load(fixed, inputs={"x": "f32[1,4,T]"})
    pulsed = jaxrt.Plan(loaded, *loaded.inputs.values()).pulse("T", 1)
    pulsed.bundle(tmp_path / "bundle")
    for stream in (pulsed.session(), jaxrt.native.load(tmp_path / "bundle").session()):
        pieces = [*map(stream.push, np.split(x, [1, 5], 2)), stream.flush()]
        assert_same(np.concatenate(pieces, 1), peer(SEQUENCES, {"x": x}))


def test_state_is_carried_by_sessions_and_lanes():
    loaded, x = jaxrt.onnx.load(COUNTER, state={"total": "next"}), normal(3)
    assert (list(loaded.inputs), loaded.outputs) == (["x"], ("y",))
    plan = jaxrt.Plan(loaded, "f32[3]")
    session, pool = plan.session(), plan.pool(2)
    session.run(x)
    old, new = pool.open(session.freeze()), pool.open()
    results = pool.run({old: x, new: x})
    assert_same([session.run(x), results[old], results[new]], [np.tanh(n * x) for n in (2, 2, 1)])
    assert_same([loaded(x), loaded(x)], [np.tanh(x), np.tanh(2 * x)])


def test_state_that_changes_its_shape_is_refused():
    growing = model([node("Concat", "past x", axis=0)], {"x": normal(1), "past": normal(2)})
    with pytest.raises(jaxrt.InputError, match=r"'past' is float32\[2\].*float32\[3\]"):
        jaxrt.onnx.load(growing, state={"past": "y"}, outputs=["y"])(normal(1))


def test_the_gradient_agrees_with_differences_of_the_peer():
    x, direction, step = normal(1, 4, 6), normal(6, 4, 3, seed=1), 1e-3

    def moved(by):
        stored = STORED | {"w": STORED["w"] + np.float32(by) * direction}
        return peer(model(NODES, {"x": x}, stored=stored, opset=13), {"x": x})[0].sum()

    gradients = nnx.grad(lambda loaded: loaded(x).sum())(jaxrt.onnx.load(SEQUENCES))
    assert set(gradients) == {"w", "i", "r"}
    slope = (gradients["w"][...] * direction).sum()
    np.testing.assert_allclose(slope, (moved(step) - moved(-step)) / (2 * step), rtol=1e-2)


def test_a_shape_that_depends_on_data_runs_eagerly_and_is_refused_by_a_plan():
    x = np.float32([0, 2, 0, 3])
    loaded = jaxrt.onnx.load(proto := model([node("NonZero", "x", name="find")], {"x": x}))
    assert_same(loaded(x), peer(proto, {"x": x}))
    with pytest.raises(jaxrt.Error, match=r"'find' \(NonZero\).*depends on data"):
        jaxrt.Plan(loaded, "f32[4]").run(x)


def test_errors_name_the_node():
    mean = model([node("ReduceMean", "x one", name="/pool/Mean")], {"x": ("f4", [1, "T"])}, stored=STORED)
    with pytest.raises(jaxrt.PulseError, match=r"'/pool/Mean' \(ReduceMean\)"):
        planned(mean).pulse("T", 1)
    with pytest.raises(jaxrt.InputError, match=r"\(Conv\) fails on \(float32\[1,5,3\]"):
        jaxrt.onnx.load(SEQUENCES)(normal(1, 5, 3))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((), "takes 1 inputs"),
        ((None,), "is None"),
        ((ints(1),), "needs float32"),
        ((normal(4),), "has shape"),
    ],
)
def test_a_wrong_call_is_refused(inputs, message):
    with pytest.raises(jaxrt.InputError, match=message):
        jaxrt.onnx.load(SEQUENCES)(*inputs)


def test_random_numbers_are_new_in_each_turn_and_follow_the_seed():
    plan = planned(model([node("RandomNormalLike", "x", mean=3.0, scale=2.0)], {"x": normal(4000)}))
    session, x = plan.session(seed=1), normal(4000)
    first, second, again = jax.device_get([session.run(x), session.run(x), plan.session(seed=1).run(x)])
    np.testing.assert_allclose(
        [first.mean(), first.std(), np.corrcoef(first, second)[0, 1]], [3, 2, 0], atol=0.1
    )
    np.testing.assert_array_equal(first, again)
