import numpy as np
import pytest

import jaxrt
from tests.onnx.peer import check, graph, ints, model, node, normal

X = normal(3)
ENDS = {"i": np.int64(0), "going": np.True_, "v": X}


def loop(nodes, outputs, results="y", inputs=None, **stored):
    body = graph(nodes, ENDS | {"v": ("f4", [None])}, outputs)
    return model([node("Loop", "n on x", results, body=body)], {"x": X} | (inputs or {}), results, stored)


def test_a_counted_loop_stacks_its_rounds_and_reads_outer_values():
    nodes = [node("Identity", "going", "g"), node("Mul", "v x", "w"), node("Neg", "w", "row")]
    check(loop(nodes, "g w row", "y rows", n=np.int64(4), on=np.True_), {"x": X})


def test_a_loop_stops_where_its_data_says():
    nodes = [
        node("Add", "v v", "w"),
        node("ReduceL1", "w", "size", keepdims=0),
        node("Less", "size most", "g"),
    ]
    for n in (np.array(3), np.array(2**31 - 1)):
        check(loop(nodes, "g w", inputs={"n": n}, on=np.True_, most=np.float32(100)), {"x": X, "n": n})


def test_a_loop_whose_values_grow_is_unrolled():
    nodes = [node("Identity", "going", "g"), node("Concat", "v x", "w", axis=0)]
    check(loop(nodes, "g w", n=np.int64(3), on=np.True_), {"x": X})


@pytest.mark.parametrize("direction", [0, 1])
def test_a_scan_takes_any_axis_and_direction(direction):
    body = graph(
        [node("Add", "sum row", "next"), node("Tanh", "next", "out")], {"sum": X, "row": X}, "next out"
    )
    settings = {"scan_input_axes": [1], "scan_output_axes": [-1], "scan_input_directions": [direction]}
    inputs = {"x": X, "rows": normal(3, 5)}
    check(
        model([node("Scan", "x rows", "y ys", body=body, num_scan_inputs=1, **settings)], inputs, "y ys"),
        inputs,
    )


def test_branches_of_different_shapes_need_a_known_condition():
    then, otherwise = graph([node("Neg", "x", "a")], {}, "a"), graph([node("ReduceMax", "x", "b")], {}, "b")
    inputs = {"x": X, "c": np.array(False)}
    proto = model([node("If", "c", then_branch=then, else_branch=otherwise)], inputs)
    check(proto, inputs, eager=True)
    with pytest.raises(jaxrt.Error, match=r"\(If\).*`constants=`"):
        check(proto, inputs)


def test_sequences_are_split_edited_and_joined():
    nodes = [
        node("SplitToSequence", "x parts", "s"),
        node("SequenceAt", "s last", "end"),
        node("SequenceInsert", "s end zero", "t"),
        node("ConcatFromSequence", "t", axis=0),
    ]
    stored = {"parts": ints(1, 2), "last": np.int64(-1), "zero": np.int64(0)}
    check(model(nodes, {"x": X}, stored=stored), {"x": X})
