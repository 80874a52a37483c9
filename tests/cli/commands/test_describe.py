import json
from pathlib import Path

from jaxrt import TensorDescription, TensorStatus
from tests.cli.subjects import output_of, write_config


def test_a_table_has_a_row_for_each_layer_or_operation(cli, tmp_path):
    config = write_config(tmp_path, "tracker", {"frame": "f32[1,4]"})
    rows = {line.split()[0]: line.split() for line in output_of(cli("describe", config)).splitlines()}
    assert rows["read"][-1] == str(2 * 4 * 8 + 8)
    assert "recall" in rows
    lines = output_of(cli("describe", config, "--by", "operation")).splitlines()
    assert sum("dot_general" in line and "small.py:" in line for line in lines) == 2


def test_json_holds_tensor_descriptions_at_the_sizes_asked_for(cli, tmp_path):
    config = write_config(tmp_path, "gain", {"x": "f32[B,T]"}, plan={"sizes": {"B": 3, "T": 4}})
    description = json.loads(output_of(cli("describe", config, "--json", "--size", "T=5")))
    assert (description["sizes"], description["flops"]) == ({"B": 3, "T": 5}, 15)
    (made,) = map(TensorDescription.from_json, description["operations"][-1]["outputs"])
    assert (made.shape, made.status, made.dtype) == ((3, 5), TensorStatus.NOT_INIT, "float32")


def test_a_step_of_a_stream_is_described_at_one_pulse(cli):
    config = Path(__file__).parents[3] / "configs" / "filter.yaml"
    assert "at T=1:" in output_of(cli("describe", config, "--pulse"))


def test_a_model_can_be_described_before_it_is_trained(cli, tmp_path):
    config = write_config(tmp_path, "gain", {"x": "f32[2]"}, train={"folder": "run", "dataset": "digits"})
    assert "2 FLOPs" in output_of(cli("describe", config))


def test_layers_merge_to_a_depth_and_the_rest_goes_by_function(cli, tmp_path):
    def names(factory, *flags):
        printed = output_of(cli("describe", write_config(tmp_path, factory, {"x": "f32[1,T,4]"}), *flags))
        return [line.split()[0] for line in printed.splitlines()[2:-1]]

    assert names("convolutions") == ["layers.0", "layers.1", "layers.2"]
    assert names("convolutions", "--depth", 1) == ["layers"]
    assert names("smoother") == ["(smoother.<locals>.smooth)"]
