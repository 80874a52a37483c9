import sys

import onnx
import pytest

from jaxrt.cli.plans import nodes
from tests.cli.graphs import write_cell, write_filter, write_onnx
from tests.cli.subjects import error_of, output_of, write_config

pytest.importorskip("onnxruntime")
CELL = ("--state", "h=h_out", "--input", "h=f32[1,4]", "--input", "x=f32[1,4]", "--constant", "rate=2")


@pytest.fixture
def misread(monkeypatch, tmp_path):
    """Makes ONNX Runtime see another operator in one node, as if jaxrt had that one wrong."""

    def change(path, output, operator):
        model, peer = onnx.load(path), nodes.Peer
        next(node for node in model.graph.node if output in node.output).op_type = operator
        onnx.save(model, tmp_path / "changed.onnx")
        monkeypatch.setattr(nodes, "Peer", lambda _, outputs: peer(str(tmp_path / "changed.onnx"), outputs))

    return change


def test_every_value_agrees_at_other_sizes_and_with_external_data(cli, tmp_path):
    path = write_filter(tmp_path / "m.onnx", time=4)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="m.data", size_threshold=0)
    printed = output_of(cli("compare", path, "--onnxruntime", "--input", "x=f32[2,2,7]"))
    assert "against ONNX Runtime, smooth differs by at most" in printed
    assert "all 4 values of 4 nodes agree" in printed
    assert "all 2 values of 2 nodes" in output_of(
        cli("compare", path, "--onnxruntime", "--output-name", "bent")
    )


def test_the_first_node_that_differs_is_named(cli, tmp_path, misread):
    misread(path := write_filter(tmp_path / "m.onnx"), "bent", "Sigmoid")
    message = error_of(cli("compare", path, "--onnxruntime"))
    assert "against ONNX Runtime, smooth differs" in message
    assert "the first node that differs is '/make/bent' (Sigmoid)" in message


def test_a_node_that_differs_fails_even_if_the_outputs_agree(cli, tmp_path, misread):
    text = """hidden (float[2,3] x) => (float[2,2] y) {
        same = Identity (x)
        rest = Slice (same, one, end, one)
        y = Abs (rest)
        end = Identity (largest)
    }"""
    path = write_onnx(tmp_path / "m.onnx", text, one=[1], largest=[2**63 - 1])
    assert "all 3 values of 4 nodes agree" in output_of(cli("compare", path, "--onnxruntime"))
    misread(path, "same", "Neg")
    assert error_of(cli("compare", path, "--onnxruntime")).startswith(
        "error: the first node that differs is '/make/same'"
    )


def test_a_difference_that_zero_state_hides_is_found_in_a_later_turn(cli, tmp_path, misread):
    text = """late (float[1,4] x, float[1,4] h) => (float[1,4] y, float[1,4] h_out) {
        kept = Tanh (h)
        y = Add (x, kept)
        h_out = Neg (y)
    }"""
    misread(path := write_onnx(tmp_path / "late.onnx", text), "kept", "Sin")
    message = error_of(cli("compare", path, "--onnxruntime", "--state", "h=h_out"))
    assert "'/make/kept' (Sin): against ONNX Runtime in turn 2" in message


def test_state_and_constants_reach_both_sides(cli, tmp_path):
    assert "in turn 3, y differs" in output_of(
        cli("compare", write_cell(tmp_path / "m.onnx"), "--onnxruntime", *CELL)
    )


def test_a_lossy_plan_is_told_from_a_wrong_node(cli, tmp_path):
    text = "dense (float[8,256] x) => (float[8,256] y) { y = MatMul (x, w) }"
    write_onnx(tmp_path / "m.onnx", text, w=(256, 256))
    (tmp_path / "m.yaml").write_text("model: {onnx: m.onnx}\nplan: {compute_dtype: bfloat16}")
    assert "every node agrees, so suspect a lossy mode" in error_of(
        cli("compare", tmp_path / "m.yaml", "--onnxruntime")
    )


def test_what_cannot_be_compared_says_why(cli, tmp_path, misread, monkeypatch):
    config, path = write_config(tmp_path, "gain", {"x": "f32[2]"}), write_filter(tmp_path / "m.onnx")
    assert "needs an ONNX file" in error_of(cli("compare", config, "--onnxruntime"))
    misread(path, "bent", "Unheard")
    assert "ONNX Runtime cannot load the file" in error_of(cli("compare", path, "--onnxruntime"))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "its `compare` extra" in error_of(cli("compare", path, "--onnxruntime"))
