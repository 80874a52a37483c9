import re

from jaxrt.cli.io import plots
from tests.cli.subjects import error_of, output_of, write_config


def test_a_profile_says_where_each_figure_comes_from_and_plots(cli, tmp_path):
    config, plot = write_config(tmp_path, "tracker", {"frame": "f32[1,4]"}), tmp_path / "new" / "profile.png"
    compiled, walk = output_of(cli("profile", config, "--turns", 5, "--top", 3, "--plot", plot)).split("\n\n")
    assert re.match(
        r"From the compiled plan.*\n  compile time .*\n  latency over 5 turns: p50 .* p99", compiled
    )
    assert walk.startswith("From a walk")
    assert walk.count("small.py:") == 3
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_plot_of_an_unknown_kind_is_refused_before_any_work(cli, tmp_path):
    assert "must end in .png" in error_of(cli("profile", tmp_path / "absent.yaml", "--plot", "plot.txt"))


def test_the_layers_share_all_the_time_and_every_axis_has_its_unit(cli, tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(plots, "save", lambda canvas, _: drawn.extend(canvas.axes))
    config = write_config(tmp_path, "convolutions", {"x": "f32[1,T,4]"})
    printed = output_of(cli("profile", config, "--turns", 1, "--plot", tmp_path / "profile.png"))
    shares = dict(re.findall(r"^(layers\.\d) .* (\d+)%", printed, re.MULTILINE))
    assert len(shares) == 3 and 98 <= sum(map(int, shares.values())) <= 102
    assert [label.get_text() for label in drawn[0].get_yticklabels()] == list(shares)
    units = [re.findall(r"\((\w+)", f"{axes.get_xlabel()} {axes.get_ylabel()}") for axes in drawn]
    assert units == [["ms"], ["number", "ms"], ["number", "kB"]]
