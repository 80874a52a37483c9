import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from jaxrt import kernels
from jaxrt.cli.app import COMMANDS
from tests.cli.subjects import error_of, output_of

PAGE = Path(__file__).parents[2] / "docs" / "commands.md"


@pytest.mark.slow
def test_the_demo_tells_the_whole_story_from_an_empty_folder(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "jaxrt.cli", "demo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    lines = {line.split()[0]: line for line in done.stdout.splitlines()}
    assert list(lines) == ["train", "restore", "infer", "session", "fork", "resume", "stream"]
    assert all(lines[step].endswith("difference 0") for step in ("restore", "fork", "resume"))
    assert int(re.search(r"(\d+)% right", lines["infer"])[1]) >= 90
    assert not list(tmp_path.iterdir())


def test_devices_lists_the_cpu_and_the_kernels(cli):
    printed = output_of(cli("devices"))
    assert "cpu:0" in printed
    assert kernels.status() in printed


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_has_every_option_of_a_command(command):
    app = typer.Typer(add_completion=False)
    app.command()(getattr(importlib.import_module(f"jaxrt.cli.commands.{command}"), command))
    parameters = typer.main.get_command(app).params
    options = {name for p in parameters for name in (*p.opts, *p.secondary_opts) if name.startswith("--")}
    section = PAGE.read_text("utf-8").split(f"## `jaxrt {command}`")[1].split("\n## ")[0]
    if command in ("run", "stream", "describe", "profile", "compare", "export", "bundle"):
        shared = PAGE.read_text("utf-8").split("### Model options")[1].split("\n## ")[0]
        section += " ".join(line for line in shared.splitlines() if line.startswith("|"))
    assert set(re.findall(r"--[a-z][a-z-]*", section)) == options


def test_help_lists_every_command_and_a_mistyped_one_is_a_usage_error(cli):
    printed = output_of(cli("--help"))
    assert all(command in printed for command in COMMANDS)
    assert cli("rnu")[0] == 2


def test_control_codes_in_a_message_do_not_reach_the_terminal(cli):
    assert "\\x1b[2J.yaml" in error_of(cli("describe", "\x1b[2J.yaml"))
