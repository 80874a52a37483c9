import numpy as np
import pytest

import jaxrt
from tests.onnx.operators.layers.draw import Draw
from tests.onnx.peer import assert_same, check_node, normal, one_node, peer

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def drawn(kind, draw):
    direction = draw.one("forward", "reverse", "bidirectional")
    ways, width = 1 + (direction == "bidirectional"), 5 * GATES[kind]
    inputs = [draw.normal(6, 3, 4), draw.normal(ways, width, 4) / 2, draw.normal(ways, width, 5) / 2]
    inputs += [draw.maybe(draw.normal(ways, 2 * width)), draw.maybe(np.array([4, 0, 6], np.int32))]
    inputs += [draw.maybe(draw.normal(ways, 3, 5))]
    options = {"direction": direction, "hidden_size": 5, "clip": draw.maybe(0.7), "outputs": 2}
    if kind == "GRU":
        options["linear_before_reset"] = draw.one(0, 1)
    if kind == "LSTM":
        inputs += [draw.maybe(draw.normal(ways, 3, 5)), draw.maybe(draw.normal(ways, 15))]
        options |= {"input_forget": draw.one(0, 1), "outputs": 3}
    return inputs, options


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", GATES)
def test_layers_match_onnx_runtime(kind, seed):
    inputs, options = drawn(kind, Draw(seed))
    check_node(kind, *inputs, fed=1 if seed % 2 else 8, **options)


def test_activations_take_their_parameters_in_order():
    names = ["HardSigmoid", "Softsign", "LeakyRelu", "Sigmoid", "ScaledTanh", "Elu"]
    options = {"activations": names, "activation_alpha": [0.3, 0.2, 0.9, 0.8], "activation_beta": [0.4, 1.2]}
    weights = normal(2, 8, 3), normal(2, 8, 2)
    check_node("LSTM", normal(4, 2, 3), *weights, hidden_size=2, direction="bidirectional", **options)


def test_the_batch_may_come_first():
    x, w, r, h = normal(4, 3, 5), normal(2, 6, 5), normal(2, 6, 2), normal(2, 3, 2)
    options = {"hidden_size": 2, "direction": "bidirectional", "outputs": 2}
    y, last = peer(*one_node("GRU", x, w, r, None, None, h, **options))
    proto, _ = one_node("GRU", x.swapaxes(0, 1), w, r, None, None, h.swapaxes(0, 1), layout=1, **options)
    assert_same(jaxrt.onnx.load(proto)(x.swapaxes(0, 1)), (y.transpose(2, 0, 1, 3), last.swapaxes(0, 1)))


@pytest.mark.parametrize(
    ("attributes", "text"),
    [
        ({"direction": "both"}, "direction='both' is not implemented"),
        ({"activations": ["Swish"]}, "activation 'Swish' is not implemented"),
        ({"hidden_size": 3}, "do not fit"),
    ],
)
def test_bad_attributes_are_refused(attributes, text):
    with pytest.raises(jaxrt.Error, match=text):
        check_node("RNN", normal(4, 1, 3), normal(1, 2, 3), normal(1, 2, 2), **attributes)
