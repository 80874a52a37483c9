"""The options of `load`, and what it does with a bad file."""

import jax
import numpy as np
import onnx
import pytest
from flax import nnx
from onnx import helper

import jaxrt
from tests.onnx.peer import assert_same, check, graph, ints, model, node, normal, peer

X, WEIGHTS = normal(3, 40), {"dense.weight": normal(40, 40), "dense.bias": normal(40)}
LAYER = [node("MatMul", "x dense.weight", "h"), node("Add", "h dense.bias", "a"), node("Tanh", "a")]


def dense(**options):
    return model(LAYER, {"x": ("f4", ["batch size", 40])}, stored=WEIGHTS, **options)


def saved(proto, folder, **options):
    onnx.save(proto, path := folder / "model.onnx", **options)
    return path


def function(name, nodes, **options):
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]
    return helper.make_function("own", name, ["a"], ["b"], nodes, imports, **options)


def test_parameters_and_symbols_have_the_names_in_the_file(tmp_path):
    loaded = jaxrt.onnx.load(saved(dense(), tmp_path))
    assert (loaded.inputs, loaded.outputs) == ({"x": "float32[batch_size,40]"}, ("y",))
    assert {path[0] for path, _ in nnx.to_flat_state(nnx.state(loaded, nnx.Param))} == set(WEIGHTS)
    assert set(jaxrt.Plan(loaded, *loaded.inputs.values()).weights) == set(WEIGHTS)
    assert_same(loaded(X), peer(dense(), {"x": X}))


def test_outputs_may_be_inner_values_and_drop_what_they_do_not_need():
    proto = model([*LAYER, node("Unheard", "y", "z")], {"x": X}, "z", WEIGHTS)
    product = X @ WEIGHTS["dense.weight"]
    assert_same(jaxrt.onnx.load(proto, outputs=["a", "h"])(X), [product + WEIGHTS["dense.bias"], product])


def test_a_constant_leaves_the_inputs_and_may_decide_a_shape():
    proto = model([node("Reshape", "x shape")], {"x": X, "shape": ints(0, 0)})
    loaded = jaxrt.onnx.load(proto, constants={"shape": [-1, 8]})
    assert list(loaded.inputs) == ["x"]
    assert_same(jaxrt.Plan(loaded, "f32[3,40]").run(X), X.reshape(-1, 8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": {"X": "f32[1,40]"}}, "`inputs=` names 'X'.*'x'"),
        ({"inputs": {"x": "i32[1,40]"}}, "float32 in the file"),
        ({"inputs": {"x": "f32[40]"}}, "rank"),
        ({"outputs": ["logits"]}, "`outputs=` names 'logits'"),
        ({"state": {"x": "y"}}, "open sizes.*`inputs=`"),
        ({"state": {"x": "y"}, "constants": {"x": X}}, "in both"),
        ({"constants": {"x": X.astype(int)}}, "needs float32"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(jaxrt.Error, match=message):
        jaxrt.onnx.load(dense(), **options)


def test_everything_that_is_lacking_is_in_one_error():
    nodes = [
        node("Frobnicate", "x", "a", name="first"),
        node("Twiddle", "a", "b", name="second", domain="acme"),
        node("Relu", "b", "c", name="third", slope=2.0),
        node("Pad", "c pads", name="fourth", mode="spiral"),
    ]
    with pytest.raises(jaxrt.Error, match="not implemented") as caught:
        jaxrt.onnx.load(model(nodes, {"x": X}, stored={"pads": ints(0, 0, 0, 0)}))
    lines = str(caught.value).splitlines()[1:-1]
    expected = [("Frobnicate", "first"), ("acme.Twiddle", "second"), ("slope", "third"), ("spiral", "fourth")]
    assert [all(word in line for word in words) for line, words in zip(lines, expected, strict=True)] == [
        True
    ] * 4


@pytest.mark.parametrize(("opset", "message"), [(6, "older than"), (1000, "newer than")])
def test_an_opset_out_of_range_is_refused(opset, message):
    with pytest.raises(jaxrt.Error, match=message):
        jaxrt.onnx.load(dense(opset=opset))


def test_local_functions_take_attributes_and_call_each_other():
    leaky = node("LeakyRelu", "a", "b")
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    twice = [
        node("Leaky", "a", "c", domain="own", slope=0.5),
        node("Leaky", "c", "b", domain="own", slope=0.25),
    ]
    functions = [function("Leaky", [leaky], attributes=["slope"]), function("Twice", twice)]
    check(model([node("Twice", "x", domain="own")], {"x": X}, functions=functions), {"x": X})


def test_nodes_may_be_in_any_order():
    shuffled = model(LAYER[::-1], {"x": X}, stored=WEIGHTS)
    assert_same(jaxrt.onnx.load(shuffled)(X), peer(dense(), {"x": X}))


def test_external_data_is_read_from_the_folder_of_the_model_alone(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path = saved(dense(), folder, save_as_external_data=True, location="data", size_threshold=0)
    assert_same(jaxrt.onnx.load(path)(X), peer(dense(), {"x": X}))

    (folder / "data").rename(tmp_path / "data")
    with pytest.raises(jaxrt.CheckpointError, match="data is missing"):
        jaxrt.onnx.load(path)
    (folder / "link").symlink_to(tmp_path / "data")
    proto = onnx.load(path, load_external_data=False)
    with pytest.raises(jaxrt.CheckpointError, match="Pass the model's path"):
        jaxrt.onnx.load(proto)
    for location in ("../data", str(tmp_path / "data"), "link"):
        for tensor in proto.graph.initializer:
            tensor.external_data[0].value = location
        path.write_bytes(proto.SerializeToString())
        with pytest.raises(jaxrt.CheckpointError, match="outside"):
            jaxrt.onnx.load(path)


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    data = (path := saved(dense(), tmp_path)).read_bytes()
    for size in [*range(0, len(data), 97), *range(len(data) - 12, len(data))]:
        path.write_bytes(data[:size])
        with pytest.raises(jaxrt.Error, match=r"model\.onnx"):
            jaxrt.onnx.load(path)


def test_a_damaged_file_loads_or_is_refused_in_our_words(tmp_path):
    small = model(
        LAYER, {"x": X[:, :2]}, stored={name: x[(slice(2),) * x.ndim] for name, x in WEIGHTS.items()}
    )
    data, rng, refused = np.frombuffer(small.SerializeToString(), np.uint8), np.random.default_rng(0), 0
    for _ in range(300):
        damaged = data.copy()
        damaged[rng.integers(len(data), size=2)] = rng.integers(256, size=2)
        (path := tmp_path / "model.onnx").write_bytes(damaged.tobytes())
        try:
            jaxrt.onnx.load(path)
        except jaxrt.Error:
            refused += 1
    assert 100 < refused < 300


def test_cycles_are_refused():
    with pytest.raises(jaxrt.CheckpointError, match="cycle.*Add"):
        jaxrt.onnx.load(model([node("Add", "x y", "z"), node("Relu", "z")], {"x": X}))
    calls = [function(a, [node(b, "a", "b", domain="own")]) for a, b in ("PQ", "QP")]
    with pytest.raises(jaxrt.CheckpointError, match="calls itself"):
        jaxrt.onnx.load(model([node("P", "x", domain="own")], {"x": X}, functions=calls))


@pytest.mark.parametrize(("calls", "depth", "message"), [(2, 25, "limit of 1,000,000"), (1, 40, "32 levels")])
def test_functions_that_expand_past_a_limit_are_refused(calls, depth, message):
    def body(name):
        ends = [("a", "b")] if calls == 1 else [("a", "c"), ("c", "b")]
        return [node(name, *pair, domain="own") for pair in ends]

    functions = [function(f"F{n}", body(f"F{n + 1}")) for n in range(depth)]
    functions.append(function(f"F{depth}", [node("Relu", "a", "b")]))
    with pytest.raises(jaxrt.CheckpointError, match=message):
        jaxrt.onnx.load(model([node("F0", "x", domain="own")], {"x": X}, functions=functions))


def test_sizes_past_a_limit_are_refused():
    with pytest.raises(jaxrt.Error, match="ConstantOfShape.*over the limit"):
        jaxrt.onnx.load(model([node("ConstantOfShape", "n")], {}, stored={"n": ints(2**20, 2**20)}))()
    proto = dense()
    proto.graph.initializer[1].dims[0] = 2**40
    with pytest.raises(jaxrt.CheckpointError, match="dense.bias"):
        jaxrt.onnx.load(proto)


def test_an_int64_that_does_not_fit_is_an_error():
    def loaded(term):
        return jaxrt.onnx.load(model([node("Add", "x n")], {"x": ints(1)}, stored={"n": ints(term)}))

    for run in (
        lambda: jaxrt.Plan(loaded(2**40), "i32[1]").run(ints(1)),
        lambda: jaxrt.Plan(loaded(1), "i32[1]").run(ints(2**40)),
        lambda: loaded(2**31 - 1)(ints(1)),
    ):
        with pytest.raises(jaxrt.Error, match="fit"):
            run()
    with jax.enable_x64(True):
        assert loaded(2**40)(ints(1)) == 2**40 + 1


def test_a_branch_may_hold_weights():
    then, otherwise = (
        graph([node("MatMul", f"x {name}", f"{name}.y")], {}, f"{name}.y", {name: normal(40, 2, seed=seed)})
        for seed, name in enumerate("ab")
    )
    proto = model([node("If", "fast", then_branch=then, else_branch=otherwise)], {"x": X, "fast": np.True_})
    for fast in map(np.array, (True, False)):
        check(proto, {"x": X, "fast": fast})
        assert_same(jaxrt.onnx.load(proto, constants={"fast": fast})(X), peer(proto, {"x": X, "fast": fast}))
